import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

PROPERTY = settings(
    derandomize=True,
    max_examples=20,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.234", "5.678"], [1.234, 5.678]),
        (["1,234", "5.5", "1,234,567.5"], [1234, 5.5, 1234567.5]),
        (["1.234", "5,5", "1.234.567,5"], [1234, 5.5, 1234567.5]),
        (["0,123", "1,234"], [0.123, 1.234]),
        (["1\xa0234,5", "1'234.5"], [1234.5, 1234.5]),
        (["−3", "(4.5)", "6-", "+7", "1e-3", "1,5E+02", ".5"], [-3, -4.5, -6, 7, 0.001, 150, 0.5]),
        (["$1,200.50", "-$3", "($4)"], [1200.5, -3, -4]),
        (["1,5\xa0€", "2\xa0€"], [1.5, 2]),
        (["1.5 kg", "2kg"], [1.5, 2]),
        (["12%", "7.5 %"], [12, 7.5]),
    ],
)
def test_spellings(column, cells, values):
    assert column(*cells).x[:, 0].tolist() == values


@PROPERTY
@given(st.lists(st.floats(-1e300, 1e300), min_size=1, max_size=5), st.sampled_from(".,"))
def test_floats_come_back_exactly(column, values, mark):
    cells = [repr(value).replace(".", mark) for value in [*values, 0.5]]
    assert column(*cells, sep=";").x[:-1, 0].tolist() == values


@PROPERTY
@given(st.lists(st.integers(-(10**12), 10**12), min_size=1, max_size=5), st.sampled_from([",.", ".,", " ,"]))
def test_grouped_thousands(column, values, marks):
    cells = [f"{value:,}".translate(str.maketrans(",.", marks)) for value in [*values, 0.5]]
    assert column(*cells, sep="\t").x[:-1, 0].tolist() == values


@pytest.mark.parametrize(
    ("cell", "sep", "as_point", "as_comma"), [("1,234", ",", 1234, 1.234), ("1.234", ";", 1.234, 1234)]
)
def test_ambiguous_numbers_need_the_option(column, cell, sep, as_point, as_comma):
    with pytest.raises(ValueError, match=f"line 3, column 'x': '{cell}'.*decimal="):
        column("7", cell, sep=sep)
    assert column("7", cell, sep=sep, decimal=".").x[1, 0] == as_point
    assert column("7", cell, sep=sep, decimal=",").x[1, 0] == as_comma


def test_another_column_settles_the_mark(train):
    assert train("x;y\n1.200;0,5\n3;1,5\n").x.tolist() == [[1200], [3]]


def test_a_list_elsewhere_does_not_turn_points_into_thousands(train):
    with pytest.raises(ValueError, match="decimal="):
        train('x,tags,y\n1.200,"1,2",5\n3,"2,3",6\n')


def test_the_option_is_enforced(column):
    with pytest.raises(ValueError, match=r"'1\.5' is not a finite number with decimal=','"):
        column("1.5", "2", decimal=",")


@pytest.mark.parametrize("stray", ["about 3", "#DIV/0!", "inf", "1e999", "1.2.3", "3 kg"])
def test_a_stray_value_is_named(column, stray):
    with pytest.raises(ValueError, match=f"line 4, column 'x': '{stray}' is not a finite number"):
        column("1", "2", stray, "4", "1", "2", "1", "2")


def test_codes_among_numbers_are_categories_with_a_warning(column):
    with pytest.warns(UserWarning, match=r"'3\+' is one of 3 cells of text among numbers"):
        assert column(*["1", "2", "3+"] * 3).encoder.columns[0].categories == ["1", "2", "3+"]


def test_units_at_prediction(column, encode):
    kilos, percent = column("1 kg", "2 kg").encoder, column("1%", "2%").encoder
    with pytest.warns(UserWarning, match="line 3, column 'x': '4' has no kg sign"):
        assert encode("x\n3 kg\n4\n", kilos) == [[3], [4]]
    with pytest.raises(ValueError, match="'3 lb' is not a finite number"):
        encode("x\n3 lb\n", kilos)
    with pytest.raises(ValueError, match="has no % sign"):
        encode("x\n0.03\n", percent)


def test_a_bound_is_its_number_and_a_mark(column, encode):
    table = column("<0.52", "1.5", "> 90", "≤0.4", ">=80", "")
    assert table.x.tolist() == [
        [0.52, 1, 0, 0],
        [1.5, 0, 0, 0],
        [90, 0, 1, 0],
        [0.4, 1, 0, 0],
        [80, 0, 1, 0],
        [1.5, 0, 0, 1],
    ]
    assert encode("x\n<0.1\n7\n", table.encoder) == [[0.1, 1, 0, 0], [7, 0, 0, 0]]
    assert table.encoder.example().tolist() == [[1.5, 0, 0, 0]]
    assert table.encoder.described()["inputs"][1] == {"column": "x", "kind": "is_bound", "sign": "<"}


def test_bounds_may_be_most_of_a_column_and_have_a_unit(column):
    table = column(*(f"<{number},5 mg" for number in range(30)), "2,25 mg", sep=";")
    assert table.x[-2:].tolist() == [[29.5, 1], [2.25, 0]]


def test_a_bound_that_is_new_at_prediction_gives_its_number(column, encode):
    with pytest.warns(UserWarning, match="line 3, column 'x': '<0.5' is a bound"):
        assert encode("x\n3\n<0.5\n", column(1, 2).encoder) == [[3], [0.5]]


@pytest.mark.parametrize("cells", [["<=50K", ">50K"], ["<18", "18-65", ">65"], ["<1H OCEAN", "INLAND"]])
def test_ranges_are_categories(column, cells):
    assert sorted(column(*cells * 3).encoder.columns[0].categories) == sorted(cells)
