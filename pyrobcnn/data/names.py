"""Matching the names of columns, categories and classes as people type them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

Label = str | int | float | bool  # a class as the user gave it

_FINAL_STOP = re.compile(r"(?<=[^\W\d])\.$")  # after a letter, as in "yes."


def fold(name: str) -> str:
    """The form in which names are compared: no letter case, stray spaces, Unicode variants or final stop."""
    words = unicodedata.normalize("NFKC", name).casefold().split()
    return _FINAL_STOP.sub("", " ".join(words))


def listing(names: Sequence[str], most: int = 10) -> str:
    """The first few names, quoted for a message."""
    shown = ", ".join(quote(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def quote(text: str) -> str:
    """A text for a message: in quotes, and cut short if it is long."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


class NameIndex:
    """Finds names in a list. An exact match wins, so that "a" and "A" can both be there."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._positions: dict[str, list[int]] = defaultdict(list)
        for position, name in enumerate(names):
            self._positions[fold(name)].append(position)

    def matches(self, name: str) -> list[int]:
        """The positions of the exact matches or, with none, of those that `fold` makes equal."""
        close = self._positions.get(fold(name), [])
        return [position for position in close if self._names[position] == name] or close

    def find(self, name: str) -> int:
        """The position of the one match, or -1."""
        matches = self.matches(name)
        return matches[0] if len(matches) == 1 else -1
