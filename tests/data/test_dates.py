from datetime import date

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

JAN_31 = 19_753  # of 2024, in days since 1970


@pytest.mark.parametrize(
    ("cell", "offset"),
    [
        ("2024-01-31", 0),
        ("2024/2/1", 1),
        ("31.01.2024", 0),
        ("1/31/24", 0),
        ("1/31/2024 6:00 PM", 0.75),
        ("31-Jan-24", 0),
        ("31-Jan-70", 30 - JAN_31),
        ("January 31st, 2024", 0),
        ("Feb 2024", 1),
        ("2024-02", 1),
        ("2024Q1", -30),
        ("2024 Q2", 61),
        ("Q4-2023", -122),
        ("2/2/2024", 2),
        ("2024-01-31T12:00:00Z", 0.5),
        ("2024-01-31 12:00+06:00", 0.25),
    ],
)
def test_spellings(column, cell, offset):
    assert column(cell).x[0, 0] == JAN_31 + offset


@settings(
    derandomize=True,
    max_examples=20,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.lists(st.dates(date(1900, 1, 1), date(2100, 1, 1)), min_size=1, max_size=5),
    st.sampled_from(["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y"]),
)
def test_one_clear_date_settles_the_rest(column, days, form):
    days = [*days, date(2024, 1, 31)]
    expected = [(day - date(1970, 1, 1)).days for day in days]
    assert column(*(day.strftime(form) for day in days)).x[:, 0].tolist() == expected


def test_ambiguous_dates_need_the_option(column):
    with pytest.raises(
        ValueError, match=r"line 2, column 'x': '01/02/2024'.*day_first=True or day_first=False"
    ):
        column("01/02/2024")
    assert column("01/02/2024", day_first=True).x[0, 0] == JAN_31 + 1
    assert column("01/02/2024", day_first=False).x[0, 0] == JAN_31 - 29


def test_proof_in_a_later_chunk_counts(column, encode, monkeypatch):
    monkeypatch.setattr("pyrobcnn.data.tables.encoder._CHUNK_VALUES", 16)
    text = "x\n" + "01/02/2024\n" * 40 + "13/02/2024\n"
    assert encode(text, column("2024-01-01").encoder)[0] == [JAN_31 + 1]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("01/31/2024", "not a date with the day first"),
        ("30/02/2024", "not a date that exists"),
        ("2024-13-01", "not a date that exists"),
        ("24-01-15", "year first or last"),
        ("soon", "not a date"),
        ("45306", "not a date"),
    ],
)
def test_bad_dates_are_named(column, cell, message):
    with pytest.raises(ValueError, match=f"line 4, column 'x': '{cell}'.*{message}"):
        column("31/01/2024", "30/01/2024", cell)
