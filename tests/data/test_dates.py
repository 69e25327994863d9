from datetime import date, datetime, timedelta

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pyrobcnn.data.tables.days import parse_day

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
        ("02.2024", 1),
        ("Feb-24", 1),
        ("FEB24", 1),
        ("Feb-70", 31 - JAN_31),
        ("Sept. 2023", -152),
        ("02/2024", 1),
        ("2/2024", 1),
        ("2024/02", 1),
        ("2024M02", 1),
        ("2024m2", 1),
        ("2024-W05", -2),
        ("2024-W05-3", 0),
        ("2024q2", 61),
        ("31Jan2024", 0),
        ("31JAN24", 0),
        ("2024-Feb-01", 1),
        ("1st of February 2024", 1),
        ("31JAN2024:06:00:00", 0.25),
        ("Wed 31/01/2024", 0),
        ("Wednesday, January 31, 2024", 0),
        ("Wed, 31 Jan 2024 12:00:00 GMT", 0.5),
        ("Wed Jan 31 13:00:00 CET 2024", 0.5),
        ("Wed Jan 31 2024 13:00:00 GMT+0100 (Central European Time)", 0.5),
        ("2024-01-31 14:00 CEST", 0.5),
        ("31.01.2024 14:00:00 CEST", 0.5),
        ("1/31/2024 12:00 AM CST", 0.25),
        ("2024-01-31 GMT", 0),
        ("31-OCT-23", -92),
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
        ("31 Feb 2024", "not a date that exists"),
        ("2024-01-31 25:00", "time that does not exist"),
        ("2024-01-31 12:00 IST", "several meanings"),
    ],
)
def test_bad_dates_are_named(column, cell, message):
    with pytest.raises(ValueError, match=f"line 4, column 'x': '{cell}'.*{message}"):
        column("31/01/2024", "30/01/2024", cell)


@pytest.mark.parametrize("form", ["{month:02}.{year}", "{month}.{year}", "{year}.{month:02}"])
def test_dotted_months_are_not_decimals(column, encode, form):
    months = [date(year, month, 1) for year in (2019, 2020) for month in range(1, 13)]
    table = column(*(form.format(month=month.month, year=month.year) for month in months))
    assert table.x[:, 0].tolist() == [(month - date(1970, 1, 1)).days for month in months]
    assert encode(f"x\n{form.format(month=12, year=2023)}\n", table.encoder) == [[JAN_31 - 61]]


@pytest.mark.parametrize("cells", [["3.2021", "4.5012"], ["10.2021", "13.2021"], ["2021.03", "2021.75"]])
def test_decimals_that_are_not_all_months_stay_numbers(column, cells):
    assert column(*cells).x[:, 0].tolist() == [float(cell) for cell in cells]


def test_decimals_that_could_all_be_months_are_pointed_out(column):
    with pytest.warns(UserWarning, match="'10.2019' could be a month, but is read as a number"):
        assert column("10.2019", "10.2020").x[:, 0].tolist() == [10.2019, 10.202]


def test_a_month_does_not_settle_the_decimal_mark(train):
    assert train("month;x;y\n03.2021;1.234;0,5\n04.2021;7;1,5\n").x[:, 1].tolist() == [1234, 7]


@pytest.mark.parametrize(
    "cells",
    [
        ["May", "March"],
        ["Mon", "Sat"],
        ["5 May", "7 June"],
        ["Mar 21", "Mar 22"],
        ["MAR5012", "DEC123"],
        ["1.2.3", "1.10.2"],
        ["10-12", "3/4"],
        ["1234-05", "2021-001"],
        ["Q1", "W05"],
        ["10:30:15", "11:00:00"],
        ["2010/11", "2011/12"],
        ["may 2021 be good", "march on 2020"],
    ],
)
def test_words_and_codes_are_not_dates(column, cells):
    assert sorted(column(*cells).encoder.columns[0].categories) == sorted(cells)


def test_a_weekday_does_not_settle_the_order(column):
    with pytest.raises(ValueError, match="day or the month first"):
        column("Thu 01/02/2024")


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["Mar-30", "Mar-31", "Apr-01"], "a month and a day"), (["Dec-68", "Jan-69"], "in the 2060s")],
)
def test_short_years_that_cannot_be_right_are_refused(column, cells, message):
    with pytest.raises(ValueError, match=message):
        column(*cells)


def test_timestamps_cost_one_parse_for_each_day(column):
    moments = [datetime(2024, 1, 31) + timedelta(minutes=7 * step) for step in range(2_000)]
    parse_day.cache_clear()
    table = column(*(moment.strftime("%a, %d %b %Y %I:%M:%S %p GMT") for moment in moments))
    assert table.x[:, 0] == pytest.approx([JAN_31 + 7 * step / 1440 for step in range(2_000)], abs=1e-9)
    assert parse_day.cache_info().misses == len({moment.date() for moment in moments})
