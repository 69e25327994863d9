import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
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


def test_evaluate_gives_the_seasonal_naive_forecast_of_the_rows_that_follow(cli):
    cli("fit sales.csv --out m")
    past, coming = (pd.read_csv(name)["$sales$"].to_numpy() for name in ("sales.csv", "next.csv"))
    rmse = np.sqrt(np.mean((coming - past[-12:-6]) ** 2))
    alone = json.loads(cli("evaluate m next.csv --json").out)
    assert alone["seasonal_naive"]["rmse"] == pytest.approx(rmse)
    assert f"The seasonal naive forecast, as a baseline: RMSE {rmse:.4g}" in cli("evaluate m next.csv").out

    pd.concat(map(pd.read_csv, ["next.csv", "sales.csv"])).to_csv("all.csv", index=False)
    naive = json.loads(cli("evaluate m all.csv --json").out)["seasonal_naive"]
    assert (naive["rows"], naive["rmse"]) == pytest.approx((6, rmse))
    assert naive["model"]["rmse"] == pytest.approx(alone["rmse"])
    assert "on the 6 rows after" in cli("evaluate m all.csv").out
    assert "no seasonal naive baseline" in cli("evaluate m sales.csv").err
    assert "series cannot be explained" in cli("predict m next.csv --explain").err


def test_compare_tests_on_the_latest_rows_and_draws_them(cli):
    assert cli("compare sales.csv --methods auto point --splits 2 --epochs 2").status == 0
    results = json.loads(Path("comparison/results.json").read_text())
    assert (results["results"][0]["method"], results["test_rows"]) == ("auto", 20)
    assert "The series and its forecasts" in Path("comparison/report.html").read_text("utf-8")


def test_a_kernel_goes_to_a_gp_and_to_nothing_else(cli):
    assert cli("fit sales.csv --method exact --kernel rational_quadratic --epochs 1 --out m").status == 0
    assert load("m").model.kernel == "rational_quadratic"
    assert "--kernel is for a GP" in cli("fit sales.csv --kernel linear --out m").err


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_many_series_are_forecast_summed_and_reported(cli):
    rng = np.random.default_rng(0)
    lines = [
        f"{shop},{month},{size * (1 + 0.3 * np.sin(index * np.pi / 6) + 0.02 * rng.normal()):.2f}"
        for shop, size in (("<b>", 10), ("東京", 100), ("NA", 1000))
        for index, month in enumerate(np.arange(36).astype("datetime64[M]"))
    ]
    Path("shops.csv").write_text("\n".join(["shop,month,sales", *lines]), "utf-8")
    err = cli("fit shops.csv --group shop --time month --out m").err
    Path("later.csv").write_text("shop,month,sales\nnew,1973-01,5\nNA,1973-01,1100\n")
    naive = json.loads(cli("evaluate m later.csv --json").out)["seasonal_naive"]
    assert (naive["rows"], naive["rmse"]) == pytest.approx((1, 1100 - float(lines[-12].split(",")[2])))
    assert "each of 3 series" in err
    assert "The seasonal naive forecast" in err

    rows = table(cli("predict m --horizon 12").out)
    assert list(rows[0]) == ["mean", "std", "epistemic_std", "lower", "upper", "novelty", "shop", "month"]
    assert [(row["shop"], row["month"]) for row in rows[11:13]] == [
        ("<b>", "1973-12-01"),
        ("東京", "1973-01-01"),
    ]
    totals = table(cli("predict m --horizon 12 --sum-by shop").out)
    for total, size in zip(totals, (10, 100, 1000), strict=True):
        assert float(total["mean"]) == pytest.approx(
            sum(float(r["mean"]) for r in rows if r["shop"] == total["shop"])
        )
        assert 11 * size < float(total["lower"]) < 12 * size < float(total["upper"]) < 13 * size
    assert len(table(cli("predict m --seed 1 shops.csv --sum-by month").out)) == 36
    assert len(table(cli("predict m --horizon 2 --sum-by").out)) == 1
    assert "no column 'town'" in cli("predict m --horizon 2 --sum-by town").err
    assert "either DATA" in cli("predict m").err

    out = cli("compare shops.csv --methods auto point --splits 1 --epochs 1").out
    assert "seasonal naive" in out
    assert "failed" not in out
    page = Path("comparison/report.html").read_text("utf-8")
    assert "The worst forecast series" in page
    assert page.index("<td>NA</td>") < page.index("<td>東京</td>") < page.index("<td>&lt;b&gt;</td>")


def test_a_table_of_cases_refuses_what_is_for_series(cli):
    Path("cases.csv").write_text(
        "\n".join(["kind,a,b,y", *(f"{'uv'[i % 2]},{i % 7},{i % 5},{i / 3}" for i in range(15))])
    )
    assert "The model of a series needs" in cli("fit cases.csv --group kind --method series --out m").err
    assert cli("fit cases.csv --method point --epochs 1 --out m").status == 0
    assert "needs the values of all its inputs" in cli("predict m --horizon 3").err
    assert len(table(cli("predict m cases.csv --sum-by kind").out)) == 2


def seasonal(count):
    noise = np.random.default_rng(0).normal(size=count)
    return 50 + 9 * np.sin(np.arange(count) * np.pi / 6) + noise


@pytest.mark.parametrize("shape", ["%Y%m", "%Y%m%d", "%Y %b"])
def test_one_item_with_months_written_like_numbers(cli, shape):
    months = pd.date_range("2015-01-01", periods=36, freq="MS").strftime(shape)
    pd.DataFrame({"item": "bolt", "month": months, "sales": seasonal(36)}).to_csv("one.csv", index=False)
    err = cli("fit one.csv --out m").err
    assert "a season of a year" in err
    assert "read as text" not in err
    rows = table(cli("predict m --horizon 2 --keep item").out)
    assert [(row["item"], row["month"]) for row in rows] == [("bolt", "2018-01-01"), ("bolt", "2018-02-01")]


def test_a_total_over_series_that_end_apart_is_of_one_period(cli):
    months = pd.date_range("2015-01-01", periods=36, freq="MS")
    items = [
        pd.DataFrame({"item": item, "month": months[:n], "sales": seasonal(n)})
        for item, n in (("a", 36), ("b", 30))
    ]
    pd.concat(items).to_csv("two.csv", index=False)
    cli("fit two.csv --group item --out m")
    _, out, err = cli("predict m --horizon 2 --sum-by month")
    assert "end before the others" in err
    assert [row["month"] for row in table(out)] == ["2018-01-01", "2018-02-01"]
    assert all(float(row["epistemic_std"]) <= float(row["std"]) for row in table(out))
    assert "end before" not in cli("predict m --horizon 2 --sum-by item").err
