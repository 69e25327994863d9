import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest

from pyrobcnn import load


@pytest.fixture(autouse=True)
def _sales(cli):
    months = np.arange(66).astype("datetime64[M]")
    values = (
        50 + np.arange(66) + 9 * np.sin(np.arange(66) * np.pi / 6) + np.random.default_rng(0).normal(size=66)
    )
    lines = [f"{month},{value:.1f}" for month, value in zip(months, values, strict=True)]
    for name, some in (("sales.csv", lines[:60]), ("next.csv", lines[60:])):
        Path(name).write_text("\n".join(["month,$sales$", *some]))


def test_a_file_of_dates_is_forecast_with_no_warning(cli):
    err = cli("fit sales.csv --out m").err
    assert "a season of a year" in err
    assert "On 12 latest rows" in err
    _, out, err = cli("predict m next.csv --keep $sales$")
    assert not err
    assert all(
        abs(float(row["mean"]) - float(row["$sales$"])) < 4 for row in csv.DictReader(io.StringIO(out))
    )


def test_compare_tests_on_the_latest_rows_and_draws_them(cli):
    assert cli("compare sales.csv --methods auto point --splits 2 --epochs 2").status == 0
    results = json.loads(Path("comparison/results.json").read_text())
    assert (results["results"][0]["method"], results["test_rows"]) == ("auto", 20)
    assert "The series and its forecasts" in Path("comparison/report.html").read_text("utf-8")


def test_a_kernel_goes_to_a_gp_and_to_nothing_else(cli):
    assert cli("fit sales.csv --method exact --kernel rational_quadratic --epochs 1 --out m").status == 0
    assert load("m").model.kernel == "rational_quadratic"
    assert "--kernel is for a GP" in cli("fit sales.csv --kernel linear --out m").err
