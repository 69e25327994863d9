"""Files as people save them."""

import pytest

from pyrobcnn.data.tables import ReadOptions, read_training_table

CLEAN = "size,colour,price\n1.5,café,10.25\n-2,red,1200.5\n3.25,red,7\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
X = [[1.5, 1, 0], [-2, 0, 1], [3.25, 0, 1]]

SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "sep line": "sep=;\n" + GERMAN,
    "sep line with a comma": "sep=,\n" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title": "Prices, spring\n\n" + CLEAN,
    "padded title": "Prices;;\n;;\nExported;2024-01-01;\n" + GERMAN,
    "long title": "Prices\nof\nthe\nlast\nyear\n" + CLEAN,
    "comment": "# one, two, three, four\n" + CLEAN,
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n,,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "empty last column": CLEAN.replace("\n", ",\n"),
    "no final newline": CLEAN.strip(),
}


@pytest.mark.parametrize("name", SAVED)
def test_same_table_however_saved(train, name):
    table = train(SAVED[name])
    assert table.x.tolist() == X
    assert table.y.tolist() == [10.25, 1200.5, 7]
    assert [column.name for column in table.encoder.columns] == ["size", "colour"]
    assert table.num_unlabelled == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_encodings(write, encoding):
    size, colour = read_training_table(write(CLEAN, encoding)).encoder.columns
    assert (size.name, colour.categories) == ("size", ["café", "red"])


@pytest.mark.parametrize(("word", "encoding"), [("café", "cp1252"), ("“é”", "cp1252")])
def test_a_guessed_code_page_is_stated(write, word, encoding):
    path = write(CLEAN.replace("café", word), encoding)
    with pytest.warns(UserWarning, match=f"read as {encoding}.*encoding="):
        assert word in read_training_table(path).encoder.columns[1].categories
    assert (
        word
        in read_training_table(path, options=ReadOptions(encoding=encoding)).encoder.columns[1].categories
    )


@pytest.mark.parametrize("word", ["−3", "1,5\xa0€", "£5", "ñ", "東京"])
def test_utf8_is_never_taken_for_a_code_page(column, word):
    assert column(f"{word} a {word}").encoder.columns[0].categories == [f"{word} a {word}"]


def test_another_code_page_is_questioned_and_can_be_named(write):
    path = write(CLEAN.replace("café", "красный"), "cp1251")
    with pytest.warns(UserWarning, match="êðàñíûé.*look wrong.*encoding="):
        read_training_table(path)
    encoder = read_training_table(path, options=ReadOptions(encoding="cp1251")).encoder
    assert encoder.columns[1].categories == ["red", "красный"]


def test_wrong_encoding(write):
    with pytest.raises(ValueError, match=r"not utf-8 text.*encoding="):
        read_training_table(write(CLEAN, "cp1252"), options=ReadOptions(encoding="utf-8"))


def test_details_above_two_columns(train):
    assert train("Author,Ada\nExported,2024-01-01\n\nx,y\n1,2.5\n2,3.5\n").y.tolist() == [2.5, 3.5]


def test_an_index_column_is_left_out(train):
    with pytest.warns(UserWarning, match="Column 1 is left out: it has no name"):
        assert train(",x,y\n0,5,0.5\n1,6,1.5\n").x.tolist() == [[5], [6]]


def test_numbered_columns_are_a_header(train):
    assert train("0,1\n5,0.5\n6,1.5\n").encoder.target == "1"


@pytest.mark.parametrize(
    "text",
    [",y\n2024-01-01,0.5\n2024-02-01,1.5\n", "a,b,c,\n1,2,3,0.5\n3,4,5,1.5\n"],
    ids=["dates", "target"],
)
def test_data_with_no_name_is_not_left_out(train, text):
    with pytest.raises(ValueError, match="holds data, but has no name"):
        train(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("word", ["ñ", "“é”", "−a"])
def test_a_table_that_is_mostly_symbols_is_still_text(write, word, encoding):
    path = write("x;y\n" + "".join(f"{word};{row},5\n" for row in range(300)), encoding)
    assert read_training_table(path).encoder.columns[0].categories == [word]


def test_a_code_page_may_first_show_far_down(write):
    path = write("x,y\n" + "a,1.5\n" * 50_000 + "é,2.5\n", "cp1252")
    with pytest.warns(UserWarning, match="read as cp1252"):
        assert read_training_table(path).encoder.columns[0].categories == ["a", "é"]


def test_given_delimiter(train):
    assert train("x y\n1   2.5\n2   3.5\n", delimiter=" ").y.tolist() == [2.5, 3.5]
    assert ReadOptions(delimiter="tab").delimiter == "\t"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("\n,,\n", "is empty"),
        ("x,y\n", "no rows"),
        ("x y\n1 2\n", "delimiter="),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n6.1,2.9,virginica\n", "no header"),
        ("x,y\n1,2\n1,5,3\n4,5\n", "line 3 has 3 cell"),
        ("x,z,y\n1,2,3\n4,5,6\n7,8", "line 4 has 2 cell"),
        ('x,y\n1,a\n2,"b\n3,c\n', "line 3 is not valid CSV"),
        ('x,y\n"a\nb",1\n\nc,2\nd,3\ne,oops\n', "line 7, column 'y'"),
        ("x,x,y\n1,2,3\n", "more than one column named 'x'"),
        ("PK\x03\x04", "Excel workbook"),
    ],
)
def test_broken_files(train, text, message):
    with pytest.raises(ValueError, match=message):
        train(text)


@pytest.mark.parametrize("option", [{"delimiter": ";;"}, {"decimal": "x"}, {"encoding": "klingon"}])
def test_bad_options(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}= takes"):
        ReadOptions(**option)
