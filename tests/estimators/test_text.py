"""Learning from free text, with no row's inputs having seen its own target."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge

from pyrobcnn import BayesianClassifier, BayesianRegressor, Ensemble, load
from pyrobcnn.cli.main import main
from pyrobcnn.data.tables import read_training_table
from pyrobcnn.estimators.tables.task import TableTask
from pyrobcnn.estimators.tables.text import inputs_under, with_text_scored
from pyrobcnn.training import text_scores
from tests import texts

WORDS = ["".join(letters) for letters in np.random.default_rng(0).choice([*"abcdefghijklmnop"], (300, 5))]
MOODS = ["dreadful", "middling", "splendid"]
QUIET = {"random_state": 0, "verbose": False}


def reviews(count, seed=0, words=WORDS, moods=MOODS, space=" "):
    """Each text holds one word that gives its mood away."""
    rng = np.random.default_rng(seed)
    mood = rng.integers(len(moods), size=count)
    notes = [
        space.join(rng.permutation([moods[own], *rng.choice(words, rng.integers(6, 12))])) for own in mood
    ]
    return pd.DataFrame({"note": notes, "size": rng.normal(size=count)}), mood


def task_of(frame, y, **options):
    return TableTask.of(
        read_training_table(frame, y, **options), seed=0, device="cpu", progress=False, epochs=1
    )


def correlation(a, b):
    return np.corrcoef(a, b)[0, 1]


@pytest.fixture(scope="module")
def classifier():
    frame, mood = reviews(300)
    frame.loc[0, "note"] += " zyxwvuts"
    return BayesianClassifier(epochs=60, widths=[32], **QUIET).fit(frame, mood)


def test_three_classes_are_read_from_text(classifier):
    frame, mood = reviews(200, seed=1)
    assert classifier.score(frame, mood) > 0.95


def test_chinese_is_scored_without_spaces():
    words = [chr(0x4E00 + at) for at in range(300)]
    frame, mood = reviews(300, words=words, moods=["很差", "还行", "很棒"], space="")
    assert correlation(with_text_scored(task_of(frame, mood + 0.5)).x[:, 0], mood) > 0.85


def test_the_weights_are_those_of_ridge_regression(monkeypatch):
    monkeypatch.setattr(text_scores, "_PENALTIES", (3.0,))
    frame, mood = reviews(80)
    chosen = np.random.default_rng(1).integers(80, size=120)
    y = (mood[chosen] > 0).astype(int)
    weights = np.random.default_rng(2).uniform(0.5, 1.5, 120)
    task = replace(task_of(frame[["note"]].iloc[chosen], y), weights=torch.tensor(weights))
    (column,) = with_text_scored(task).encoder.columns

    idf = dict(zip(column.buckets.tolist(), column.idf.tolist(), strict=True))
    features = pd.DataFrame(0.0, range(120), [*idf]).to_numpy(copy=True)
    for row, note in zip(features, frame["note"].iloc[chosen], strict=True):
        found = [(at, amount * idf.get(at, column.unknown_idf)) for at, amount in texts.amounts(note)]
        norm = np.linalg.norm([value for _, value in found])
        for bucket, value in found:
            if bucket in idf:
                row[np.searchsorted(column.buckets, bucket)] += value / norm
    ridge = Ridge(3.0, fit_intercept=False)
    ridge.fit(features, y - np.average(y, weights=weights), weights / weights.mean())
    np.testing.assert_allclose(column.weights[:, 0] / column.idf, ridge.coef_, atol=2e-3 * ridge.coef_.max())


@pytest.mark.parametrize("copies", [1, 3])
def test_scores_have_not_seen_their_rows_or_copies_of_them(copies):
    frame, _ = reviews(400)
    rows = np.arange(400).repeat(copies)
    y = np.random.default_rng(1).normal(size=400)[rows]
    task = task_of(frame.iloc[rows], y)
    scored = with_text_scored(task)
    assert abs(correlation(scored.x[:, 0], y)) < 3.5 / 400**0.5
    assert correlation(inputs_under(scored.encoder, task)[:, 0], y) > 0.6


def test_where_every_text_repeats_some_rows_show_each_as_new():
    frame, _ = reviews(100)
    rng = np.random.default_rng(1)
    y = rng.normal(size=100).repeat(8) + 0.1 * rng.normal(size=800)
    x = with_text_scored(task_of(frame[["note"]].iloc[np.arange(100).repeat(8)], y)).x
    is_new = (x[:, 2] > 0.2).numpy()
    assert is_new.reshape(100, 8).any(1).all()
    assert abs(correlation(x[is_new, 0], y[is_new])) < 3.5 / 100**0.5
    assert correlation(x[~is_new, 0], y[~is_new]) > 0.9


@pytest.mark.parametrize("values", [(0, 1), (0.5, 4.5)])
def test_a_stock_phrase_is_scored_by_its_usual_target_whichever_its_row_has(values):
    frame, _ = reviews(400)
    frame.loc[:99, "note"] = "no complaints at all"
    is_high = np.random.default_rng(1).random(400) < np.where(frame.index < 100, 0.8, 0.2)
    scores = with_text_scored(task_of(frame[["note"]], np.take(values, is_high))).x[:100, 0]
    assert scores.min() > 0.7 * scores.max() > 0


def test_the_latest_targets_reach_no_training_score():
    frame, mood = reviews(200)
    frame["day"] = pd.date_range("2024-01-01", periods=200)
    changed = np.where(frame.index < 150, mood, 2 - mood)
    scores = [with_text_scored(task_of(frame, np.where(y > 0, "yes", "no"))).x[:, 0] for y in (mood, changed)]
    assert torch.equal(*scores)


def test_text_that_only_the_latest_rows_have_is_still_learned():
    frame, mood = reviews(600)
    frame["day"] = pd.date_range("2024-01-01", periods=600)
    frame.loc[:449, "note"] = None
    assert correlation(with_text_scored(task_of(frame, mood + 0.5)).x[450:, 0], mood[450:]) > 0.8


def test_a_named_groups_own_words_do_not_give_its_targets_away():
    frame, _ = reviews(600)
    author = np.arange(600) % 100
    frame["author"] = author
    frame["note"] += [f" {WORDS[own]}{WORDS[own + 100]}" for own in author]
    y = np.random.default_rng(1).normal(size=100)[author]
    assert abs(correlation(with_text_scored(task_of(frame, y, group=["author"])).x[:, 0], y)) < 3.5 / 100**0.5
    assert correlation(with_text_scored(task_of(frame.drop(columns="author"), y)).x[:, 0], y) > 0.5


def test_a_small_effect_of_text_is_found_beside_a_large_one_and_a_wild_target():
    frame, mood = reviews(400)
    y = 1e6 * (mood + 10 * frame["size"].to_numpy())
    y[0] = 1e15
    assert correlation(with_text_scored(task_of(frame, y)).x[:, 0], mood) > 0.6


def test_many_classes_share_a_few_scores():
    frame, mood = reviews(400, moods=[word * 2 for word in WORDS[:40]])
    scores = with_text_scored(task_of(frame, [f"m{own:02}" for own in mood])).x[:, :-3].numpy()
    likeness = np.corrcoef(scores) - 2 * np.eye(400)
    assert scores.shape == (400, 32)
    assert (mood[likeness.argmax(1)] == mood).mean() > 0.8


def test_an_empty_cell_is_unknown_if_training_had_none(classifier):
    probs = classifier.predict_proba(pd.DataFrame({"note": ["", None, "N/A"], "size": 0.0}))
    np.testing.assert_allclose(
        probs, probs[[0, 0, 0]], rtol=1e-12
    )  # a place in the batch changes the rounding
    assert probs.max() < 0.6


def test_an_empty_cell_is_a_text_with_no_words_if_training_had_many():
    frame, mood = reviews(200)
    frame.loc[mood == 0, "note"] = None
    scored = with_text_scored(task_of(frame, mood + 0.5))
    assert (scored.x[mood == 0, :2] == 0).all()
    np.testing.assert_array_equal(scored.encoder.encode(frame)[mood == 0], scored.x[mood == 0])


def test_a_few_empty_cells_and_texts_that_share_nothing_still_train():
    notes = ["".join(chr(0x4E00 + 8 * row + at) for at in range(8)) for row in range(30)] + [None] * 2
    scored = with_text_scored(task_of(pd.DataFrame({"note": notes}), np.arange(32) / 7))
    assert (scored.x[:, 0] == 0).all()
    assert scored.x.isfinite().all()


def test_strange_text_is_novel_and_usual_text_is_not(classifier):
    frame, _ = reviews(200, seed=1)
    frame.loc[0, "note"] = "这个包裹到得很晚，服务也不好"
    frame.loc[1, "note"] = " ".join(WORDS * 100)
    prediction = classifier.predict_distribution(frame)
    assert prediction.novelty[:2].min() > 1
    assert (prediction.novelty[2:] > 1).double().mean() < 0.12


def test_a_file_predicts_alike_and_holds_no_words(classifier, tmp_path):
    frame, _ = reviews(5, seed=1)
    classifier.posterior_.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert torch.equal(
        loaded.predict(frame, seed=0).probs, classifier.posterior_.predict(frame, seed=0).probs
    )
    assert not any(word.encode() in (tmp_path / "model").read_bytes() for word in MOODS)
    known = set(loaded.encoder.columns[0].buckets.tolist())
    assert known >= {bucket for bucket, _ in texts.amounts("splendid")}
    assert known.isdisjoint(bucket for bucket, _ in texts.amounts("zyxwvuts"))
    assert Ensemble([loaded, classifier.posterior_]).encoder == loaded.encoder


def test_the_rows_of_fit_are_recognised_though_their_inputs_were_cross_fitted(classifier):
    frame, _ = reviews(300)
    with pytest.warns(UserWarning, match="of these rows were given to fit"):
        classifier._check_unseen(classifier.posterior_.encoder.encode(frame[:100]))


def test_the_metadata_for_onnx_says_enough_to_score_text_outside_python(classifier):
    frame, _ = reviews(4, seed=1)
    frame.loc[0, "note"] = ""
    encoder = classifier.posterior_.encoder
    *of_text, _ = json.loads(json.dumps(encoder.described()))["inputs"]
    x = [[*texts.inputs_of(note, of_text), size] for note, size in frame.to_numpy()]
    np.testing.assert_allclose(x, encoder.encode(frame), atol=1e-6)
    assert np.isfinite(encoder.example()).all()


def weekly(count, shops):
    frame, mood = reviews(count * shops)
    frame["week"] = np.tile(pd.date_range("2020-01-06", periods=count, freq="7D"), shops)
    frame["shop"] = np.repeat([*"abc"][:shops], count)
    return frame.drop(columns="size"), 10.5 + mood


def test_a_few_notes_do_not_keep_a_series_from_being_forecast():
    frame, y = weekly(30, shops=3)
    frame.loc[frame.index % 3 > 0, "note"] = None
    with pytest.warns(UserWarning, match="'note' is left out of the series"):
        regressor = BayesianRegressor(**QUIET).fit(frame, y)
    assert regressor.predict(regressor.future(2)).shape == (6,)


@pytest.mark.filterwarnings("ignore:.*unlike the training data")  # later dates are, to a table's model
def test_series_read_a_text_that_every_row_has():
    frame, y = weekly(60, shops=2)
    is_early = frame["week"] < "2020-12-01"
    regressor = BayesianRegressor(epochs=2, **QUIET).fit(frame[is_early], y[is_early])
    assert correlation(regressor.predict(frame[~is_early]), y[~is_early]) > 0.8


@pytest.mark.parametrize(("is_noise", "least", "most"), [(False, 0, 0.15), (True, 0.3, 0.7)])
def test_compare_learns_the_scores_within_each_split(tmp_path, is_noise, least, most):
    frame, mood = reviews(300, moods=MOODS[:2])
    frame["y"] = np.random.default_rng(1).permutation(mood) if is_noise else mood
    frame.to_csv(tmp_path / "table.csv", index=False)
    options = ["--methods", "auto", "--splits", "1", "--epochs", "20", "--out", str(tmp_path)]
    assert main(["compare", str(tmp_path / "table.csv"), *options]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    for result in (*results["results"], results["references"][0]):
        assert least <= result["scores"]["error"] <= most
