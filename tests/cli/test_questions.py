"""What people ask next: why, how a rare class fares, and whether it holds for every group."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from pyrobcnn import load
from pyrobcnn.cli.main import main

RELEASED = Path(__file__).parents[1] / "storage" / "released" / "v2"


def table(count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=count).round(3)
    is_fraud = rng.random(count) < 1 / (1 + np.exp(4 - 2 * x))
    columns = {"x": x, "面积<b>": rng.normal(size=count).round(3), "y": 3 * x + rng.normal(size=count)}
    return pd.DataFrame(columns | {"kind": np.where(is_fraud, "fraud", "honest")})


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    table(400, 0).to_csv(folder / "t.csv", index=False)
    for name, options in {"y": "--drop kind --likelihood gaussian", "kind": "--drop y"}.items():
        command = ["fit", str(folder / "t.csv"), "--out", str(folder / name), "--target", name]
        assert main([*command, "--epochs", "30", *options.split()]) == 0
    return folder


@pytest.fixture(autouse=True)
def _copies(cli, models, capsys):
    capsys.readouterr()
    for path in [*models.iterdir()]:
        Path(path.name).write_bytes(path.read_bytes())


def frame(text):
    return pd.read_csv(io.StringIO(text))


def test_fit_gives_a_rare_class_s_scores_beside_the_baseline_s(cli):
    err = cli("fit t.csv --drop y --method point --epochs 40 --out m").err
    ours, baseline = (map(float, pair) for pair in re.findall(r"AUC (\S+), average precision (\S+)\.\n", err))
    assert next(ours) > 0.75
    assert next(baseline) == 0.5
    assert next(ours) > 2 * next(baseline)
    assert re.search(r"class +rows +recall.*\nfraud +\d+ +[\d.]+%.*\nhonest", err)
    assert "average precision is that of 'fraud'" in err


def test_evaluate_scores_the_rare_class_in_every_group(cli):
    test = table(600, 1)
    test["desk"] = np.where(test.x > 1.7, "risky", "calm")  # where fraud is the commoner class
    test.loc[:2, "desk"] = "new"
    test.to_csv("test.csv", index=False)
    probs = frame(cli("predict kind test.csv").out).p_fraud
    result = json.loads(cli("evaluate kind test.csv --by desk --json").out)
    is_fraud = test.kind == "fraud"
    assert result["auc"] == pytest.approx(roc_auc_score(is_fraud, probs), abs=1e-4)
    assert result["average_precision"] == pytest.approx(average_precision_score(is_fraud, probs), abs=1e-4)
    assert result["classes"]["fraud"]["recall"] == pytest.approx((probs[is_fraud] > 0.5).mean())

    _, risky, new = result["groups"]
    own = test.desk == "risky"
    assert risky["average_precision"] == pytest.approx(average_precision_score(is_fraud[own], probs[own]))
    assert risky["expected_error"] == pytest.approx(np.minimum(probs, 1 - probs)[own].mean(), abs=1e-6)
    assert (new["rows"], new["auc"]) == (3, None)
    assert re.search(
        r"\nfraud .*\ndesk .*expected error\ncalm", cli("evaluate kind test.csv --by desk").out, re.S
    )


def test_by_finds_the_group_that_the_intervals_fail_and_no_tiny_one(cli):
    test = table(700, 2)
    test["site"] = ["", " north", "north", "NA", "noisy\nplace", "north", "north"] * 100
    test.loc[test.site == "noisy\nplace", "y"] += np.tile([3, -3], 50)
    test.loc[1, ["site", "y"]] = ["lone", 50]
    test.loc[2, "y"] = np.nan
    test.to_csv("test.csv", index=False)
    predicted = frame(cli("predict y test.csv").out)
    groups = json.loads(cli("evaluate y test.csv --by site --json").out)["groups"]
    assert [group["group"]["site"] for group in groups] == ["north", None, "NA", "noisy\nplace", "lone"]
    assert [group["overconfident"] for group in groups] == [False, False, False, True, False]
    for group in groups:
        own = (test.site.str.strip() == (group["group"]["site"] or "")) & test.y.notna()
        assert group["rows"] == own.sum()
        assert group["rmse"] == pytest.approx(((predicted["mean"] - test.y)[own] ** 2).mean() ** 0.5)
        assert group["coverage"] == test.y.between(predicted.lower, predicted.upper)[own].mean()
    assert groups[-1]["coverage_range"] == pytest.approx([0, 0.975])

    out = cli("evaluate y test.csv --by site").out
    assert re.findall(r"^(.*?)  .*\*$", out, re.M) == ["noisy place"]
    assert "\n(empty)  " in out
    assert "* 1 of 5 groups has a coverage below 95%" in out


def test_of_very_many_groups_a_failing_one_is_listed_and_the_rest_are_pooled(cli):
    test = table(906, 3)
    test["customer"] = [f"c{row % 100}" for row in range(900)] + ["odd"] * 6
    test.loc[900:, "y"] += 30
    test.to_csv("test.csv", index=False)
    out = cli("evaluate y test.csv --by customer").out
    assert re.search(r"\nodd +6 .*\*\n\(61 other groups\) +549 ", out)
    assert len(json.loads(cli("evaluate y test.csv --by customer --by kind --json").out)["groups"]) > 101
    assert "no column 'region'" in cli("evaluate y test.csv --by region").err


def test_by_gives_the_coverage_of_conformal_sets(cli):
    held = table(200, 4)
    load("kind").conformalize(held, held.kind).save("sets")
    predicted = frame(cli("predict sets t.csv").out)
    kinds = pd.read_csv("t.csv").kind
    honest, fraud = json.loads(cli("evaluate sets t.csv --by kind --json").out)["groups"]
    assert fraud["coverage"] == predicted.in_set_fraud[kinds == "fraud"].mean()
    assert (honest["overconfident"], fraud["overconfident"]) == (False, True)


@pytest.mark.parametrize(("model", "total"), [("y", "mean"), ("kind", "p_honest")])
def test_explain_adds_columns_that_add_up(cli, model, total):
    Path("new.csv").write_text("x,面积<b>,base\n2,0.5,a\n-1,,b\n", "utf-8")
    plain = frame(cli(f"predict {model} new.csv --keep x").out)
    _, out, err = cli(f"predict {model} new.csv --keep x base --explain")
    explained = frame(out)
    added = ["base", "share_x", "share_面积<b>"]
    assert [*explained.columns] == [*plain.columns, "kept_base", *added]
    assert explained[plain.columns].equals(plain)
    np.testing.assert_allclose(explained[added].sum(axis=1), plain[total], atol=1e-6)
    assert abs(explained.share_x[0]) > 5 * abs(explained["share_面积<b>"][0])
    assert f"add up to '{total}'" in err


def test_explain_and_by_say_what_they_are_not_for(cli):
    for name in ("cli_images.safetensors", "cli_table.safetensors", "table.csv"):
        Path(name).write_bytes((RELEASED / name).read_bytes())
    Path("images").symlink_to(RELEASED / "images")
    assert "images cannot be explained" in cli("predict cli_images.safetensors images --explain").err
    assert "--by is for tables" in cli("evaluate cli_images.safetensors images --by x").err
    assert "single rows" in cli("predict y t.csv --explain --sum-by kind").err
    assert "base" in frame(cli("predict cli_table.safetensors table.csv --explain").out)


def test_the_report_draws_the_rare_class_and_what_drives_the_predictions(cli):
    status, _, err = cli("compare t.csv --drop y --methods point --splits 3 --epochs 5")
    page = Path("comparison/report.html").read_text("utf-8")
    assert status == 0
    assert "warning" not in err
    assert '<img alt="The rarest class, fraud"' in page
    assert '<img alt="What drives the predictions of point"' in page
    assert "Column 2 is 面积&lt;b&gt;." in page
