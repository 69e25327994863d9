"""Python and the command line take the same raw data, and share one file."""

import csv
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pyrobcnn import BayesianClassifier, BayesianImageClassifier, BayesianRegressor, load
from pyrobcnn.cli.main import main

QUICK = {"random_state": 0, "verbose": False, "device": "cpu"}
RELEASED = Path(__file__).parents[1] / "storage/released/v1"


def houses(rows=60, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "area": rng.uniform(40, 200, rows).round(1),
            "town": rng.choice(["Köln", "Bonn", "Ulm"], rows),
            "floor": pd.Categorical(rng.choice(["low", "high"], rows)),
            "sold": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, rows), "D"),
        }
    )
    price = (2 * frame.area + 50 * (frame.town == "Köln") + rng.normal(size=rows)).round(2).rename("price")
    frame.loc[0, "area"], frame.loc[1, "town"] = np.nan, None
    return frame, price


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    regressor, path = (
        BayesianRegressor(epochs=10, widths=[8], **QUICK).fit(*houses()),
        tmp_path_factory.mktemp("m") / "m",
    )
    regressor.save(path)
    return regressor, path


def column(path, name):
    return [row[name] for row in csv.DictReader(path.read_text("utf-8").splitlines())]


def test_columns_match_by_name_in_pandas_and_polars(saved):
    (regressor, path), (frame, price) = saved, houses(30, seed=1)
    expected = regressor.predict(frame)
    assert np.median(np.abs(expected - price)) < 0.2 * price.std()
    shuffled = frame.assign(extra=1)[["sold", "extra", "town", "floor", "area"]]
    for other in (shuffled, pl.from_pandas(shuffled)):
        np.testing.assert_array_equal(regressor.predict(other), expected)
        np.testing.assert_array_equal(
            load(path).predict(other, seed=regressor.seed_, joint=True).mean[:, 0], expected
        )
    with pytest.raises(ValueError, match="no column 'town'"):
        regressor.predict(frame.drop(columns="town"))


WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "indexed.csv.gz": lambda frame, path: frame.to_csv(path),
    "german.csv": lambda frame, path: frame.to_csv(
        path, index=False, sep=";", decimal=",", encoding="utf-16"
    ),
    "a.tsv": lambda frame, path: frame.to_csv(
        path, index=False, sep="\t", lineterminator="\r\n", na_rep="NaN"
    ),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
}


@given(seed=st.integers(0, 1000), name=st.sampled_from(list(WRITERS)), order=st.permutations(range(4)))
def test_a_frame_written_in_any_way_gives_the_same_predictions(saved, seed, name, order, tmp_path_factory):
    (_, path), (frame, _), folder = saved, houses(8, seed), tmp_path_factory.mktemp("data")
    WRITERS[name](frame.iloc[:, list(order)], folder / name)
    assert (
        main(["predict", str(path), str(folder / name), "--samples", "5", "--out", str(folder / "out.csv")])
        == 0
    )
    expected = load(path).predict(frame, 5, seed=0, joint=True).mean[:, 0]
    np.testing.assert_allclose(np.array(column(folder / "out.csv", "mean"), float), expected, rtol=1e-10)


def test_the_command_line_and_the_estimator_fit_the_same_model(tmp_path):
    frame, price = houses()
    frame.assign(price=price).to_csv(tmp_path / "t.csv", index=False)
    main(["fit", str(tmp_path / "t.csv"), "--epochs", "3", "--out", str(tmp_path / "m")])
    ours = BayesianRegressor(epochs=3, **QUICK).fit(frame, price).posterior_
    torch.testing.assert_close(*(p.predict(frame, 5, seed=0).tensors() for p in (load(tmp_path / "m"), ours)))


@pytest.mark.parametrize("labels", [[10, 2], [True, False], ["a", "A"]])
def test_labels_come_back_as_the_users_own(labels, tmp_path):
    frame, price = houses()
    y = [labels[int(value > 250)] for value in price]
    classifier = BayesianClassifier(epochs=60, widths=[8], **QUICK).fit(frame, y)
    assert classifier.score(frame, y) > 0.9
    classifier.save(tmp_path / "m")
    loaded = load(tmp_path / "m").calibrate(frame, y, num_samples=5)
    found = loaded.classes[loaded.predict(frame).labels].tolist()
    assert {repr(label) for label in found} == set(map(repr, labels))
    assert np.mean(np.array(found) == np.array(y)) > 0.9


def test_the_command_line_keeps_a_conformal_guarantee(tmp_path):
    (frame, price), (held, held_price) = houses(), houses(40, seed=1)
    held.to_csv(tmp_path / "new.csv", index=False)

    def predicted(estimator, name):
        estimator.save(tmp_path / "m")
        main(["predict", *(str(tmp_path / f) for f in ("m", "new.csv")), "--out", str(tmp_path / "out.csv")])
        return np.array(column(tmp_path / "out.csv", name), float)

    regressor = BayesianRegressor(epochs=3, **QUICK).fit(frame, price).conformalize(held, 1.1 * held_price)
    np.testing.assert_allclose(predicted(regressor, "upper"), regressor.predict_interval(held)[1], rtol=1e-6)
    classifier = BayesianClassifier(epochs=30, **QUICK).fit(frame, price > 250)
    sets = classifier.conformalize(held, held_price > 250).predict_set(held)
    np.testing.assert_array_equal(predicted(classifier, "in_set_True"), sets[:, 1])


def test_ordinary_slips_are_named(saved, tmp_path):
    (regressor, _), (frame, price) = saved, houses()
    frame.to_csv(tmp_path / "t.csv", index=False)
    np.testing.assert_allclose(regressor.predict(tmp_path / "t.csv"), regressor.predict(frame))
    pixels = np.zeros((8, 8, 3), np.uint8)
    for slip, message in [
        (lambda: BayesianRegressor().fit(frame, "price"), "not a column's name"),
        (lambda: BayesianClassifier().fit(frame, ["a", "b", None] * 20), "y has 20 NaN or empty"),
        (lambda: regressor.predict(pl.from_pandas(frame).lazy()), "collect"),
        (lambda: BayesianImageClassifier().fit([pixels] * 4), "have no labels"),
        (lambda: BayesianImageClassifier().fit(pixels, [0, 1] * 4), "looks like one image"),
    ]:
        with pytest.raises(ValueError, match=message):
            slip()
    labels = np.where(price > 250, "Dear", "Cheap")
    classifier = BayesianClassifier(epochs=2, **QUICK).fit(frame, labels)
    with pytest.warns(UserWarning, match="100% of these rows were given to fit"):
        classifier.conformalize(frame, np.char.lower(labels))


def test_a_model_of_an_array_takes_a_files_columns_in_order(tmp_path):
    x = np.random.default_rng(0).normal(size=(30, 2)).round(3)
    regressor = BayesianRegressor("point", epochs=2, **QUICK).fit(x, x[:, 0])
    regressor.save(tmp_path / "m")
    pd.DataFrame(x, columns=["b", "a"]).to_csv(tmp_path / "t.csv", index=False)
    main(["predict", str(tmp_path / "m"), str(tmp_path / "t.csv"), "--out", str(tmp_path / "out.csv")])
    np.testing.assert_allclose(np.array(column(tmp_path / "out.csv", "mean"), float), regressor.predict(x))


def test_version_1_files_take_raw_data():
    frame, posterior = pd.read_csv(RELEASED / "table.csv"), load(RELEASED / "cli_table.safetensors")
    expected = np.array(column(RELEASED / "cli_table.csv", "mean"), float)
    np.testing.assert_allclose(posterior.predict(frame.iloc[:, ::-1]).mean[:, 0], expected, atol=1e-4)
    encoded = torch.from_numpy(posterior.encoder.encode(frame))
    np.testing.assert_allclose(posterior.predict(encoded).mean[:, 0], expected, atol=1e-4)
    found = load(RELEASED / "cli_images.safetensors").predict(RELEASED / "images").probs[:, 0]
    np.testing.assert_allclose(found, np.array(column(RELEASED / "cli_images.csv", "p_a"), float), atol=1e-4)


def test_images_come_as_a_folder_paths_pictures_or_arrays(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(20) // 10
    pixels = (rng.integers(0, 100, (20, 8, 8, 3)) + 150 * labels[:, None, None, None]).astype(np.uint8)
    names, pictures = np.array(["dark", "light"])[labels], [Image.fromarray(image) for image in pixels]
    paths = [tmp_path / "images" / name / f"{index:02}.png" for index, name in enumerate(names)]
    for path, picture in zip(paths, pictures, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path)
    make = partial(BayesianImageClassifier, "mlp", epochs=10, num_samples=5, **QUICK)
    classifier = make().fit(tmp_path / "images")
    classifier.save(tmp_path / "m")
    assert classifier.predict(paths).tolist() == names.tolist()
    expected = classifier.predict_proba(paths)
    for images in (paths, pd.Series(map(str, paths)), pictures, pixels):
        np.testing.assert_allclose(make().fit(images, names).predict_proba(images), expected, atol=1e-6)
        found = load(tmp_path / "m").predict(images, 5, seed=classifier.seed_, joint=True).probs
        np.testing.assert_allclose(found, expected, atol=1e-6)
    assert (
        main(["predict", str(tmp_path / "m"), str(tmp_path / "images"), "--out", str(tmp_path / "out.csv")])
        == 0
    )
    assert column(tmp_path / "out.csv", "label") == names.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "vgg"}, "^arch= must be"),
        ({"image_size": 2000}, "1,024 pixels a side.*image_size="),
        ({"image_size": 1000}, "weights. Lower image_size="),
    ],
)
def test_messages_name_python_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        BayesianImageClassifier(**options).fit(np.zeros((2, 4, 4), np.uint8), [0, 1])
