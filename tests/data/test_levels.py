"""Columns of many categories, which are kept as positions."""

from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest

from pyrobcnn.data.tables import TableEncoder, read_training_table


def kinds(frame, **roles):
    table = read_training_table(frame, np.arange(len(frame)) / 7, **roles)
    return {column.name: column.kind for column in table.encoder.columns}


def test_a_column_of_many_levels_is_one_input(train):
    table = train("x,y\n" + "".join(f"c{i:04},0.5\n" for i in range(5000)) * 2)
    assert table.x.tolist() == [[i] for i in range(5000)] * 2
    assert TableEncoder.from_saved(**asdict(table.encoder)) == table.encoder


def test_new_levels_are_numbered_after_the_known_and_their_rows_are_counted(train, encode):
    encoder = train("x,y\n" + "".join(f"c{i:02},0.5\n" for i in range(40)) * 2).encoder
    with pytest.warns(UserWarning, match="line 3, column 'x': 'new' was not.* in 3 of the 6 rows"):
        x = encode("x,z\n C07 ,1\nnew,1\nother,1\nnew,1\n,1\nc39,1\n", encoder)
    assert x == [[7], [40], [41], [40], [42], [39]]


def test_empty_cells_are_one_level_if_training_had_some(train, encode):
    encoder = train("x,y\n" + "".join(f"c{i:02},0.5\n" for i in range(40)) * 2 + ",0.5\n").encoder
    assert encode("x,z\n,1\nnull,1\n", encoder) == [[40], [40]]


def test_names_that_seldom_repeat_are_kept_unless_they_only_name_the_rows():
    often = [f"c{i}" for i in range(70)] + [f"c{i}" for i in range(30)]
    hardly = [f"c{i}" for i in range(97)] + ["c0", "c1", "c2"]
    with pytest.warns(UserWarning, match="'hardly' is left out"):
        assert kinds(pd.DataFrame({"often": often, "hardly": hardly})) == {"often": "level"}


def test_numbers_are_levels_under_the_name_of_an_id():
    rng = np.random.default_rng(0)
    ids = rng.integers(50, size=400)
    names = ["customer_id", "storeId", "zip", "Subject", "Kundennr", "paid", "age", "no"]
    frame = pd.DataFrame({name: rng.permutation(ids) for name in names} | {"unitid": ids, "state": ids % 3})
    levels = [name for name, kind in kinds(frame).items() if kind == "level"]
    assert levels == ["customer_id", "storeId", "zip", "Subject", "Kundennr", "unitid"]


def test_a_named_group_is_levels_whatever_it_holds():
    frame = pd.DataFrame({"ward": [1, 2, 3, 4] * 5, "age": np.arange(20) * 1.5, "dose": np.arange(20) % 3})
    assert kinds(frame, group=["ward"]) == {"ward": "level", "age": "number", "dose": "number"}


def test_a_level_is_found_by_its_value():
    frame = pd.DataFrame({"shop_id": [np.nan, *range(40), *range(40)]})
    encoder = read_training_table(frame, np.arange(81) / 7).encoder
    assert encoder.encode(pd.DataFrame({"shop_id": [7]})) == encoder.encode(frame[8:9])


def test_a_few_categories_are_levels_if_a_number_tells_them_apart():
    who = np.arange(60) % 10
    frame = pd.DataFrame({"patient": who, "ward": np.arange(60) // 6}).map("p{}".format).assign(age=30 + who)
    assert kinds(frame) == {"patient": "level", "ward": "category", "age": "number"}


def test_a_groups_only_other_column_is_no_time_unless_it_counts_steps():
    who = np.arange(60) % 10
    doses = pd.DataFrame({"patient": who, "dose": np.random.default_rng(0).lognormal(size=60)})
    assert kinds(doses, group=["patient"])["patient"] == "level"
    assert kinds(doses.assign(dose=np.arange(60) // 10), group=["patient"])["patient"] == "key"
