import csv
import errno
import gzip
import io
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pyrobcnn import Posterior, load
from pyrobcnn.cli import problems
from tests.cases import regressor

QUICK = "--method exact --epochs 1"


def read(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture(autouse=True)
def houses(cli):
    rng = np.random.default_rng(0)
    area, towns = rng.uniform(40, 200, 60).round(1), ["Köln", "Bonn"] * 30
    price = (2 * area + 50 * np.tile([1, 0], 30) + rng.normal(size=60)).round(2)
    rows = [
        f"{a},{t},2024-01-{i % 28 + 1:02},{p}"
        for i, (a, t, p) in enumerate(zip(area, towns, price, strict=True))
    ]
    Path("houses.csv").write_text(
        "\n".join(["area,town,sold,price", *rows, "99.5,Bonn,2024-01-05,"]), "utf-8"
    )
    labels = (f"{a},{'=1+1' if a > 120 else '<b>$small$'}" for a in area)
    Path("sizes.csv").write_text("\n".join(["area,size", *labels]))
    return price


def test_predict_warns_once_of_novel_rows_and_says_how_to_add_the_column(cli):
    cli(f"fit houses.csv {QUICK} --out m")
    assert "unlike" not in cli("predict m houses.csv").err
    Path("new.csv").write_text("area,town,sold\n" + "900,Bonn,2024-01-05\n" * 9 + "99,Bonn,2024-01-05\n")
    _, out, err = cli("predict m new.csv --keep town")
    assert list(read(out)[0])[-2:] == ["novelty", "town"]
    assert [float(row["novelty"]) > 1 for row in read(out)] == [True] * 9 + [False]
    assert err.count("9 of these 10 rows are unlike the training data") == 1

    old = load("m")
    old.familiar = None
    old.save("old")
    _, out, err = cli("predict old new.csv")
    assert list(read(out)[0])[-1] == "upper"
    assert "fit_novelty" in err
    load("old").fit_novelty("houses.csv").save("old")
    assert float(read(cli("predict old new.csv").out)[0]["novelty"]) > 1


def test_fit_predict_and_evaluate(cli, houses):
    status, out, err = cli(f"fit houses.csv {QUICK} --out m")
    assert (status, out) == (0, "")
    assert "The task is regression" in err
    assert "no target: 1 row" in err

    rows = read(cli("predict m houses.csv --level 0.9").out)
    assert list(rows[0]) == ["mean", "std", "epistemic_std", "lower", "upper", "novelty"]
    mean, std, _, lower, *_ = np.array([list(row.values()) for row in rows], dtype=float).T
    assert len(rows) == 61
    np.testing.assert_allclose(mean[:60], houses, atol=5)
    prediction = load("m").predict("houses.csv")
    np.testing.assert_allclose(std, prediction.std[:, 0], rtol=1e-5)
    np.testing.assert_allclose(prediction.cdf(lower), 0.05, rtol=1e-5)

    summary = json.loads(cli("evaluate m houses.csv --json").out)
    assert summary["rmse"] == pytest.approx(np.sqrt(np.mean((mean[:60] - houses) ** 2)))
    assert (summary["rows"], summary["rows_without_target"]) == (60, 1)
    assert "95% coverage" in cli("evaluate m houses.csv").out


def test_a_spreadsheets_export_gives_the_clean_files_result(cli):
    text = Path("houses.csv").read_text("utf-8").replace(",", ";").replace(".", ",").replace("area", "AREA")
    Path("export.csv").write_bytes(f"Sales\n\n{text}\n\n".replace("\n", "\r\n").encode("utf-8-sig"))
    outputs = set()
    for name in ("houses", "export"):
        cli(f"fit {name}.csv --method bernoulli --epochs 2 --out m")
        outputs |= {cli("predict m houses.csv").out, cli("predict m export.csv").out}
    assert len(outputs) == 1
    assert len(read(outputs.pop())) == 61


def test_columns_match_by_name_and_an_unseen_category_warns(cli):
    cli(f"fit houses.csv {QUICK} --out m")
    Path("new.csv").write_text("sold,Town,area\n2024-01-05,Bonn,99.5\n2024-01-05,Ulm,99.5\n")
    status, out, err = cli("predict m new.csv")
    assert status == 0
    assert float(read(out)[0]["mean"]) == pytest.approx(
        float(read(cli("predict m houses.csv").out)[-1]["mean"])
    )
    assert "warning" in err
    assert "Ulm" in err


def test_fit_ends_with_what_it_chose_and_how_it_did(cli):
    err = cli("fit houses.csv --out m").err
    assert "Numbers: 'area'. Dates: 'sold'. Categories: 'town'." in err
    latest = (
        r"On \d+ held-out rows with the latest 'sold': RMSE.*\nA baseline.*RMSE.*\nThe 95% intervals hold.*"
    )
    assert re.search(rf"Model: .*\n{latest}\nOn 60 held-out rows from any time: RMSE.*coverage", err)
    assert "no better" not in err
    rows = (f"{a:.3f},{b:.3f}" for a, b in np.random.default_rng(0).normal(size=(80, 2)))
    Path("noise.csv").write_text("\n".join(["x,y", *rows]))
    for method in ("auto", "exact"):
        assert (
            "no better than that baseline" in cli(f"fit noise.csv --method {method} --epochs 3 --out m").err
        )


def test_weights_count_and_a_wild_target_is_named_by_its_line(cli):
    rows = [
        f"{i % 40 / 10},{0 if i >= 40 else 2},{(i % 40 / 5 + i % 3 / 10) * (-1 if i >= 40 else 1):.2f}"
        for i in range(80)
    ]
    rows[7] = "0.7,2,5000"
    Path("w.csv").write_text("\n".join(["x,w,y", *rows]))
    assert "5000 in line 9" in cli("fit w.csv --weight w --epochs 20 --out m").err
    Path("new.csv").write_text("x\n3\n")
    assert float(read(cli("predict m new.csv").out)[0]["mean"]) == pytest.approx(6.1, abs=0.3)


def test_a_prediction_that_is_not_finite_is_an_error(cli):
    cli("fit houses.csv --method point --epochs 1 --out m")
    posterior = load("m")
    posterior.guide.mean_weights()["out.bias"].data.fill_(np.nan)
    posterior.save("m")
    for command in ("predict m houses.csv", "evaluate m houses.csv --json"):
        status, out, err = cli(command)
        assert (status, out) == (1, "")
        assert "not finite" in err


def test_compare_has_references_and_scores_each_class_in_any_script(cli):
    Path("c.csv").write_text(
        "\n".join(["x,y", *(f"{i},{'猫' if i < 20 else 'सेब'}" for i in range(60))]), "utf-8"
    )
    out = cli("compare c.csv --epochs 30 --splits 1 --methods auto").out
    results, page = (
        json.loads(Path("comparison/results.json").read_text()),
        Path("comparison/report.html").read_text("utf-8"),
    )
    trees, baseline = results["references"]
    assert (trees["method"], baseline["method"]) == ("boosted trees", "baseline")
    assert baseline["classes"]["猫"] == {"rows": 4, "recall": 0, "auc": 0.5, "average_precision": 1 / 3}
    assert results["results"][0]["classes"]["猫"]["auc"] == 1
    assert trees["scores"]["nll"] < baseline["scores"]["nll"]
    assert all(name in text for name in ("猫", "सेब", "boosted trees") for text in (out, page))


def test_labels_stay_text(cli):
    cli("fit sizes.csv --epochs 30 --out m")
    cli("predict m sizes.csv --out out/labels.csv")
    rows = read(Path("out/labels.csv").read_text())
    assert list(rows[0])[:4] == ["label", "confidence", "entropy", "mutual_information"]
    assert list(rows[0])[4:] == ["p_<b>$small$", "p_=1+1", "novelty"]
    assert {row["label"] for row in rows} == {"'=1+1", "<b>$small$"}
    assert json.loads(cli("evaluate m sizes.csv --json").out)["error"] < 0.1


@pytest.mark.parametrize(
    ("line", "contents", "message"),
    [
        ("fit bad.csv --out new", "", "empty"),
        ("fit bad.csv --out new", "a,b\n1,x\n2,x\n", "class"),
        ("fit bad.csv --out new", "a;b\n1.234;5\n7;6\n", "--decimal '.' or --decimal ','"),
        ("fit absent.csv --out new", "", "absent.csv"),
        ("fit houses.csv --target cost --out new", "", "cost"),
        ("fit houses.csv --out houses.csv", "", "overwrite"),
        ("fit houses.csv --out houses.csv/new", "", "not a folder"),
        ("fit houses.csv --out nodir/../houses.csv", "", "overwrite"),
        ("predict m houses.csv --out nodir/../m", "", "overwrite"),
        ("fit bad.csv --out new", "a,1,0.5\nb,2,1.5\nc,3,2\n", "no header.*--no-header"),
        ("fit houses.csv --drop cost --out new", "", "no column 'cost'"),
        ("fit houses.csv --drop price --target price --out new", "", "is in --drop"),
        ("predict m houses.csv --keep id --out new", "", "no column 'id'"),
        ("fit houses.csv --weight town --out new", "", "Köln"),
        ("fit sizes.csv --likelihood poisson --out new", "", "for regression"),
        ("fit houses.csv --likelihood poisson --out new", "", "outside the support"),
        ("fit houses.csv --arch nin --out new", "", "for images"),
        ("fit houses.csv --device tpu9 --out new", "", "no device"),
        ("fit sizes.csv --method exact --out new", "", "--task regression"),
        ("predict m bad.csv --out new", "area,town\n1,Bonn\n", "sold"),
        (
            "predict m bad.csv",
            "area,town,sold\n" + "1,Bonn,2024-01-01\n" * 30_000 + "x,Bonn,2024-01-01\n",
            "30,?002",
        ),
        ("predict houses.csv houses.csv", "", "not a pyrobcnn file"),
        ("predict python houses.csv", "", "saved from Python"),
        ("evaluate m bad.csv", "area,town,sold\n1,Bonn,2024-01-01\n", "price"),
        ("compare bad.csv --out new", "a,b\n1,1.5\n2,2.5\n3,0.1\n", "too few rows"),
    ],
    ids=lambda value: value[:30],
)
def test_an_error_is_one_clear_message_and_leaves_nothing(cli, line, contents, message):
    if " m " in line:
        cli("fit houses.csv --method point --epochs 1 --out m")
    Posterior(*regressor()).save("python")
    Path("bad.csv").write_text(contents)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, err = cli(line)
    assert (status, out) == (1, "")
    assert re.search(f"pyrobcnn: error: .*{message}", err)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_compare_ranks_on_the_same_splits_and_survives_a_failure(cli, monkeypatch):
    train, seen = problems.TableProblem.train, []

    def failing(self, method, rows):
        if method == "point":
            raise RuntimeError("<script>boom</script>")
        seen.append(rows.tolist())
        return train(self, method, rows)

    monkeypatch.setattr(problems.TableProblem, "train", failing)
    Path("houses.csv").rename("a&b.csv")
    status, out, _ = cli("compare a&b.csv --methods bernoulli point exact --epochs 1 --splits 2")
    results = json.loads(Path("comparison/results.json").read_text())
    page = Path("comparison/report.html").read_text("utf-8")
    assert status == 0
    assert seen[:2] == seen[2:]
    assert seen[0] != seen[1]
    assert [line.split()[1] for line in out.splitlines()[1:3]] == ["exact", "bernoulli"]
    assert [result["method"] for result in results["results"]] == ["exact", "bernoulli"]
    assert (results["test_rows"], list(results["failures"])) == (30, ["point"])  # the later half
    assert "Each split predicts a late stretch of 'sold'" in out
    assert "a&amp;b.csv" in page
    assert "&lt;script&gt;boom" in page
    assert set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"}
    assert cli("compare a&b.csv --methods point").status == 1


@pytest.mark.parametrize("out", ["m" * 300, "m" * 250, "new/" + "d" * 300 + "/m", "loop/m"], ids=len)
@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_an_impossible_output_is_refused_before_the_data_is_read(cli, out):
    Path("loop").symlink_to("loop")
    before = set(Path().iterdir())
    status, _, err = cli(f"fit absent.csv --out {out}")
    assert status == 1
    assert err.startswith("pyrobcnn: error: Cannot write")
    assert set(Path().iterdir()) == before


def test_an_unwritable_folder_is_refused_before_the_data_is_read(cli, monkeypatch):
    def refuse(*args, **kwargs):  # modes would not stop an administrator
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr("os.mkdir", refuse)
    assert "Cannot write m (Permission denied)" in cli("fit absent.csv --out m").err


def test_dropped_and_categorical_columns(cli):
    Path("t.csv").write_text("id,ward,x,y\n" + "".join(f"{i},{i % 3},{i}.5,{i}.25\n" for i in range(12)))
    err = cli(f"fit t.csv {QUICK} --drop id --drop x --categorical ward --out m").err
    assert "Read 12 rows, to predict 'y' from 1 column." in err
    Path("new.csv").write_text("ward\n2.0\n7\n")
    assert "line 3, column 'ward': '7' was not in the training data" in cli("predict m new.csv").err


def test_one_row_is_not_rows(cli):
    Path("t.csv").write_text("x,y\n1,2.5\n")
    assert "Read 1 row, " in cli(f"fit t.csv {QUICK} --task regression --out m").err


@pytest.mark.parametrize("data", [f"houses.csv {QUICK}", "sizes.csv --epochs 1"])
def test_kept_columns_come_last_exactly_as_typed(cli, data):
    cli(f"fit {data} --out m")
    ids = ["007", "1.10", "NA", "", " a ", "-1,5", "1e3", "12345678901234567890", 'é,"b"']
    with Path("new.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [["x", id, "50.50", "Bonn", "2024-01-05"] for id in ids]
        csv.writer(file).writerows([["label", "id", "area", "town", "sold"], *rows])
    plain, kept = read(cli("predict m new.csv").out), read(cli("predict m new.csv --keep id area").out)
    assert list(kept[0]) == [*plain[0], "id", "area"]
    assert kept == [row | {"id": id, "area": "50.50"} for row, id in zip(plain, ids, strict=True)]
    last = list(read(cli("predict m new.csv --keep label").out)[0])[-1]
    assert last == ("kept_label" if "label" in plain[0] else "label")


def test_kept_text_and_its_name_are_never_formulas(cli):
    cli(f"fit houses.csv {QUICK} --out m")
    Path("new.csv").write_text("=note,area,town,sold\n=HYPERLINK(A1),50,Bonn,2024-01-05\n")
    assert read(cli("predict m new.csv --keep =note").out)[0]["'=note"] == "'=HYPERLINK(A1)"


def test_standard_input_gzip_and_excel_predict_as_the_plain_file(cli, monkeypatch):
    def piping(data, line):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        return cli(line).out

    data = Path("houses.csv").read_bytes()
    Path("houses.csv.gz").write_bytes(gzip.compress(data))
    pd.read_csv("houses.csv", parse_dates=["sold"]).to_excel("houses.xlsx", index=False)
    piping(data, f"fit - {QUICK} --out m")
    expected = cli("predict m houses.csv").out
    assert len(read(expected)) == 61
    assert piping(data, "predict m -") == expected
    assert cli("predict m houses.csv.gz").out == expected
    assert cli("predict m houses.xlsx").out == expected


def test_a_model_remembers_the_date_order_and_the_decimal_mark(cli):
    Path("t.csv").write_text("x;day;y\n" + "".join(f"{i},5;{i}.01.2024;{i},25\n" for i in range(1, 20)))
    Path("small.csv").write_text("x;day\n1.200;01.02.2024\n")
    Path("clear.csv").write_text("x,day\n1200,2024-02-01\n")
    cli("fit t.csv --method point --epochs 1 --out m")
    status, out, _ = cli("predict m small.csv")
    assert (status, out) == (0, cli("predict m clear.csv").out)


def test_a_terminated_command_leaves_no_scratch_file(cli, monkeypatch):
    cli(f"fit houses.csv {QUICK} --out m")
    before = set(Path().iterdir())
    monkeypatch.setattr("pyrobcnn.cli.predict.write_rows", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert cli("predict m houses.csv --out new").status == 130
    assert set(Path().iterdir()) == before


def test_results_are_utf8_on_any_console(cli, monkeypatch):
    cli(f"fit houses.csv {QUICK} --out m")
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert cli("predict m houses.csv --keep town").status == 0
    assert read(written.getvalue().decode())[0]["town"] == "Köln"


def test_help_does_not_load_torch():
    command = [sys.executable, "-X", "importtime", "-m", "pyrobcnn", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--target" in result.stdout
    assert not re.search(r"\| +(torch|numpy|sklearn)$", result.stderr, re.MULTILINE)
