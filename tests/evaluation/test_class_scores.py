import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

from pyrobcnn import ClassPrediction
from pyrobcnn.cli.console import class_lines
from pyrobcnn.estimators.summary import held_out_scores
from pyrobcnn.evaluation import plots
from pyrobcnn.evaluation.class_scores import by_class, class_reliability, ranking_scores


def rare(count, seed=0):
    """True probabilities of a class with about 5% of the rows, and labels drawn from them."""
    rng = np.random.default_rng(seed)
    probs = 1 / (1 + np.exp(3.6 - 1.3 * rng.normal(size=count)))
    return probs, (rng.random(count) < probs).astype(int)


@pytest.mark.parametrize("seed", range(3))
def test_each_class_s_scores_follow_their_definitions(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 5, (80, 3))  # so that probabilities tie
    probs = counts / counts.sum(1, keepdims=True)
    y = rng.choice(3, 80, p=[0.7, 0.2, 0.1])
    found = by_class(ClassPrediction.from_probs(probs), y)
    for code, own in enumerate(found):
        inside = probs[y == code, code]
        outside = probs[y != code, code]
        assert own.rows == len(inside)
        assert own.recall == pytest.approx(np.mean(probs[y == code].argmax(1) == code))
        assert own.auc == pytest.approx(np.mean(np.sign(inside[:, None] - outside) + 1) / 2)
        precisions = [np.mean(y[probs[:, code] >= limit] == code) for limit in inside]
        assert own.average_precision == pytest.approx(np.mean(precisions))
    assert ranking_scores(found)["auc"] == pytest.approx(np.mean([own.auc for own in found]))


@pytest.mark.parametrize("position", [0, 1])
def test_a_rare_class_shows_a_gain_that_the_error_hides(position):
    probs, y = rare(4000)
    if position == 0:
        probs = 1 - probs
        y = 1 - y
    held = held_out_scores(ClassPrediction.from_probs(probs), torch.from_numpy(y))
    share = np.mean(y == position)
    assert held.scores["error"] == pytest.approx(held.baseline["error"], abs=0.003)
    assert held.baseline["auc"] == 0.5
    assert held.baseline["average_precision"] == pytest.approx(share)
    assert held.scores["auc"] > 0.75
    assert 3 * share < held.scores["average_precision"] < 0.5
    assert held.classes[position].recall < 0.1


def test_rows_of_one_class_have_no_ranking():
    found = by_class(ClassPrediction.from_probs([0.2, 0.7]), [0, 0])
    assert found == [(2, 0.5, None, None), (0, None, None, None)]
    assert ranking_scores(found) == {}
    assert "overall" not in class_lines(["no", "yes"], found)


def test_of_many_classes_the_worst_are_listed():
    y = np.arange(30)
    probs = np.eye(30)[np.where(y == 17, 0, y)]
    lines = class_lines([f"c{code}" for code in y], by_class(ClassPrediction.from_probs(probs), y), 3)
    assert [line.split()[0] for line in lines.splitlines()[1:-1]] == ["c17", "c0", "c1"]
    assert "these 3 of the 30 classes" in lines


def test_a_rare_class_s_reliability_tells_true_probabilities_from_halved_ones():
    probs, y = rare(40_000)
    claimed, observed, share = class_reliability(ClassPrediction.from_probs(probs), y, 1)
    errors = (claimed * (1 - claimed) / (share * len(y))).sqrt()
    assert ((observed - claimed).abs() < 4 * errors).all()
    np.testing.assert_allclose(claimed * share, probs.mean() / 8, rtol=0.01)
    claimed, observed, _ = class_reliability(ClassPrediction.from_probs(probs / 2), y, 1)
    assert (observed > 1.5 * claimed).all()
    constant = class_reliability(ClassPrediction.from_probs(np.zeros(len(y))), y, 1)
    assert [values.item() for values in constant] == pytest.approx([0, y.mean(), 1])


def test_the_area_under_the_plotted_curve_is_the_average_precision():
    probs, y = rare(1000)
    prediction = ClassPrediction.from_probs(probs)
    left, right = Figure().subplots(1, 2)
    recall, precision = plots.precision_recall(left, prediction, y, 1).lines[1].get_data()
    area = -np.diff(recall) @ precision[:-1]
    assert area == pytest.approx(by_class(prediction, y)[1].average_precision)
    points = plots.class_reliability(right, prediction, y, 1).lines[1].get_xydata()
    assert points.max() < right.get_xlim()[1] < 1
    with pytest.raises(ValueError, match="from 0 to 1"):
        plots.precision_recall(left, prediction, y, 2)
    with pytest.raises(ValueError, match="no recall"):
        plots.precision_recall(left, prediction, 0 * y, 1)
