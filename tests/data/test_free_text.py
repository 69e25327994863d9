"""Which columns are free text, and how their n-grams are hashed."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrobcnn.data.tables import read_training_table
from pyrobcnn.data.tables.ngrams import NUM_BUCKETS, Ngrams
from tests.texts import amounts

LATIN = ["box", "late", "came", "very", "kind", "staff", "never", "again", "the", "was", "broken", "fine"]


def phrases(words, length, count=60, space=" "):
    rng = np.random.default_rng(0)
    return [space.join(rng.choice(words, length)) for _ in range(count)]


def kind_of(values, **options):
    frame = pd.DataFrame({"a": values, "b": np.arange(len(values)) ** 2 / 7})
    return read_training_table(frame, frame["b"] + 0.1, **options).encoder.columns[0].kind


@pytest.mark.parametrize(
    "values",
    [
        phrases(LATIN, 3),
        [text.upper() for text in phrases(LATIN, 6)],
        phrases(LATIN, 9) * 10,
        phrases(LATIN, 4) + ["ok"] * 200 + [None] * 500,
        phrases(list("这个包裹到得很晚服务好坏"), 9, space=""),
        phrases(["สินค้า", "ดีมาก", "ส่งช้า", "ไม่ชอบ", "ราคา"], 4, space=""),
        phrases(["очень", "плохо", "быстро", "товар", "пришёл"], 4),
        phrases(["बहुत", "अच्छा", "सामान", "देर", "नहीं"], 4),
    ],
    ids=["short", "capitals", "repeated", "mostly stock", "Chinese", "Thai", "Russian", "Hindi"],
)
def test_phrases_are_free_text(values):
    assert kind_of(values) == "prose"


def test_names_and_labels_that_repeat_are_not_free_text():
    colleges = [f"University of {name.title()}" for name in phrases(LATIN, 2, 200)]
    assert kind_of(colleges) == "level"
    assert kind_of([name.lower() for name in colleges] * 4) == "level"
    assert kind_of(phrases(LATIN, 9, count=10) * 6) == "category"
    assert kind_of(phrases(LATIN, 9), categorical=["a"]) == "level"


@pytest.mark.parametrize(
    "values",
    [
        [f"order {number} - {number * 7}" for number in range(60)],
        [f"{name}@example.org" for name in phrases(LATIN, 4, space=".")],
        [name.title() for name in phrases(LATIN, 3)],
        phrases(list("王李张刘陈杨明华伟芳娜敏静"), 3, space=""),
    ],
    ids=["orders", "addresses", "people", "Chinese people"],
)
def test_identifiers_are_left_out(values):
    with pytest.warns(UserWarning, match="'a' is left out: it looks like an identifier or a name"):
        assert kind_of(values) == "number"


@pytest.mark.parametrize(
    ("text", "spaced", "num_words"),
    [("Don’t  BUY\n２", "don ' t buy 2", 5), ("很好!", "很 好 !", 3), ("नहीं,", "नहीं ,", 2)],
)
def test_words_keep_their_marks_and_chinese_is_split_into_characters(text, spaced, num_words):
    terms = Ngrams.of([text, spaced]).terms.toarray()
    assert terms.shape == (2, num_words + num_words - 1)  # the words, and their pairs
    assert terms.all()


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.text("abAé ß.!'’\n\t\0１很好のहीं😀", max_size=25), min_size=1, max_size=4))
def test_the_amounts_are_those_that_the_manual_gives(texts):
    ngrams = Ngrams.of(texts)
    found = (ngrams.terms @ ngrams.buckets).toarray()
    for text, row in zip(texts, found, strict=True):
        expected = np.zeros(NUM_BUCKETS)
        for bucket, amount in amounts(text):
            expected[bucket] += amount
        assert np.abs(row - expected).max() < 1e-12
