"""Whether NA among words is a value, such as North America or Namibia, or marks an empty cell."""

import re
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from pyrobcnn.data.tables.sheet import Cells, matching

NA_WORDS = "(?i:na)|Nan|Nat|Null"  # marks of an empty cell that can also be names

_SHAPES = {"NA": "[A-Z]{2}", "Na": "[A-Z][a-z]", "na": "[a-z]{2}"}
_REGIONS = {"EMEA", "APAC", "LATAM", "APJ", "JAPAC", "MEA", "MENA", "ANZ", "EU", "ROW"}
_NORTH_AMERICA = {"AMER", "AMERICAS", "NAM", "NORAM", "NORTH AMERICA", "US", "USA"}


def with_words(cells: Cells) -> Cells:
    """The same cells, told which marks of an empty cell are values here.

    All are in a column that is declared categorical. Otherwise NA is one beside codes of its shape, such as
    US and DE, or beside sales regions, such as EMEA. If the table also has NA among numbers, it warns.
    """
    if not cells.is_text:
        return cells
    texts, _ = cells.distinct
    if cells.categorical:
        return replace(cells, words=[text for text in texts if text])
    words = [word for word in _SHAPES if word in texts and _is_value(word, texts)]
    for word in words:
        if word in cells.sheet.shown(_marks_among_numbers):
            doubt = "is read as a value, though it marks empty cells in other columns."
            cells.warn(matching(cells.text, word), f"{doubt} If it does so here too, empty these cells.")
    return replace(cells, words=words)


def _is_value(word: str, texts: Sequence[str]) -> bool:
    others = [text for text in texts if text != word]
    if sum(bool(re.fullmatch(_SHAPES[word], text)) for text in others) >= 2:
        return True
    names = {text.upper() for text in others}
    return bool(names & _REGIONS) and not names & _NORTH_AMERICA


def _marks_among_numbers(distinct: pa.Array) -> set[str]:
    marks = matching(distinct, "|".join(_SHAPES))
    numbers = matching(distinct, r"[-+]?[\d.,]+")
    return set(distinct.filter(marks).to_pylist()) if numbers.sum() > len(distinct) / 2 else set()
