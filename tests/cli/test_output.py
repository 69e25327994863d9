import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrobcnn.cli.output import write_rows


def written(header, rows):
    write_rows(file := io.StringIO(newline=""), header, rows)
    return file.getvalue()


def test_formulas_stay_text_and_numbers_stay_numbers():
    rows = [["=1+1", -0.5], ["-1", np.float32(0.25)], ["-1+2", np.float64(-1e-9)], ["@a", 3], ["+1.5", "a,b"]]
    assert written(["=a", "b"], rows) == "'=a,b\n'=1+1,-0.5\n-1,0.25\n'-1+2,-1e-09\n'@a,3\n+1.5,\"a,b\"\n"


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text('=+-@\t\r\n",a', max_size=4), min_size=1, max_size=3))
def test_text_comes_back_and_is_never_a_formula(cells):
    expected = ["'" + cell if cell[:1] in tuple("=+-@\t\r") else cell for cell in cells]
    assert list(csv.reader(io.StringIO(written(cells, [cells]), newline=""))) == [expected, expected]


def test_rows_are_written_as_they_come():
    file = io.StringIO()
    write_rows(file, ["lines so far"], ([file.getvalue().count("\n")] for _ in range(2)))
    assert file.getvalue() == "lines so far\n1\n2\n"


@pytest.mark.parametrize(
    "cell", ["0042", "-1,5", "-$5", "-5%", "-1 234,5 €", "+1,234.50", "-US$ 3", "-4 °C", "-5kg", "-1e-3"]
)
def test_numbers_as_people_type_them_are_unchanged(cell):
    assert list(csv.reader(io.StringIO(written(["a"], [[cell]])))) == [["a"], [cell]]


@pytest.mark.parametrize("cell", ["=5", "-A1", "-$A$1", "-5+A1", "+1-555-0100", "-1 SUM(A1)", "-5%*2", "@5"])
def test_a_formula_that_starts_like_a_number_is_text(cell):
    assert written(["a"], [[cell]]) == f"a\n'{cell}\n"
