"""Numbers as they are written in tables."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pyrobcnn.data.tables.days import DOTTED_MONTH
from pyrobcnn.data.tables.sheet import Cells, matching
from pyrobcnn.messages import option


def _pattern(mark: str, separator: str) -> str:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{separator} '’]\d{{3}})+"
    return rf"[-+]?(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}  # by decimal mark
_EITHER = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
_UNIT = (
    r"^[-+−(]?(?P<before>[A-Z]{0,2}\p{Sc})?"  # $, US$
    r"[-+−\d.,'’ \x{a0}\x{202f}]*\d[ \x{a0}\x{202f}]?"
    r"(?P<after>[A-Za-zµμΩł%°\p{Sc}][A-Za-zł/²³]{0,7})?\)?$"  # kg, %, €, °C, m/s²
)
_SCALES = ("%", "k", "m", "mn", "mio", "b", "bn")  # without one of these, a number may mean either
_SPELLINGS = [
    (r"[\x{a0}\x{2009}\x{202f}]", " "),
    ("[−–]", "-"),
    (r"^\((\d.*)\)$", r"-\1"),
    (r"^(\d[\d., ]*)-$", r"-\1"),
]


def find_unit(cells: Cells) -> str:
    """The unit or currency sign that nearly every cell carries, or ""."""
    if _plain(cells) is not None:
        return ""
    filled = cells.text.filter(~cells.no_quantity)
    parts = pc.extract_regex(filled, _UNIT).drop_null()
    for side in ("before", "after"):
        for entry in parts.field(side).value_counts().to_pylist():
            if entry["values"] and entry["counts"] >= 0.9 * len(filled):
                return entry["values"]
    return ""


def is_number(cells: Cells, unit: str = "") -> np.ndarray:
    """Which cells hold a number, with either decimal mark and perhaps `unit`. The result is bool [N]."""
    if _plain(cells) is not None:
        return ~cells.no_quantity
    return matching(_tidy(cells.text, unit), "|".join(_NUMBER.values()))


def parse_numbers(cells: Cells, unit: str = "") -> np.ndarray:
    """The cells as float64 [N], with NaN for any that is no number. An unclear decimal mark is an error."""
    plain = _plain(cells)
    if plain is not None and (cells.is_numeric or _decimal_mark(cells, cells.text) == "."):
        return plain
    text = _tidy(cells.text, unit)
    mark = _decimal_mark(cells, text)
    other_mark = cells.sheet.options.decimal or ("," if mark == "." else ".")
    numbers = _with_mark(text, mark)
    return np.where(np.isnan(numbers), _with_mark(text, other_mark), numbers)


def read_numbers(cells: Cells, unit: str = "") -> np.ndarray:
    """The cells as float64 [N], with NaN for the empty ones. Anything else is an error."""
    numbers = parse_numbers(cells, unit)
    given = cells.sheet.options.decimal
    problem = "is not a finite number" + (" with " + option("decimal", given) if given else "")
    fix = ". Correct it, empty the cell, or remove the line if it is not data."
    cells.refuse(~np.isfinite(numbers) & ~cells.no_quantity, problem + fix)
    if unit and cells.is_text:
        bare = (np.abs(numbers) > 0) & ~matching(cells.text, f".*{re.escape(unit)}.*")
        problem = f"has no {unit} sign, unlike other values of this column"
        cells.refuse(bare & (unit.lower() in _SCALES), f"{problem}, so its scale is unclear. Add it.")
        cells.warn(bare, f"{problem}. It is read as if it had.")
    return numbers


def decimal_marks(cells: Cells) -> set[str]:
    """The marks that a column was settled to have, for a model to remember."""
    if not cells.is_text:
        return set()
    given = cells.sheet.options.decimal
    if given:
        return {given}
    shown = _marks_shown(cells.text[:500])  # nearly always enough
    if shown:
        return shown
    text = _tidy(cells.text, find_unit(cells))
    return {_decimal_mark(cells, text)} if matching(text, _EITHER).any() else _marks_shown(text)


def _plain(cells: Cells) -> np.ndarray | None:
    """The common case, at a fraction of the cost: every cell is empty or written as a program would."""
    try:
        return _floats(cells.values if cells.is_numeric else cells.text, ~cells.no_quantity)
    except pa.ArrowInvalid:
        return None


def _floats(values: pa.Array, keep: np.ndarray) -> np.ndarray:
    numbers = np.full(len(values), np.nan)
    numbers[keep] = values.filter(keep).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return numbers


def _tidy(text: pa.Array, unit: str = "") -> pa.Array:
    """Remove the unit, and respell spaces and minus signs."""
    if unit:
        sign = r"[\s\x{a0}\x{202f}]*".join(["", re.escape(unit), ""])
        text = pc.replace_substring_regex(text, rf"^([-+−(]?){sign}|{sign}(\)?)$", r"\1\2")
    for pattern, replacement in _SPELLINGS:
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def _with_mark(text: pa.Array, mark: str) -> np.ndarray:
    digits = pc.replace_substring_regex(text, rf"[^-+\deE{mark}]", "")
    return _floats(pc.replace_substring(digits, mark, "."), matching(text, _NUMBER[mark]))


def _decimal_mark(cells: Cells, text: pa.Array) -> str:
    """The mark by which to read cells such as 1.234 and 1,234, which make sense with either."""
    sheet = cells.sheet
    if sheet.options.decimal:
        return sheet.options.decimal
    unclear = matching(text, _EITHER)
    if not unclear.any():
        return "."
    shown = _marks_shown(text)
    if not shown:
        shown = sheet.shown(_marks_shown) or {".", ","}.intersection(sheet.remembered)
        expects_point = sheet.expects_point or (len(sheet.names) == 1 and not shown)
        if expects_point and not matching(text, ".*,.*").any():
            shown = {"."} if shown != {","} else set()  # a stray "1,2" elsewhere must not multiply by 1000
    doubt = "could have a decimal mark or a thousands separator, and the table does not settle which. Pass "
    if len(shown) != 1:
        cells.refuse(unclear, doubt + option("decimal", ".") + " or " + option("decimal", ",") + ".")
    return min(shown)


def _marks_shown(text: pa.Array) -> set[str]:
    """The decimal marks of the texts that are numbers with only one of the two."""
    text = pc.utf8_trim(text, "-−()%$€£<>=≤≥ \xa0")
    could_be_month = matching(text, DOTTED_MONTH)
    with_point = matching(text, _NUMBER["."]) & ~could_be_month
    with_comma = matching(text, _NUMBER[","])
    proofs = {".": with_point & ~with_comma, ",": with_comma & ~with_point}
    return {mark for mark, proof in proofs.items() if proof.any()}
