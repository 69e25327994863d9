"""DataFrames, and the files that they are written to."""

import json
from dataclasses import asdict
from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pyrobcnn.data.tables import TableEncoder, read_training_table

WORDS = ["red", "dark blue", "Köln", "a,b", "x;y", 'say "hi"', "two\nlines", "東京"]


def random_frame(seed):
    """Each column has empty cells, and a first cell that shows how it is written."""
    rng, size = np.random.default_rng(seed), 12 + 5 * seed
    days = [date(2024, 1, 31) - timedelta(int(days)) for days in [0, *rng.integers(0, 9000, size - 1)]]
    frame = pd.DataFrame(
        {
            "amount": [0.5, *(rng.normal(size=size - 1) * 10.0 ** rng.integers(-1, 6)).round(3)],
            "count": pd.array(rng.integers(-5, 5000, size), "Int64"),
            "word": rng.choice(rng.choice(WORDS, 4), size),
            "zip": ["02134", *rng.choice(["02134", "00501", "94110"], size - 1)],
            "country": pd.Categorical(["NA", "US", "DE", *rng.choice(["NA", "US", "DE"], size - 3)]),
            "flag": pd.array(rng.random(size) < 0.5, "boolean"),
            "day": pd.to_datetime(days),
        }
    )
    frame = frame.mask((rng.random(frame.shape) < 0.15) & (np.arange(size) > 2)[:, None])
    return frame.assign(y=rng.normal(size=size).round(2) + 0.25)


def saved(write, name="table.csv", **options):
    def save(frame, folder):
        write(frame, folder / name, index=False, **options)
        return folder / name

    return save


WAYS = {
    "csv": saved(pd.DataFrame.to_csv),
    "german": saved(pd.DataFrame.to_csv, sep=";", decimal=",", date_format="%d.%m.%Y", encoding="utf-8-sig"),
    "american": saved(pd.DataFrame.to_csv, date_format="%m/%d/%y", lineterminator="\r\n", quoting=1),
    "unicode text": saved(pd.DataFrame.to_csv, sep="\t", encoding="utf-16", na_rep="#N/A"),
    "pipes": saved(pd.DataFrame.to_csv, sep="|", date_format="%d %b %Y", na_rep="NULL"),
    "gzip": saved(pd.DataFrame.to_csv, "table.csv.gz"),
    "excel": saved(pd.DataFrame.to_excel, "table.xlsx"),
    "parquet": saved(pd.DataFrame.to_parquet, "table.parquet"),
    "polars": lambda frame, _: pl.from_pandas(frame),
    "objects": lambda frame, _: frame.astype(object),
    "reordered": lambda frame, _: frame[frame.columns[::-1]].set_axis(frame.index[::-1]),
}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("way", WAYS)
def test_a_frame_reads_back_the_same_however_it_is_written(tmp_path, way, seed):
    frame = random_frame(seed)
    expected, written = read_training_table(frame), WAYS[way](frame, tmp_path)
    np.testing.assert_array_equal(expected.x[:, 0], frame.amount.fillna(frame.amount.median()))
    np.testing.assert_array_equal(expected.encoder.encode(written), expected.x)

    table = read_training_table(written, target="y")
    encoder = TableEncoder.from_saved(**json.loads(json.dumps(asdict(table.encoder))))
    assert encoder == table.encoder
    np.testing.assert_allclose(table.y, frame.y, rtol=1e-14)
    np.testing.assert_array_equal(encoder.encode(frame), table.x)
    assert sorted(table.x.T.tolist()) == sorted(expected.x.T.tolist())


@pytest.mark.parametrize("series", [list, np.array, pd.Series, pd.Categorical, pl.Series])
@pytest.mark.parametrize(
    "labels", [[10, -1, 10], [True, False, True], [2.5, 1.0, 2.5], ["1.0", "1", "1.0"], [" b", "None", " b"]]
)
def test_labels_come_back_as_given(series, labels):
    table = read_training_table(pd.DataFrame({"x": [1, 2, 3]}), series(labels), task="classification")
    encoder = TableEncoder.from_saved(**json.loads(json.dumps(asdict(table.encoder))))
    decoded = [(encoder.labels or encoder.classes)[code] for code in table.y]
    assert [(label, type(label)) for label in decoded] == [(label, type(label)) for label in labels]


def test_rows_without_a_target_are_reported():
    table = read_training_table(pl.DataFrame({"x": [1, 2, 3]}), [0.5, np.nan, 1.5])
    assert (table.x.tolist(), table.num_unlabelled) == ([[1], [3]], 1)


def test_odd_types_and_names():
    frame = pd.DataFrame(
        {
            0: [1, "2", None],
            1: [Decimal("1.234"), None, Decimal(2)],
            2: pd.to_timedelta([1, None, 3], unit="min"),
            3: pd.to_datetime(["1970-01-02 07:00"] * 3).tz_localize("Europe/Berlin"),
        }
    )
    x = read_training_table(frame, [0.5, 1.5, 2.5]).x
    np.testing.assert_allclose(x[0], [1, 0, 1.234, 0, 60, 0, 1.25])
    assert x[:, [1, 3, 5]].tolist() == [[0, 0, 0], [0, 1, 1], [1, 0, 0]]


def test_a_column_with_no_values_is_empty_whatever_its_type():
    frame = pd.DataFrame({"n": [1, None], "c": ["a", None], "d": [date(1970, 1, 2), None]})
    table = read_training_table(frame, [0.5, 1.5])
    for empty in (None, np.nan, pd.NA, pd.NaT):
        assert table.encoder.encode(pd.DataFrame([[empty] * 3], columns=list("ncd"))).tolist() == [
            table.x[1].tolist()
        ]


def test_an_identifier_is_used_only_when_declared():
    frame = pd.DataFrame({"id": [f"user{i}" for i in range(30)], "x": range(30), "y": 0.5})
    with pytest.warns(UserWarning, match="'id' is left out.*categorical="):
        assert read_training_table(frame).encoder.width == 1
    assert read_training_table(frame, categorical=["id"]).encoder.width == 31


@pytest.mark.parametrize(
    ("table", "y", "message"),
    [
        (np.zeros((2, 2)), [1, 2], "DataFrame with named columns, not ndarray"),
        (pd.DataFrame({"x": [1, 2]}), [1], "each of the 2 rows"),
        (pd.DataFrame({"x": []}), [], "no rows"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), [1], "more than one column named 'x'"),
        (pd.DataFrame({"x": [1, np.inf]}), [1, 2], "row 1, column 'x': 'inf' is not a finite"),
        (pl.DataFrame({"x": [[1], [2]]}), [1, 2], "Column 'x' of the DataFrame holds large_list"),
    ],
)
def test_bad_frames(table, y, message):
    with pytest.raises(ValueError, match=message):
        read_training_table(table, y)


@pytest.mark.parametrize("frequency", ["D", "W", "M", "Q", "Y"])
def test_a_period_is_the_day_on_which_it_starts(tmp_path, frequency):
    periods = pd.period_range("2021-03-01", periods=3, freq=frequency)
    days = (periods.start_time - pd.Timestamp(0)).days.tolist()
    frame = pd.DataFrame({"when": [*periods, pd.NaT], "y": 0.5})
    frame.to_parquet(path := tmp_path / "periods.parquet")
    for table in (frame, path):
        read = read_training_table(table)
        assert read.encoder.columns[0].kind == "date"
        assert read.x.tolist() == [[day, 0] for day in days] + [[days[1], 1]]


@pytest.mark.parametrize("index", [pd.date_range, pd.period_range])
def test_an_index_of_dates_is_kept_in_parquet(tmp_path, index):
    frame = pd.DataFrame({"y": [0.5, 1.5]}, index=index("1970-01-02", periods=2, freq="D"))
    frame.to_parquet(path := tmp_path / "indexed.parquet")
    assert read_training_table(path).x.tolist() == [[1], [2]]


def test_months_that_pandas_read_as_floats():
    frame = pd.DataFrame({"month": [11.1970, 12.1970, 1.1971, 2.1971], "y": 0.5})
    assert read_training_table(frame).x[:, 0].tolist() == [304, 334, 365, 396]


@pytest.mark.parametrize("dtype", ["category", "interval"])
def test_intervals_are_categories(dtype):
    frame = pd.DataFrame({"age": pd.cut([5.0, 15, 5, 99], [0.0, 10, 20]).astype(dtype), "y": 0.5})
    table = read_training_table(frame)
    assert table.encoder.columns[0].categories == ["(0.0, 10.0]", "(10.0, 20.0]"]
    assert table.x.tolist() == [[1, 0, 0], [0, 1, 0], [1, 0, 0], [0, 0, 1]]


def test_a_string_view_with_a_null_is_text(tmp_path):
    columns = {"word": pa.array(["a", None, "b", "a"], pa.string_view()), "y": [0.5, 1.5, 2.5, None]}
    pq.write_table(pa.table(columns), path := tmp_path / "views.parquet")
    assert read_training_table(path).x.tolist() == [[1, 0, 0], [0, 0, 1], [0, 1, 0]]
