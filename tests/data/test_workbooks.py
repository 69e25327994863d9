"""Excel workbooks as people lay them out."""

import openpyxl
import pytest

from pyrobcnn.data.tables import read_training_table, stream_table

TABLE = [["x", "y"], *([row, row + 0.5] for row in range(12))]


@pytest.fixture
def workbook(tmp_path):
    def workbook(*, merged=(), formats=(), **sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
        for cell, number_format in formats:
            sheet[cell].number_format = number_format
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return workbook


@pytest.mark.parametrize(
    ("number_format", "value"),
    [
        ("0.0%_)", 0.07),
        ("0.0%;[Red]\\(0.0%\\)", 0.07),
        ('0%" of all"', 0.07),
        ("0\\%", 7),
        ('0.0" %"', 7),
    ],
)
def test_a_percentage_is_read_as_shown(workbook, number_format, value):
    table = read_training_table(workbook(Data=[["x", "y"], [value, 0.5]], formats=[("A2", number_format)]))
    assert (table.x.tolist(), table.encoder.columns[0].unit) == ([[7]], "%")


def test_room_for_a_percent_sign_is_no_percentage(workbook):
    path = workbook(Data=[["x", "y"], [0.07, 0.5]], formats=[("A2", "0.00_%")])
    assert read_training_table(path).x.tolist() == [[0.07]]


def test_merged_cells_all_hold_their_value_but_a_title_stays_a_title(workbook):
    rows = [
        ["Sales"],
        ["city", "a", "b", "y"],
        ["Oslo", 1, 2, 0.5],
        [None, 3, None, 1.5],
        ["Rome", 5, 6, 2.5],
    ]
    path = workbook(Data=rows, merged=["A1:D1", "A3:A4", "B4:C4"])
    assert read_training_table(path).x.tolist() == [[1, 0, 1, 2], [1, 0, 3, 3], [0, 1, 5, 6]]


@pytest.mark.parametrize("cover", [[["Sales report"], ["By Ada"]], [["Author", "Ada"], ["Year", 2024]]])
def test_a_cover_sheet_is_passed_over(workbook, cover):
    with pytest.warns(UserWarning, match="Only 'Data' is read, and not 'Cover'"):
        table = read_training_table(workbook(Cover=cover, Data=TABLE))
    assert table.x[:, 0].tolist() == list(range(12))
    with pytest.warns(UserWarning, match="Only 'New' is read"):
        assert next(stream_table(workbook(Cover=cover, New=[["x"], [3], [4]]), table.encoder)).x.size == 2


def test_one_table_on_several_sheets_is_refused(workbook):
    with pytest.raises(ValueError, match="same columns on the sheets 'May', 'June'"):
        read_training_table(workbook(May=TABLE, June=TABLE))


def test_a_formula_with_no_saved_value_is_not_an_empty_cell(workbook):
    with pytest.raises(ValueError, match="cell A14 has a formula whose value was never saved"):
        read_training_table(workbook(Data=[*TABLE, ["=A2*2", 0.5]]))
