"""A table as named columns of cells, whatever it came from."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pyrobcnn.data.limits import MAX_COLUMNS, check_limit
from pyrobcnn.data.names import NameIndex, listing, quote
from pyrobcnn.data.tables.options import ReadOptions
from pyrobcnn.locks import cached_property
from pyrobcnn.messages import warn

Evidence = Callable[[pa.Array], set[str]]  # the conventions, such as a decimal mark, that some text proves

_MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", r"\n", "?"]
_MISSING_QUANTITY = [*_MISSING, "none", "-", "--", "–", "—", "."]  # among words, these may be real values


@dataclass(frozen=True, eq=False)
class Places:
    """Where some rows are in the user's table."""

    noun: str
    numbers: np.ndarray

    def __getitem__(self, row: int) -> str:
        """As a message names it, such as "line 7"."""
        return f"{self.noun} {self.numbers[row]}"


@dataclass(eq=False)
class Sheet:
    """Named columns of equal length, each fetched when it is needed."""

    origin: str  # what messages call the table
    names: list[str]
    fetch: Callable[[int], pa.Array]  # a column, by its position
    lines: np.ndarray  # each row's number, for messages
    options: ReadOptions
    typed: bool = False  # whether text is text by the writer's choice
    expects_point: bool = True  # whether 1.234 is a decimal unless something speaks against it
    remembered: Collection[str] = ()  # the conventions of the training data

    def __post_init__(self) -> None:
        check_limit(len(self.names), MAX_COLUMNS, self.origin, "columns", "Keep only those that matter.")
        if not len(self.lines):
            raise ValueError(f"{self.origin} has column names but no rows. Add the data below them.")
        self.shown = cache(self._shown)

    def cells(self, position: int) -> "Cells":
        """The column at that position, counted from 0."""
        values = self.fetch(position)
        categorical = pa.types.is_dictionary(values.type)
        if categorical:
            values = values.dictionary_decode()
        return Cells(self, self.names[position], values, self.lines, categorical)

    def where(self, keep: np.ndarray) -> "Sheet":
        """The rows at which `keep`, bool [N], is true."""
        if keep.all():
            return self
        return replace(self, fetch=lambda position: self.fetch(position).filter(keep), lines=self.lines[keep])

    @property
    def noun(self) -> str:
        """What a message calls a row."""
        return "row" if self.typed else "line"

    def place(self, line: int) -> str:
        """How a message names the row with that number, such as "line 7"."""
        return f"{self.noun} {line}"

    def locate(self, names: Sequence[str]) -> list[int]:
        """Each named column's position. With both "x" and "X" wanted, neither stands in for the other."""
        wanted = set(names)
        index = NameIndex(self.names)
        matches = []
        for name in names:
            close = index.matches(name)
            matches.append([at for at in close if self.names[at] == name or self.names[at] not in wanted])
        missing = [name for name, found in zip(names, matches, strict=True) if not found]
        if missing:
            raise ValueError(
                f"{self.origin} has no column {listing(missing)}. Its columns are {listing(self.names, 30)}. "
                "Check the spelling, or add what is missing."
            )
        twice = [name for name, found in zip(names, matches, strict=True) if len(found) > 1]
        if twice:
            raise ValueError(f"{self.origin} has more than one column named {quote(twice[0])}. Rename one.")
        return [found[0] for found in matches]

    def _shown(self, evidence: Evidence) -> set[str]:
        """What all the columns prove between them."""
        facts = set[str]()
        for position in range(len(self.names)):
            cells = self.cells(position)
            if cells.is_text:
                facts |= evidence(cells.text.unique())
        return facts


@dataclass(frozen=True)
class Cells:
    """Rows of one column."""

    sheet: Sheet
    name: str
    values: pa.Array
    lines: np.ndarray
    categorical: bool  # by its type, or by the user's word
    words: Sequence[str] = ()  # values such as NA that are categories here, and not marks of an empty cell

    @property
    def is_text(self) -> bool:
        """Whether the values are stored as text, whatever they spell."""
        return self.values.type in (pa.string(), pa.large_string())

    @property
    def is_numeric(self) -> bool:
        """Whether the values are stored as numbers."""
        kind = self.values.type
        return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind)

    @cached_property
    def verbatim(self) -> pa.Array:
        """Each cell as text, exactly as typed; "" for a null."""
        try:
            return pc.cast(self.values, pa.large_string()).fill_null("")
        except pa.ArrowException:
            raise ValueError(
                f"Column {quote(self.name)} of {self.sheet.origin} holds {self.values.type}. "
                "Remove it, or turn it into columns of numbers, text or dates."
            ) from None

    @cached_property
    def text(self) -> pa.Array:
        """Each cell without the space around it; "" for an empty one."""
        return pc.utf8_trim(self.verbatim, " \t\r\n\0\xa0\u2009\u200b\u202f\u3000\ufeff")

    @cached_property
    def no_word(self) -> np.ndarray:
        """Which cells are empty, when the column is read as categories."""
        return self._is_in(set(_MISSING).difference(map(str.lower, self.words)))

    @cached_property
    def no_quantity(self) -> np.ndarray:
        """Which cells are empty, when the column is read as numbers or dates."""
        return self._is_in(_MISSING_QUANTITY)

    def _is_in(self, markers: Collection[str]) -> np.ndarray:
        if self.is_numeric:
            return np.asarray(pc.is_null(self.values, nan_is_null=True))
        return np.asarray(pc.is_in(pc.ascii_lower(self.text), pa.array(markers, pa.large_string())))

    @cached_property
    def distinct(self) -> tuple[list[str], np.ndarray]:
        """The distinct texts, and each cell's position among them."""
        encoded = self.text.dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()

    def unique(self) -> tuple["Cells", np.ndarray]:
        """The first cell that holds each distinct value, and each cell's position among those."""
        values = self.values if self.is_text or pa.types.is_temporal(self.values.type) else self.verbatim
        positions = values.dictionary_encode(null_encoding="encode").indices.to_numpy()
        firsts = np.flatnonzero(np.diff(np.maximum.accumulate(positions), prepend=-1))
        return replace(self, values=self.values.take(firsts), lines=self.lines[firsts]), positions

    def where(self, keep: np.ndarray) -> "Cells":
        """The cells at which `keep`, bool [N], is true."""
        if keep.all():
            return self
        return replace(self, values=self.values.filter(keep), lines=self.lines[keep])

    def head(self, count: int) -> "Cells":
        """The first `count` cells."""
        return replace(self, values=self.values[:count], lines=self.lines[:count])

    def refuse(self, mask: np.ndarray, problem: str) -> None:
        """Raise a ValueError if `mask` marks any cell. It cites the first, and goes on with `problem`."""
        if mask.any():
            raise ValueError(self._cite(mask) + problem)

    def warn(self, mask: np.ndarray, remark: str) -> None:
        """As `refuse`, but with a warning."""
        if mask.any():
            warn(self._cite(mask) + remark)

    def _cite(self, mask: np.ndarray) -> str:
        """The place and the text of the first marked cell."""
        row = int(mask.argmax())
        place = f"{self.sheet.origin}, {self.sheet.place(self.lines[row])}"
        return f"{place}, column {quote(self.name)}: {quote(self.text[row].as_py())} "


def matching(text: pa.Array, pattern: str) -> np.ndarray:
    """Which texts match the whole pattern."""
    return np.asarray(pc.match_substring_regex(text, f"^(?:{pattern})$"))
