import json
import subprocess
import sys
from dataclasses import asdict, replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pyrobcnn.data.tables import TableEncoder, read_training_table, stream_table

TABLE = """\
Size,Colour,Day,Kind
1,red,1970-01-02,cat
,Blue,1970-01-04,dog
5,,1970-01-09,cat
9,green,1970-01-01,
"""
X = [[1, 0, 0, 1, 0, 1], [3, 1, 1, 0, 0, 3], [5, 0, 0, 0, 1, 8]]
SAVED = {
    "target": "Kind",
    "task": "classification",
    "classes": ["cat", "dog"],
    "columns": [
        {"name": "Size", "kind": "number", "fill": 3.0, "indicator": True, "unit": ""},
        {"name": "Colour", "kind": "category", "categories": ["Blue", "red"], "indicator": True},
        {"name": "Day", "kind": "date", "fill": 3.0, "indicator": False, "unit": ""},
    ],
    "target_unit": "",
}
SCHEMA = TableEncoder.from_saved(**SAVED)


def targets(*labels):
    return "x,y\n" + "".join(f"{row},{label}\n" for row, label in enumerate(labels))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("pyrobcnn.data.tables.encoder._CHUNK_VALUES", 16)


def test_training_table(train):
    table = train(TABLE)
    assert (table.x.tolist(), table.y.tolist(), table.num_unlabelled) == (X, [0, 1, 0], 1)
    assert (table.x.dtype, table.y.dtype) == (np.float64, np.int64)
    assert table.task_reason == "'Kind' holds text, with 2 different values"


def test_the_saved_format(train):
    schema = train(TABLE).encoder
    size, colour, day = SAVED["columns"]
    assert json.loads(json.dumps(asdict(schema))) == SAVED | {
        "columns": [
            size | {"bounds": [], "required": False, "offsets": [], "zone": ""},
            colour,
            day | {"bounds": [], "required": False, "offsets": [], "zone": ""},
        ],
        "labels": [],
        "conventions": [],
        "by_position": False,
    }
    assert schema == SCHEMA


def test_parquet_equals_csv(tmp_path):
    columns = {
        "Size": [Decimal(1), None, Decimal(5), Decimal(9)],
        "Colour": pa.array(["red", "Blue", None, "green"]).dictionary_encode(),
        "Day": [date(1970, 1, day) for day in (2, 4, 9, 1)],
        "Kind": ["cat", "dog", "cat", None],
        "__index_level_0__": [7, 8, 9, 10],
    }
    pq.write_table(pa.table(columns), path := tmp_path / "table.pq")
    table = read_training_table(path)
    assert (table.x.tolist(), table.num_unlabelled) == (X, 1)
    assert table.encoder == replace(SCHEMA, labels=["cat", "dog"])
    assert next(stream_table(path, SCHEMA, with_target=True)).x.tolist() == X


def test_parquet_types(tmp_path):
    columns = {
        "f": pa.array([1.234, np.nan], pa.float32()),
        "t": pa.array([datetime(1970, 1, 2, 12, tzinfo=UTC)] * 2, pa.timestamp("ns", "UTC")),
        "d": pa.array([1500, 2000], pa.duration("ms")),
        "y": [True, False],
    }
    pq.write_table(pa.table(columns), path := tmp_path / "table.parquet")
    table = read_training_table(path)
    np.testing.assert_allclose(table.x, [[1.234, 0, 1.5, 1.5], [1.234, 1, 1.5, 2]], rtol=1e-7)
    assert table.encoder.classes == ["false", "true"]
    pq.write_table(pa.table({"list": [[1], [2]], **columns}), path)
    with pytest.raises(ValueError, match=r"Column 'list'.*holds list"):
        read_training_table(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="cannot be read as Parquet"):
        read_training_table(path)


@pytest.mark.parametrize(
    ("labels", "task", "classes", "y"),
    [
        ([0.5, 1.5, "NA"], None, [], [0.5, 1.5]),
        ([3, 8, 20], None, [], [3, 8, 20]),
        ([10, 2, "2.0", "1e1"], None, ["2", "10"], [1, 0, 0, 1]),
        ([-1, 1], None, ["-1", "1"], [0, 1]),
        (["007", "010"], None, ["007", "010"], [0, 1]),
        (["None", "mild", "-"], None, ["-", "mild", "None"], [2, 1, 0]),
        ([0, 1, 0], "regression", [], [0, 1, 0]),
        ([2.5, 0.5, 7], "classification", ["0.5", "2.5", "7"], [1, 0, 2]),
    ],
)
def test_task(train, labels, task, classes, y):
    table = train(targets(*labels), task=task)
    assert table.encoder.task == ("classification" if classes else "regression")
    assert (table.encoder.classes, table.y.tolist()) == (classes, y)


def test_named_target(train):
    table = train("Y,x\n0.5,1\n1.5,2\n", target=" y")
    assert (table.encoder.target, table.x.tolist()) == ("Y", [[1], [2]])


def test_label_spellings_merge_with_a_warning(train):
    with pytest.warns(UserWarning, match="are one class, such as 'yes', 'YES'"):
        assert train(targets("YES", "yes", "yes", "no")).encoder.classes == ["no", "yes"]


def test_a_stray_full_stop_makes_no_class_or_category(train, column):
    with pytest.warns(UserWarning, match=r"one class, such as 'yes', 'yes\.'"):
        assert train(targets("yes", "yes.", "no")).y.tolist() == [1, 1, 0]
    assert column("red", "red.", "blue").x.tolist() == [[0, 1], [0, 1], [1, 0]]


def test_a_label_that_means_missing_is_pointed_out(train):
    with pytest.warns(UserWarning, match="'NA' is read as no label"):
        assert train(targets("Europe", "NA", "Asia")).num_unlabelled == 1


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (targets("a", "a"), {}, "single class, 'a'"),
        (targets(1, 1.0), {}, "single class, '1'"),
        (targets("", ""), {}, "target column 'y'.*is empty"),
        (targets(*"abcdefghij"), {}, "like an identifier.*target="),
        (targets("2024-01-01", "2024-01-02"), {}, "holds dates"),
        (targets("a", "b"), {"task": "regression"}, "line 2, column 'y': 'a' is not a finite number"),
        (targets(1, 2), {"task": "ranking"}, "not 'ranking'"),
        (targets(1, 2), {"target": "z"}, "no column 'z'. Its columns are 'x', 'y'"),
    ],
)
def test_bad_targets(train, text, options, message):
    with pytest.raises(ValueError, match=message):
        train(text, **options)


def test_identifiers_and_empty_columns_are_left_out(train, encode):
    with pytest.warns(UserWarning, match="is left out") as caught:
        table = train("id,none,x,y\n" + "".join(f"user{i},,{i},{i}.5\n" for i in range(30)))
    assert [str(warning.message).split()[1] for warning in caught] == ["'id'", "'none'"]
    assert encode("x\n1,5\n2\n", table.encoder) == [[1.5], [2]]


def test_limits(train):
    with pytest.raises(ValueError, match="20,001 columns, and the limit is 20,000"):
        train(",".join(f"c{i}" for i in range(20_001)))
    with pytest.raises(ValueError, match="10,001 classes, and the limit is 10,000"):
        train(targets(*range(10_001)), task="classification")


def test_columns_are_matched_by_name(encode):
    assert encode("notes; DAY ;colour;size\n=1;2.1.1970; RED ;1,0\n", SCHEMA, day_first=True) == X[:1]


def test_missing_column_and_file(write, tmp_path):
    with pytest.raises(ValueError, match="no column 'Size', 'Day'"):
        stream_table(write("Colour\nred\n"), SCHEMA)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        stream_table(tmp_path / "absent.csv", SCHEMA)


def test_names_that_differ_only_in_case(train, encode):
    schema = train("x,X,y\n1,2,0.5\n").encoder
    assert encode("X,x\n4,3\n", schema) == [[3, 4]]
    with pytest.raises(ValueError, match="no column 'X'"):
        encode("x\n3\n", schema)


@pytest.mark.usefixtures("small_chunks")
def test_unseen_categories_warn_once(encode):
    with pytest.warns(UserWarning, match="line 2, column 'Colour': 'pink' was not in the training") as caught:
        assert encode("Size,Colour,Day\n" + "1,pink,1970-01-01\n" * 40, SCHEMA) == [[1, 0, 0, 0, 0, 0]] * 40
    assert len(caught) == 1


def test_empty_rows_keep_their_place(train, encode):
    schema = train("a,b,y\n1,2,0.5\n,,1.5\n").encoder
    empty = [1, 1, 2, 1]
    with pytest.warns(UserWarning, match="empty rows below the data, from line 7 on"):
        assert encode("a,b\n,\n3,4\n\n,\n5,6\n,\n,\n", schema) == [empty, [3, 0, 4, 0], empty, [5, 0, 6, 0]]


def test_a_blank_line_is_a_row_of_a_single_column(column, encode):
    np.testing.assert_array_equal(encode("x\n7\n\n8\n\n", column(1, 3).encoder), [[7], [np.nan], [8]])
    assert encode('x\n1,5\nNA\n2,5\n""\n', column(1, "").encoder) == [[1.5, 0], [1, 1], [2.5, 0], [1, 1]]


@pytest.mark.usefixtures("small_chunks")
def test_streaming_with_targets(train, write):
    labels = [""] * 20 + [0, "1.0", ""] * 10 + [""] * 40
    schema = train(targets(0, 1)).encoder
    chunks = list(stream_table(write(targets(*labels)), schema, with_target=True))
    assert all(0 < len(chunk.x) <= 16 for chunk in chunks)
    assert np.concatenate([chunk.y for chunk in chunks]).tolist() == [0, 1] * 10
    assert np.concatenate([chunk.x[:, 0] for chunk in chunks]).tolist() == [
        i for i in range(90) if labels[i] != ""
    ]
    assert sum(chunk.num_unlabelled for chunk in chunks) == 70


@pytest.mark.parametrize(
    ("label", "message"), [("fox", "'fox' is not one of the model's classes"), ("", "No row")]
)
def test_bad_labels_when_streaming(train, write, label, message):
    schema = train(targets("cat", "dog")).encoder
    with pytest.raises(ValueError, match=message):
        list(stream_table(write(targets(label)), schema, with_target=True))


def test_a_bad_row_is_found_before_any_is_encoded(column, write, small_chunks):
    encoder = column(1, 2).encoder
    with pytest.raises(ValueError, match="line 302"):
        stream_table(write("x,z\n" + "1,2\n" * 300 + "1,2,3\n"), encoder)


def test_tables_do_not_need_torch():
    code = "import sys, pyrobcnn.data.tables, pyrobcnn.data.kinds; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def daily(labels, first_day=""):
    days = [str(date(2021, 1, 1) + timedelta(row)) for row in range(len(labels))]
    days[0] = first_day
    return "day,y\n" + "".join(f"{day},{label}\n" for day, label in zip(days, labels, strict=True))


@pytest.mark.parametrize(
    "text", [daily([5, 6, 9] * 9, "2021-01-01"), daily([5, 6, 9] * 9), targets(*[5, 6, 9] * 9)]
)
def test_the_whole_numbers_of_a_series_are_counts(train, text):
    table = train(text)
    assert (table.encoder.task, table.y.tolist()) == ("regression", [5, 6, 9] * 9)
    assert table.task_reason == "'y' holds the counts of a series"
    assert train(text, task="classification").encoder.classes == ["5", "6", "9"]


@pytest.mark.parametrize(
    "text",
    [
        daily([0, 1] * 12),
        daily(["a", "b", "c"] * 9),
        daily(["01", "02", "03"] * 9),
        daily([5, 6, 9] * 3),
        "day,x,y\n" + "".join(f"2021-01-{1 + row % 14:02},{row},{row % 3}\n" for row in range(60)),
        "x,y\n" + "".join(f"{row**2},{row % 3}\n" for row in range(60)),
    ],
    ids=["two values", "words", "codes", "too short", "dates that repeat", "uneven steps"],
)
def test_other_targets_stay_classes(train, text):
    assert train(text).encoder.task == "classification"
