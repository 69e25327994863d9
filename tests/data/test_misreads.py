"""Ordinary tables that are easy to read wrongly."""

import gzip
from datetime import date

import openpyxl
import pandas as pd
import pytest

from pyrobcnn.data.tables import read_training_table, stream_table

ZIPS = ["02134", "00501", "10001"]


@pytest.mark.parametrize("unit", ["k", "M", "%"])
def test_a_scale_missing_from_a_few_cells_is_an_error(column, unit):
    with pytest.raises(ValueError, match=f"line 3, column 'x': '900' has no {unit} sign"):
        column(f"5{unit}", "900", *(f"{number}{unit}" for number in range(20)))


def test_a_unit_missing_from_a_few_cells_is_pointed_out(column):
    with pytest.warns(UserWarning, match="line 3, column 'x': '900' has no kg sign"):
        assert column("0", "900", *["5 kg"] * 20).x[:3, 0].tolist() == [0, 900, 5]


@pytest.mark.parametrize("cells", [["5k", "900", "12k"], ["5 kg", "900 g", "7 kg"], ["$5", "€7", "$3"]])
def test_mixed_units_are_never_read_as_one(column, cells):
    with pytest.warns(UserWarning, match="column 'x'.*read as text"):
        assert column(*cells * 3).encoder.columns[0].kind == "category"


@pytest.mark.parametrize("labels", [["1.1", "1.10", "1.2"], ["1.10", "1.2", "2.0"], ["007", "07", "7"]])
def test_labels_that_are_equal_as_numbers_stay_apart(train, labels):
    table = train("x,y\n" + "".join(f"1,{label}\n" for label in labels * 2), task="classification")
    assert table.encoder.classes == labels
    assert [table.encoder.classes[code] for code in table.y] == labels * 2


@pytest.mark.parametrize(
    "text",
    [
        "name0,1,0.0\nname1,2,1.5\nname2,3,3.0\n",
        "Ada,36,1950,yes\nBob,41,2300,no\nCy,29,1700,no\n",
        "2024-01-31,Ada,yes\n2024-02-01,Bob,no\n2024-02-02,Cy,no\n",
        "red,big,yes\nblue,big,no\nred,small,yes\n",
    ],
)
def test_a_missing_header_is_an_error_with_a_way_out(train, text):
    with pytest.raises(ValueError, match=r"no header.*header=False"):
        train(text)
    table = train(text, header=False)
    assert (len(table.x), table.encoder.columns[0].name) == (3, "1")


@pytest.mark.parametrize("header", ["kind,2019,2020,2021", "kind,400,402,404", "kind,1,2,3", "kind,x,7,y"])
def test_numbers_can_be_names(train, header):
    table = train(f"{header}\na,5,3,0.5\nb,6,1,1.5\n")
    assert (table.encoder.target, len(table.x)) == (header.split(",")[-1], 2)


def test_a_word_above_a_few_labels_shows_a_header(train):
    assert train("10,20,50,class\n" + "1,2,3,a\n4,5,6,b\n" * 5).encoder.target == "class"


def test_a_doubtful_header_can_be_confirmed(train):
    assert train("9,4\n5,0.5\n6,1.5\n", header=True).encoder.target == "4"


@pytest.mark.parametrize("again", ["c,kind", "\ufeffc,kind", "C, Kind"])
def test_a_repeated_header_is_left_out(train, again):
    with pytest.warns(UserWarning, match="repeats its header, first on line 4"):
        table = train(f"c,kind\nx,a\ny,b\n{again}\nx,a\n")
    assert (table.encoder.classes, table.y.tolist()) == (["a", "b"], [0, 1, 0])


def test_joined_files_with_their_columns_in_another_order_are_refused(train):
    with pytest.raises(ValueError, match="line 4 is the header in another order"):
        train("c,kind\nx,a\ny,b\nkind,c\na,x\n")


def test_leading_zeros_make_a_category(column, encode):
    encoder = column(*ZIPS).encoder
    assert encoder.columns[0].categories == sorted(ZIPS)
    assert encode("x\n02134\n2134\n", encoder) == [[0, 1, 0]] * 2  # a spreadsheet drops the zero


@pytest.mark.parametrize(
    ("codes", "dtype"), [(ZIPS, str), (ZIPS, "category"), (["10001", "94110"], str), ([1, 2], "category")]
)
def test_codes_stored_as_text_or_categories_stay_categories(tmp_path, codes, dtype):
    frame = pd.DataFrame({"zip": pd.Series(codes, dtype=dtype), "y": 0.5})
    frame.to_parquet(path := tmp_path / "zip.parquet")
    for table in [frame, path] if isinstance(codes[0], str) else [frame]:  # Parquet keeps no others
        assert read_training_table(table).encoder.columns[0].categories == sorted(map(str, codes))


def test_na_among_codes_is_a_category(column, encode, train):
    encoder = column("NA", "US", "DE", "").encoder
    assert encoder.columns[0].categories == ["DE", "NA", "US"]
    assert encode("x,z\nNA,1\n,1\n", encoder) == [[0, 1, 0, 0], [0, 0, 0, 1]]
    assert train("x,y\n1,NA\n2,EU\n3,AS\n").y.tolist() == [2, 1, 0]


def test_na_among_regions_is_north_america(column, train):
    assert column("EMEA", "NA", "APAC").encoder.columns[0].categories == ["APAC", "EMEA", "NA"]
    assert train("x,y\n1,EMEA\n2,NA\n3,APAC\n").y.tolist() == [1, 2, 0]


@pytest.mark.parametrize("labels", [["yes", "no"], ["YES", "NO"], ["HIGH", "LOW"], ["EMEA", "AMER"]])
def test_na_among_other_labels_is_no_class_and_is_named(train, labels):
    with pytest.warns(UserWarning, match="'NA' is read as no label"):
        table = train("x,y\n1,{}\n2,NA\n3,{}\n".format(*labels))
    assert table.encoder.classes == sorted(labels)


def test_na_as_a_code_is_questioned_where_it_also_marks_empty_cells(train):
    with pytest.warns(UserWarning, match="'NA' is read as a value, though it marks empty cells"):
        assert train("x,y\n1,TX\n2,NA\nNA,CA\n").encoder.classes == ["CA", "NA", "TX"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"{size} {'kg' if size % 2 else 'g'}" for size in range(60)], "is in another unit"),
        ([*range(300), *(f"about {size}" for size in range(25))], "25 cells of text among numbers"),
    ],
    ids=["units", "notes"],
)
@pytest.mark.filterwarnings("ignore:.*read as text")
def test_measurements_are_never_left_out_as_identifiers(column, cells, message):
    with pytest.raises(ValueError, match=message):
        column(*cells)


def test_a_target_of_bounds_is_refused_as_such(train):
    rows = "".join(f"{row},{'<' * (row % 3 > 0)}{row}.5\n" for row in range(90))
    with pytest.raises(ValueError, match=r"'<1\.5' is a bound"):
        train("x,y\n" + rows)


def test_na_among_words_is_empty_unless_declared(column):
    with pytest.warns(UserWarning, match="'NA' is read as an empty cell.*categorical="):
        assert column("NA", "Asia").encoder.columns[0].categories == ["Asia"]
    assert column("NA", "Asia", categorical=["x"]).encoder.columns[0].categories == ["Asia", "NA"]


@pytest.mark.parametrize("name", ["Unnamed: 0", "Unnamed: 0.1", "...1"])
def test_a_saved_index_is_left_out(train, name):
    with pytest.warns(UserWarning, match=f"Column 1 .'{name}'. is left out"):
        assert train(f"{name},x,y\n0,5,0.5\n1,6,1.5\n").x.tolist() == [[5], [6]]


@pytest.mark.parametrize(
    ("cells", "options", "new", "value"),
    [
        (["0,5", "2"], {}, "1.234", 1234),
        (["0.5", "2"], {}, "1.234", 1.234),
        (["1", "2"], {"decimal": ","}, "1,234", 1.234),
        (["0,5 kg", "2 kg"], {}, "1,234 kg", 1.234),
        (["31/01/1970"], {}, "01/02/1970", 31),
        (["01/31/1970"], {}, "01/02/1970", 1),
        (["01-03-70"], {"day_first": True}, "01-02-70", 31),
        (["31/01/1970"], {}, "01/13/1970", 12),  # what the new file shows comes first
    ],
)
def test_what_training_settled_serves_a_small_file(column, encode, cells, options, new, value):
    encoder = column(*cells, sep=";", **options).encoder
    assert encode(f"x;z\n{new};a\n", encoder) == encode(f'x\n"{new}"\n', encoder) == [[value]]


@pytest.mark.parametrize(
    ("cell", "new", "message"),
    [
        ("1970-01-31", "x\n01/02/1970\n", "day or the month first"),
        ("31/01/1970", "x\n24-01-15\n", "year first or last"),
        ("7", "x;z\n1.234;a\n", "decimal mark"),
        ("0,5", "x,z\n1.234,a\n", "decimal mark"),
    ],
)
def test_what_training_did_not_settle_is_not_guessed(column, encode, cell, new, message):
    encoder = column(cell, sep=";").encoder
    with pytest.raises(ValueError, match=message):
        encode(new, encoder)


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Sales"], [], ["zip", "share", "day", "y", "note"], [2134, 0.07, date(1970, 1, 3), 1.234]):
        book.active.append(row)
    book.active["A4"].number_format, book.active["B4"].number_format = "00000", "0%"
    book.create_sheet("Notes").append(["none"])
    book.save(path := tmp_path / "sales.xlsx")
    with pytest.warns(UserWarning, match="2 sheets. Only 'Sheet' is read"):
        table = read_training_table(path, drop=["note"])
    assert (table.x.tolist(), table.y.tolist()) == ([[1, 7, 2]], [1.234])
    with pytest.warns(UserWarning, match="2 sheets"):
        assert next(stream_table(path, table.encoder, keep=["zip", "day"])).kept == [
            ["02134"],
            ["1970-01-03"],
        ]


@pytest.mark.parametrize(
    ("data", "message"),
    [(gzip.compress(b"x,y\n1,2\n")[:-6], "damaged gzip"), (b"\xd0\xcf\x11\xe0", "old or locked Excel")],
    ids=["gzip", "xls"],
)
def test_files_that_cannot_be_unpacked(tmp_path, data, message):
    (path := tmp_path / "table").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_training_table(path)
