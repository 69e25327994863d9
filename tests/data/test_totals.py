"""Rows that sum up the rows above them."""

import numpy as np
import pandas as pd
import pytest

from pyrobcnn.data.tables import read_training_table, stream_table

SHOPS = "city,size,sales\nOslo,10,1.5\nOslo,20,2.5\nRome,30,4.5\nRome,40,7.5\n"
GROUPED = SHOPS.replace("Rome,30", "Oslo total,30,4\nRome,30") + "Rome total,70,12\nGrand total,100,16\n"
SALES = [1.5, 2.5, 4.5, 7.5]


@pytest.mark.parametrize(
    "closing",
    [
        "Total,100,16",
        "TOTAL:,,16.0",
        "Total,27,16",  # a weighted mean beside a sum
        "Average,25,4",
        "Total,100,16\nAverage,25,4",
        "Yhteensä,100,16",
        ",100,16",
    ],
)
def test_closing_rows_are_left_out(train, closing):
    with pytest.warns(UserWarning, match="line 6 is a total or an average.*left out"):
        table = train(f"{SHOPS}{closing}\n")
    assert (table.y.tolist(), table.encoder.columns[0].categories) == (SALES, ["Oslo", "Rome"])


def test_a_total_may_be_of_values_that_are_shown_rounded(train):
    with pytest.warns(UserWarning, match="is a total"):
        assert len(train("shop;y\na;10,3 €\nb;20,3 €\na;30,3 €\nTotal;61,0 €\n").y) == 3


def test_subtotals_are_left_out_of_training_and_scoring(train, write):
    with pytest.warns(UserWarning, match="line 4 is a total.*as are 2 more"):
        table = train(GROUPED)
    assert (table.y.tolist(), list(table.places)) == (SALES, ["line 2", "line 3", "line 5", "line 6"])
    with pytest.warns(UserWarning, match="line 4 is a total"):
        assert next(stream_table(write(GROUPED), table.encoder, with_target=True)).y.tolist() == SALES


def test_prediction_keeps_every_row_of_data_in_its_place(train, encode):
    encoder = train(SHOPS, drop=["city"]).encoder
    with pytest.warns(UserWarning, match="is a total") as caught:
        assert encode(GROUPED, encoder) == [[10], [20], [30], [30], [40]]
    subtotals, closing = (str(warning.message) for warning in caught)
    assert "line 4" in subtotals
    assert "line 7" in closing


def test_a_total_that_does_not_add_up_is_data_and_is_named(train):
    with pytest.warns(UserWarning, match="starts with 'Total', but does not sum up"):
        assert train(SHOPS + "Total,35,3.5\n").y.tolist() == [*SALES, 3.5]


def test_a_category_named_like_a_total_is_data(train):
    assert len(train("rating,y\nGood,1.5\nAverage,9.5\nPoor,2.5\nAverage,2\n").y) == 4


def test_small_whole_numbers_do_not_add_up_by_chance():
    rng = np.random.default_rng(0)
    for size in rng.integers(3, 30, 200):
        frame = pd.DataFrame(rng.integers(-2, 6, (size, 2)), columns=["x", "y"])
        assert len(read_training_table(frame, task="regression").y) == size


def test_a_frame_with_a_total_is_refused_since_its_rows_must_match_y(write):
    frame = pd.read_csv(write(SHOPS + "Total,100,16\n"))
    with pytest.raises(ValueError, match=r"row 4 is a total.*Remove"):
        read_training_table(frame[["city", "size"]], frame.sales)
