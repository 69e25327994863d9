"""Texts as bags of hashed n-grams: words, runs of characters within words, and pairs of words.

A saved model holds weights for these hashes, so a change here needs a new file format.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array, hstack, vstack

from pyrobcnn.data.names import fold

NUM_BUCKETS = 2**20

_WORD_BY_ITSELF = r"[\p{Han}\p{Hiragana}\p{Katakana}]|[^\pL\pM\pN ]"
_STRAIGHT_QUOTES = str.maketrans("‘’“”", "''\"\"")
_RUN_LENGTHS = (3, 4, 5)
_PAIR_FACTOR = 1_000_003


class Ngrams(NamedTuple):
    """How much T texts hold of each of B buckets, as the product `terms @ buckets`.

    A term is a word or a pair of words. The product is never formed, since it is several times as large.

    Attributes:
        terms: 1 where a text holds a term, [T, V].
        buckets: The amount that each term puts in each bucket, [V, B].
    """

    terms: csr_array
    buckets: csr_array

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Ngrams":
        """Hash the texts. The terms are sorted, so a sum over one text does not depend on the others."""
        folded = pa.array([fold(text).translate(_STRAIGHT_QUOTES) for text in texts], pa.large_string())
        split = pc.split_pattern(pc.replace_substring_regex(folded, _WORD_BY_ITSELF, r" \0 "), " ")
        is_word = pc.not_equal(split.flatten(), "")
        words = split.flatten().filter(is_word)
        owners = split.value_parent_indices().filter(is_word).to_numpy()

        vocabulary = words.unique().sort()
        codes = pc.index_in(words, vocabulary).to_numpy()
        spellings = vocabulary.to_pylist()
        hashes = _hashes(spellings, seed=1)
        of_words = _one_each(hashes % NUM_BUCKETS) + _runs(spellings)

        in_one_text = owners[:-1] == owners[1:]
        pair_hashes = _PAIR_FACTOR * hashes[codes[:-1]] + hashes[codes[1:]]
        pairs, pair_codes = np.unique(pair_hashes[in_one_text] % NUM_BUCKETS, return_inverse=True)

        has_word = _marked(owners, codes, (len(texts), len(spellings)))
        has_pair = _marked(owners[1:][in_one_text], pair_codes, (len(texts), len(pairs)))
        return cls(hstack([has_word, has_pair], "csr"), vstack([of_words, _one_each(pairs)], "csr"))

    def of_texts(self, positions: np.ndarray) -> "Ngrams":
        """The texts at these positions."""
        return self._replace(terms=self.terms[positions])

    def in_buckets(self, positions: np.ndarray) -> "Ngrams":
        """Only the buckets at these positions."""
        return self._replace(buckets=self.buckets[:, positions])

    def among(self, buckets: np.ndarray) -> np.ndarray:
        """The positions of those of the sorted `buckets` that any term falls in."""
        own = np.unique(self.buckets.indices).astype(buckets.dtype)
        starts = np.searchsorted(buckets, own)
        return starts[starts < np.searchsorted(buckets, own, side="right")]

    def times(self, weights: np.ndarray) -> np.ndarray:
        """Each text's sum of its amounts times the buckets' `weights`, [T, ...] from [B, ...]."""
        return self.terms @ (self.buckets @ weights)

    def transposed_times(self, values: np.ndarray) -> np.ndarray:
        """Each bucket's sum of its amounts times the texts' `values`, [B, ...] from [T, ...]."""
        return self.buckets.T @ (self.terms.T @ values)

    def squared(self) -> "Ngrams":
        """With the square of each amount that a term puts in a bucket."""
        return self._replace(buckets=self.buckets.power(2))

    def totals(self) -> np.ndarray:
        """Each text's sum of its amounts, [T]."""
        return self.terms @ self.buckets.sum(axis=1)

    def counts(self, copies: np.ndarray) -> np.ndarray:
        """How many terms fall in each bucket, [B], if each text occurs `copies` times, [T]."""
        return self._replace(buckets=self.buckets.sign()).transposed_times(copies)


def _runs(words: Sequence[str]) -> csr_array:
    """Each word's runs of characters, [V, B]. Together they have the length 1, as the word itself has."""
    padded = [f" {word} " for word in words]
    counts = [sum(max(len(word) - length + 1, 0) for length in _RUN_LENGTHS) for word in padded]
    runs = (
        word[at : at + length]
        for word in padded
        for length in _RUN_LENGTHS
        for at in range(len(word) - length + 1)
    )
    owners = np.arange(len(words)).repeat(counts)
    buckets = _hashes(runs, seed=0) % NUM_BUCKETS
    marked = _marked(owners, buckets, (len(words), NUM_BUCKETS))
    sizes = np.diff(marked.indptr)
    marked.data /= np.sqrt(sizes.repeat(sizes))
    return marked


def _hashes(texts: Iterable[str], seed: int) -> np.ndarray:
    from sklearn.utils import murmurhash3_32  # slow to import, and a model with no text predicts without it

    return np.fromiter((murmurhash3_32(text, seed, positive=True) for text in texts), np.int64)


def _one_each(buckets: np.ndarray) -> csr_array:
    return _marked(np.arange(len(buckets)), buckets, (len(buckets), NUM_BUCKETS))


def _marked(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    """1 at these places, however often each is named."""
    places = (rows.astype(np.int32), columns.astype(np.int32))
    return csr_array((np.ones(len(rows), bool), places), shape).astype(np.float64)
