import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from sklearn import metrics

from pyrobcnn import ClassPrediction, RegressionPrediction
from pyrobcnn.evaluation import plots, scores
from pyrobcnn.evaluation.comparison import Result, ranked
from pyrobcnn.prediction.history import History
from tests.cases import assert_same_mean


def classes(probs):
    probs = torch.as_tensor(probs, dtype=torch.float64)
    entropy = torch.special.entr(probs).sum(1)
    return ClassPrediction(
        probs=probs, entropy=entropy, mutual_information=entropy / 2, num_samples=torch.ones(len(probs))
    )


def gaussians(mean, std):
    mean, std = (torch.as_tensor(values, dtype=torch.float64).reshape(-1, 1) for values in (mean, std))
    return RegressionPrediction.from_moments(mean, std)


@given(st.integers(0, 1000), st.integers(3, 6))
def test_class_scores_are_scikit_learns(seed, count):
    torch.manual_seed(seed)
    prediction, y = classes(torch.randn(30, count).double().softmax(1)), torch.arange(30) % count
    summary = scores.summary(prediction, y)
    assert summary["error"] == pytest.approx(metrics.zero_one_loss(y, prediction.labels))
    assert summary["nll"] == pytest.approx(metrics.log_loss(y.numpy(), prediction.probs.numpy()))
    assert summary["brier"] == pytest.approx((prediction.probs - torch.eye(count)[y]).square().sum(1).mean())


def test_calibration_error_and_the_kept_curve_by_hand():
    prediction, y = classes([[0.6, 0.4], [1.0, 0.0], [0.1, 0.9], [0.3, 0.7]]), [1, 0, 1, 1]
    assert scores.calibration_error(prediction, y, bins=4) == pytest.approx((0.15 + 0.05) / 2)
    assert scores.error_by_share_kept(prediction, y).error.tolist() == [0, 0, 0, 0.25]
    assert scores.error_by_share_kept(prediction, y, uncertainty=[0, 1, 2, 3]).error[1] == 0.5
    assert scores.auroc([0.1, 0.4, 0.5], [0.5, 0.9]) == pytest.approx(5.5 / 6)


def test_crps_is_its_definition():
    first, second = 1 + 2 * torch.randn(2, 100_000)
    crps = scores.crps(gaussians([1.0], [2.0]), [2.5])
    assert_same_mean((first - 2.5).abs() - (first - second).abs() / 2, torch.tensor([crps, crps]))


def test_an_honest_regressor_lies_on_the_diagonal():
    std = torch.rand(20_000) + 0.1
    prediction, y = gaussians(0 * std, std), std * torch.randn(20_000)
    claimed, observed, _ = scores.reliability(prediction, y)
    assert (claimed - observed).abs().max() < 4.5 * 0.5 / 20_000**0.5
    curve = scores.error_by_share_kept(prediction, y).error
    assert curve[2000] < curve[-1] / 2
    assert [curve[-1], scores.rmse(prediction, y)] == pytest.approx([y.square().mean().sqrt().item()] * 2)


def test_results_are_ranked_with_standard_errors_and_ties():
    y, ones = torch.randn(400), torch.ones(400)
    stds = {"wide": 3, "right": 1, "nearly": 1.001}
    results = ranked(
        [Result.of(name, gaussians(0 * y, s * ones), y, History(), 1) for name, s in stds.items()]
    )
    assert [result.ties_with(results[0]) for result in results] == [True, True, False]
    assert results[-1].method == "wide"
    relative_error = (2 * 99) ** -0.5  # of a standard deviation that 100 resamples estimate
    exact = (y**2 / 2).std().item() / 20
    assert results[0].standard_errors["log_likelihood"] == pytest.approx(exact, rel=3 * relative_error)


def test_plots_show_the_data_and_keep_text_literal(tmp_path):
    figure, odd = Figure(), r"_$\broken$"
    band, diagram, kept, gallery, curves = figure.subplots(5)
    plots.bands(band, [2.0, 1.0], gaussians([5, 3], [1, 1]), data=([0.0], [0.0]))
    assert band.lines[0].get_xydata().tolist() == [[1, 3], [2, 5]]
    assert band.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(5 + 1.96, abs=1e-3)

    prediction = classes([[0.9, 0.1], [0.45, 0.55]])
    plots.reliability(diagram, prediction, [0, 0], label=odd)
    plots.error_by_share_kept(kept, prediction, [0, 0], label=odd)
    assert diagram.lines[1].get_xydata().tolist() == [[0.55, 0], [0.9, 1]]
    assert kept.lines[0].get_ydata().tolist() == [0, 0.5]
    assert len(kept.get_legend().get_texts()) == 1
    plots.most_uncertain(gallery, torch.rand(2, 3, 4, 4), prediction, classes=["a", odd], count=1)
    assert gallery.child_axes[0].get_xlabel() == f"{odd}: 55%\na: 45%"
    plots.training_curves(curves, History(nll=[2, 1, 0], kl=[500, 400, 300], validation_nll=[3, 1, 2]))
    assert [line.get_label() for line in curves.lines] == ["training NLL", "validation NLL", "best epoch"]
    assert curves.lines[2].get_xdata()[0] == 2
    assert curves.get_ylim()[1] < 5 < 500 < figure.axes[-1].get_ylim()[1]
    plots.save(figure, tmp_path / "all.png")  # rendering would raise on the label, if it were read as maths
    assert (tmp_path / "all.png").read_bytes().startswith(b"\x89PNG")
