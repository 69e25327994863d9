"""Columns of free text. One is read as `Prose`, which training replaces by the `Text` that it learns."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pyrobcnn.data.names import fold
from pyrobcnn.data.tables.ngrams import Ngrams
from pyrobcnn.data.tables.sheet import Cells

_TEXTS_AT_ONCE = 5000
_LOOKED_AT = 2000  # different values, that show what a column holds
_FEWEST_TEXTS = 21  # different ones. Fewer are a list of answers
_OFTEN_NEW = 0.1  # of the filled cells, that have a value of their own
_PHRASE = 2.5  # words, on average
_PHRASE_WITHOUT_CASE = 3.5  # where no small letters show that it is not a name
_LONGER_THAN_NAMES = 5
_LONGER_THAN_LABELS = 7

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"  # two characters count as a word
_UNSPACED_ALPHABETS = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"  # and here four
_WORD = rf"[{_UNSPACED}]{{2}}|[{_UNSPACED_ALPHABETS}]{{4}}|(?:^|\s)\pP*[^\PL{_UNSPACED}{_UNSPACED_ALPHABETS}]"


def is_free_text(cells: Cells) -> bool:
    """Whether a column of text holds phrases or sentences, and not categories, names or identifiers."""
    if cells.categorical or not cells.is_text:
        return False
    texts, positions = cells.where(~cells.no_word).distinct
    if len(texts) < _FEWEST_TEXTS:
        return False
    sample = pa.array(sorted(texts)[:: 1 + len(texts) // _LOOKED_AT], pa.large_string())
    mean_words = _count(sample, _WORD) / len(sample)
    is_often_new = (np.bincount(positions) == 1).sum() >= _OFTEN_NEW * len(positions)
    if not is_often_new:
        return mean_words >= _LONGER_THAN_LABELS
    capitals = _count(sample, r"\s\p{Lu}")
    small_letters = _count(sample, r"\s\p{Ll}")
    if capitals > small_letters:
        return mean_words >= _LONGER_THAN_NAMES
    return mean_words >= (_PHRASE if small_letters >= len(sample) else _PHRASE_WITHOUT_CASE)


def _count(texts: pa.Array, pattern: str) -> int:
    """Of the pattern's matches. They are replaced, since pyarrow's own count matches ^ again after each."""
    marked = pc.replace_substring_regex(pc.replace_substring(texts, "\0", ""), pattern, "\0")
    return pc.sum(pc.count_substring(marked, "\0")).as_py()


@dataclass(frozen=True, eq=False)
class Prose:
    """Free text before training. Its one input is a fingerprint of the text, which is 0 for an empty cell."""

    name: str
    kind: Literal["prose"]
    fingerprints: np.ndarray  # of the column's different texts, in rising order
    ngrams: Ngrams  # of the same texts

    width: ClassVar[int] = 1
    indicator: ClassVar[bool] = False

    @classmethod
    def of(cls, cells: Cells) -> "Prose":
        """Hash the n-grams of a training column."""
        texts, _ = _texts(cells)
        fingerprints, firsts = np.unique(_fingerprints(texts), return_index=True)
        return cls(cells.name, "prose", fingerprints, Ngrams.of([texts[first] for first in firsts]))

    def described(self) -> list[dict[str, object]]:
        """How the column's input is made."""
        return [{"column": self.name, "kind": "fingerprint"}]

    def example(self) -> np.ndarray:
        """What `read` gives for one empty cell."""
        return np.zeros((1, 1))

    def read(self, cells: Cells) -> np.ndarray:
        """Each cell's fingerprint, [N, 1]."""
        texts, positions = _texts(cells)
        return _fingerprints(texts)[positions, None]

    def expand(self, fingerprints: np.ndarray) -> np.ndarray:
        """The input, [N, 1], from what `read` gave."""
        return fingerprints

    def positions(self, fingerprints: np.ndarray) -> np.ndarray:
        """Where the texts with these fingerprints are in `ngrams`."""
        return np.searchsorted(self.fingerprints, fingerprints)


class Sizes(NamedTuple):
    """Of T texts, each [T]."""

    length: np.ndarray  # log(1 + the sum of its squared amounts), which counts a word twice and a pair once
    unfamiliar: np.ndarray  # the share of that sum in unknown buckets
    norm: np.ndarray  # of its amounts, each times its bucket's inverse document frequency

    @classmethod
    def of(cls, ngrams: Ngrams, buckets: np.ndarray, idf: np.ndarray, unknown_idf: float) -> "Sizes":
        """Measure texts, given the known `buckets`, [F], and their inverse document frequencies, [F]."""
        squares = ngrams.squared()
        total = squares.totals()
        known = squares.in_buckets(buckets)
        unknown = (total - known.totals()).round(9)  # so that a familiar text has exactly none
        norm = np.sqrt(known.times(idf**2) + unknown * unknown_idf**2)
        return cls(np.log1p(total), unknown / total.clip(1), norm.clip(1))


@dataclass(frozen=True, eq=False)
class Text:
    """Free text, as S linear scores of its n-grams, then its length, and then its unfamiliar share.

    If `reads_empty`, an empty cell is a text with no words. Otherwise its inputs are NaN, for unknown.
    """

    name: str
    kind: Literal["text"]
    buckets: np.ndarray  # [F], those that are known
    idf: np.ndarray  # [F]
    unknown_idf: float
    weights: np.ndarray  # [F, S]
    least_unfamiliar: float = 0.0  # so that a text is not novel for being more familiar than is usual
    reads_empty: bool = True

    indicator: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name in ("buckets", "idf", "weights"):  # a file gives tensors
            object.__setattr__(self, name, np.asarray(getattr(self, name)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Text) and all(map(np.array_equal, vars(self).values(), vars(other).values()))

    @property
    def width(self) -> int:
        """The number of inputs that the column becomes."""
        return self.weights.shape[1] + 2

    def described(self) -> list[dict[str, object]]:
        """How each of the column's inputs is made, for a program outside Python."""
        known = {"buckets": self.buckets.tolist(), "idf": self.idf.tolist(), "unknown_idf": self.unknown_idf}
        inputs: list[dict[str, object]] = [
            *({"kind": "text_score", "weights": weights} for weights in self.weights.T.tolist()),
            {"kind": "text_length"},
            {"kind": "text_unfamiliar", "least": self.least_unfamiliar, **known},
        ]
        return [{"column": self.name, "reads_empty": self.reads_empty, **one} for one in inputs]

    def example(self) -> np.ndarray:
        """What `read` gives for one cell that holds a few words."""
        return self.inputs(Ngrams.of(["a few words"]))

    def read(self, cells: Cells) -> np.ndarray:
        """The inputs, [N, width]."""
        texts, positions = _texts(cells)
        starts = range(0, len(texts), _TEXTS_AT_ONCE)
        parts = [self.inputs(Ngrams.of(texts[start : start + _TEXTS_AT_ONCE])) for start in starts]
        return np.concatenate(parts)[positions]

    def expand(self, inputs: np.ndarray) -> np.ndarray:
        """The inputs, which `read` gave already."""
        return inputs

    def inputs(self, ngrams: Ngrams) -> np.ndarray:
        """The inputs of T texts, [T, width]."""
        used = ngrams.among(self.buckets)
        buckets = self.buckets[used]
        sizes = Sizes.of(ngrams, buckets, self.idf[used].astype(np.float64), self.unknown_idf)
        scores = ngrams.in_buckets(buckets).times(self.weights[used]) / sizes.norm[:, None]
        inputs = np.column_stack([scores, sizes.length, sizes.unfamiliar.clip(self.least_unfamiliar)])
        if not self.reads_empty:
            inputs[sizes.length == 0] = np.nan
        return inputs


def _texts(cells: Cells) -> tuple[list[str], np.ndarray]:
    """The different texts, with "" for any mark of an empty cell, and each cell's position among them."""
    texts, positions = cells.distinct
    is_empty = np.bincount(positions, cells.no_word) > 0
    return ["" if empty else text for text, empty in zip(texts, is_empty, strict=True)], positions


def _fingerprints(texts: Sequence[str]) -> np.ndarray:
    """Numbers below 1, of 56 bits before rounding, that are equal for texts that `fold` makes equal."""
    forms = [fold(text).encode() for text in texts]
    digests = (hashlib.blake2b(form, digest_size=7).digest() if form else b"" for form in forms)
    return np.array([int.from_bytes(digest) / 2**56 for digest in digests])
