"""The inputs of a free text, worked out in plain Python from docs/serving.md and an ONNX file's metadata."""

import math
import re
import unicodedata
from itertools import pairwise

from sklearn.utils import murmurhash3_32

from pyrobcnn.data.names import fold


def words_of(text):
    def is_alone(character):
        is_unspaced = unicodedata.name(character, "").startswith(("CJK", "HIRAGANA", "KATAKANA"))
        return is_unspaced or unicodedata.category(character)[0] not in "LMN"

    folded = re.sub("[“”]", '"', re.sub("[‘’]", "'", fold(text)))
    return "".join(f" {character} " if is_alone(character) else character for character in folded).split()


def amounts(text):
    """Pairs of a bucket and an amount."""
    words = words_of(text)
    hashes = {word: murmurhash3_32(word, seed=1, positive=True) for word in words}
    pairs = {(1_000_003 * hashes[first] + hashes[second]) % 2**20 for first, second in pairwise(words)}
    found = [(bucket, 1) for bucket in pairs]
    for word, own in hashes.items():
        runs = [f" {word} "[at : at + size] for size in (3, 4, 5) for at in range(len(word) + 3 - size)]
        buckets = {murmurhash3_32(run, positive=True) % 2**20 for run in runs}
        found += [(own % 2**20, 1), *((bucket, len(buckets) ** -0.5) for bucket in buckets)]
    return found


def inputs_of(text, described):
    *scores, _, known = described
    found = amounts(text)
    if not found and not known["reads_empty"]:
        return [math.nan] * len(described)
    idf = dict(zip(known["buckets"], known["idf"], strict=True))
    norm = math.hypot(*(amount * idf.get(bucket, known["unknown_idf"]) for bucket, amount in found))
    inputs = []
    for score in scores:
        weights = dict(zip(known["buckets"], score["weights"], strict=True))
        inputs.append(sum(amount * weights.get(bucket, 0) for bucket, amount in found) / max(norm, 1))
    total = sum(amount**2 for _, amount in found)
    unknown = sum(amount**2 for bucket, amount in found if bucket not in idf)
    return [*inputs, math.log1p(total), max(unknown / max(total, 1), known["least"])]
