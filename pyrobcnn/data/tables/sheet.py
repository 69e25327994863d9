"""A table file as named columns of cells, whatever its format."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pyrobcnn.data.limits import MAX_COLUMNS, check_limit
from pyrobcnn.data.names import NameIndex, listing, quote
from pyrobcnn.data.tables.options import ReadOptions

Block = tuple[list[pa.Array], np.ndarray]  # some rows of some columns, and the rows' line numbers
Evidence = Callable[[pa.Array], set[str]]  # the conventions that a column's text proves

_BLOCK_CELLS = 200_000
_MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", r"\n", "?"]
_MISSING_QUANTITY = [*_MISSING, "none", "-", "--", "–", "—", "."]  # among words, these may be real values


class Sheet(ABC):
    """One reading of a table file."""

    line_word = "line"

    def __init__(
        self, path: Path, names: Sequence[str], options: ReadOptions, *, expects_point: bool
    ) -> None:
        check_limit(len(names), MAX_COLUMNS, str(path), "columns", "Keep only the columns that matter.")
        self.path, self.names, self.options = path, [name.strip() for name in names], options
        self.expects_point = expects_point
        self._index = NameIndex(self.names)
        self._warned: set[str] = set()
        self._evidence: dict[Evidence, tuple[list[set[str]], set[str]]] = {}

    @abstractmethod
    def blocks(self, positions: Sequence[int], num_rows: int, *, keep_empty: bool) -> Iterator[Block]:
        """The given columns, `num_rows` at a time. `keep_empty` keeps the rows that hold nothing."""

    def locate(self, names: Sequence[str]) -> list[int]:
        """Each named column's position. With both "x" and "X" wanted, neither stands in for the other."""
        wanted = set(names)
        matches = [
            [at for at in self._index.matches(name) if self.names[at] == name or self.names[at] not in wanted]
            for name in names
        ]
        if missing := [name for name, found in zip(names, matches, strict=True) if not found]:
            raise ValueError(
                f"{self.path} has no column {listing(missing)}. Its columns are {listing(self.names, 30)}. "
                "Check the spelling, or add what is missing."
            )
        if twice := [name for name, found in zip(names, matches, strict=True) if len(found) > 1]:
            raise ValueError(f"{self.path} has more than one column named {quote(twice[0])}. Rename one.")
        return [found[0] for found in matches]

    def stream(
        self, positions: Sequence[int], *, width: int = 0, keep_empty: bool = False
    ) -> Iterator[list["Cells"]]:
        """The given columns in blocks, small enough that each row can become `width` numbers."""
        num_rows = max(16, _BLOCK_CELLS // max(width, len(self.names)))
        for arrays, lines in self.blocks(positions, num_rows, keep_empty=keep_empty):
            yield [
                Cells(self, position, array, lines) for position, array in zip(positions, arrays, strict=True)
            ]

    def conventions(self, evidence: Evidence, position: int) -> tuple[set[str], set[str]]:
        """What one column proves, and what all of them do, reading ahead as far as the first proof."""
        if evidence not in self._evidence:
            blocks = self.stream(range(len(self.names)))
            found = (
                [evidence(cells.text) if cells.is_text else set() for cells in block] for block in blocks
            )
            by_column = next(filter(any, found), [set[str]() for _ in self.names])
            self._evidence[evidence] = by_column, set().union(*by_column)
        by_column, anywhere = self._evidence[evidence]
        return by_column[position], anywhere

    def warn(self, cause: str, message: str) -> None:
        """Warn the first time that a cause comes up."""
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(message, stacklevel=2)


@dataclass(frozen=True)
class Cells:
    """Some rows of one column."""

    sheet: Sheet
    position: int
    values: pa.Array
    lines: np.ndarray

    @property
    def name(self) -> str:
        return self.sheet.names[self.position]

    @property
    def is_text(self) -> bool:
        return pa.types.is_large_string(self.values.type)

    @property
    def is_numeric(self) -> bool:
        return pa.types.is_floating(self.values.type) or pa.types.is_integer(self.values.type)

    @cached_property
    def text(self) -> pa.Array:
        """Each cell without the space around it; "" for an empty one."""
        try:
            text = pc.cast(self.values, pa.large_string())
        except pa.ArrowException:
            raise ValueError(
                f"Column {quote(self.name)} of {self.sheet.path} holds {self.values.type}. "
                "Remove it, or turn it into columns of numbers, text or dates."
            ) from None
        return pc.utf8_trim(text.fill_null(""), " \t\r\n\0\xa0\u2009\u200b\u202f\u3000\ufeff")

    @cached_property
    def no_word(self) -> np.ndarray:
        """Which cells are empty, when the column is read as categories."""
        return self._is_in(_MISSING)

    @cached_property
    def no_quantity(self) -> np.ndarray:
        """Which cells are empty, when the column is read as numbers or dates."""
        return self._is_in(_MISSING_QUANTITY)

    def _is_in(self, markers: list[str]) -> np.ndarray:
        if self.is_numeric:
            return as_mask(pc.is_null(self.values, nan_is_null=True))
        return as_mask(pc.is_in(pc.ascii_lower(self.text), pa.array(markers, pa.large_string())))

    @cached_property
    def distinct(self) -> tuple[list[str], np.ndarray]:
        """The distinct texts, and each cell's position among them."""
        encoded = self.text.dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()

    def where(self, keep: np.ndarray) -> "Cells":
        return self if keep.all() else replace(self, values=self.values.filter(keep), lines=self.lines[keep])

    def cite(self, mask: np.ndarray) -> str:
        """The place and the text of the first marked cell, to start a message with."""
        row = int(mask.argmax())
        place = f"{self.sheet.path}, {self.sheet.line_word} {self.lines[row]}, column {quote(self.name)}"
        return f"{place}: {quote(self.text[row].as_py())}"

    def refuse(self, mask: np.ndarray, problem: str) -> None:
        if mask.any():
            raise ValueError(f"{self.cite(mask)} " + problem)


def as_mask(flags: pa.Array) -> np.ndarray:
    return flags.to_numpy(zero_copy_only=False)


def matching(text: pa.Array, pattern: str) -> np.ndarray:
    """Which texts match the whole pattern."""
    return as_mask(pc.match_substring_regex(text, f"^(?:{pattern})$"))
