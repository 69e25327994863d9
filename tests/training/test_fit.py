import sys

import numpy as np
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from pyro.optim import Adam
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

from pyrobcnn import fit
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BernoulliGuide, ConcreteGuide, MeanFieldGuide, PointGuide
from tests.cases import assert_same_state, classifier, images, quiet_fit, regressor

X = torch.linspace(-2, 2, 60)[:, None]


@pytest.mark.parametrize("guide", [BernoulliGuide, ConcreteGuide, MeanFieldGuide, PointGuide])
def test_the_defaults_fit_a_sine(guide):
    x = torch.linspace(-3, 3, 1000)[:, None]
    y = torch.sin(2 * x) + 0.05 * torch.randn_like(x)
    posterior = quiet_fit(*regressor(guide, widths=(100, 100)), (x, y), seed=0)
    assert 1 - scores.rmse(posterior.predict(x, 30), y) ** 2 / y.var() > 0.95


def test_intervals_hold_the_noise_of_each_output():
    x = 4 * torch.rand(5000, 1) - 2
    y = x + torch.randn(5000, 2) * torch.tensor([1.0, 0.5])
    posterior = quiet_fit(*regressor(outputs=2), (x[:2000], y[:2000]), epochs=30, seed=0)
    lower, upper = posterior.predict(x[2000:], 30).interval(0.9)
    covered = ((lower < y[2000:]) & (y[2000:] < upper)).float().mean(0)
    assert covered.tolist() == pytest.approx([0.9, 0.9], abs=0.03)


def test_input_dependent_noise_is_learned():
    x = torch.rand(3000, 1) * 2 - 1
    data = (x, x + (0.55 + 0.45 * x) * torch.randn_like(x))
    posterior = quiet_fit(*regressor(PointGuide, likelihood="heteroscedastic", outputs=2), data, epochs=20)
    std = posterior.predict(torch.tensor([[-0.8], [0.8]])).std
    assert std.flatten().tolist() == pytest.approx([0.19, 0.91], rel=0.15)


def test_a_later_fit_leaves_an_earlier_posterior_unchanged():
    model, guide = regressor()
    first = quiet_fit(model, guide, (X, 2 * X), epochs=100)
    before = first.predict(X, seed=0)
    second = quiet_fit(*regressor(), (X, -2 * X), epochs=100)
    quiet_fit(model, MeanFieldGuide(model), (X, -2 * X), epochs=5)  # the same model, so the same noise
    torch.testing.assert_close(first.predict(X, seed=0).tensors(), before.tensors(), rtol=0, atol=0)
    for posterior, slope in ((first, 2), (second, -2)):  # each has its own slope, within its own error bars
        prediction = posterior.predict(X)
        assert ((prediction.mean - slope * X).abs() < 4.5 * prediction.std).all()
        assert ((prediction.mean + slope * X).abs() > 4.5 * prediction.std)[[0, -1]].all()


def test_a_seed_repeats_a_run_and_leaves_the_random_stream_alone():
    runs = []
    for seed in (1, 1, 2):
        pair = classifier()
        torch.manual_seed(len(runs))
        state = torch.get_rng_state()
        runs.append(quiet_fit(*pair, images(), epochs=2, batch_size=8, seed=seed))
        runs[-1].predict(images()[0], 2, seed=0)
        assert torch.equal(torch.get_rng_state(), state)
    assert_same_state(runs[0], runs[1])
    assert runs[0].history.nll != runs[2].history.nll


@pytest.mark.parametrize(
    "data",
    [
        (X, X[:, 0]),
        (X.double().numpy(), X.numpy().astype(np.float64)),
        TensorDataset(X, X),
        Subset(TensorDataset(X, X), range(60)),
    ],
    ids=["flat targets", "numpy", "tensor dataset", "dataset"],
)
def test_every_form_of_the_data_gives_the_same_fit(data):
    options = {"epochs": 2, "batch_size": 16, "seed": 0}
    assert_same_state(quiet_fit(*regressor(), data, **options), quiet_fit(*regressor(), (X, X), **options))


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, X, strict=True)


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        (DataLoader(TensorDataset(X, X), 16, shuffle=True, drop_last=True), 60),
        (DataLoader(TensorDataset(X, X), 16, sampler=SubsetRandomSampler(range(40))), 40),
        (Stream(), 60),
    ],
)
def test_a_loader_trains_and_its_rows_are_counted(data, rows):
    posterior = quiet_fit(*regressor(), data, epochs=20)
    assert posterior.model.num_data == rows
    assert posterior.history.nll[-1] < posterior.history.nll[0]


def test_a_last_batch_of_one_row_cannot_break_batchnorm():
    assert len(quiet_fit(*classifier(rows=25), images(25), epochs=1, batch_size=8).history.loss) == 1


def test_micro_batches_take_the_step_of_the_whole_batch():
    whole, pieces = (
        quiet_fit(
            *regressor(PointGuide),
            (X, X),
            epochs=2,
            optimizer=torch.optim.SGD,
            lr=0.01,
            micro_batch_size=size,
        )
        for size in (None, 7)
    )
    torch.testing.assert_close(pieces.guide.state_dict(), whole.guide.state_dict())
    assert pieces.history.kl == pytest.approx(whole.history.kl)


def test_any_optimiser_and_schedule_and_clipping():
    model, guide = regressor(PointGuide)
    start = torch.cat([p.detach().flatten() for p in [*guide.parameters(), *model.parameters()]])
    sgd = torch.optim.SGD([*guide.parameters(), *model.parameters()], lr=1.0)
    quiet_fit(
        model,
        guide,
        (X, X),
        epochs=1,
        optimizer=sgd,
        max_grad_norm=0.01,
        schedule=lambda o, _: StepLR(o, 1, 0.5),
    )
    end = torch.cat([p.detach().flatten() for p in [*guide.parameters(), *model.parameters()]])
    assert (end - start).norm() == pytest.approx(0.01, rel=1e-3)
    assert sgd.param_groups[0]["lr"] == 0.5

    for options in (
        {"optimizer": torch.optim.LBFGS, "lr": 0.1},
        {"schedule": lambda o, _: ReduceLROnPlateau(o)},
    ):
        history = quiet_fit(*regressor(PointGuide), (X, X), epochs=3, **options).history
        assert history.loss[-1] < history.loss[0]


def test_early_stopping_keeps_the_best_epoch():
    posterior = quiet_fit(*regressor(), (X, X), epochs=50, validation=(X, -X), patience=3, seed=0)
    history = posterior.history
    assert len(history.loss) == history.best_epoch + 4 < 50
    assert scores.nll(posterior.predict(X, 10, seed=0), -X) == pytest.approx(min(history.validation_nll))


@pytest.mark.parametrize(("terminal", "disable"), [(True, ""), (False, ""), (True, "1")])
def test_progress_goes_to_standard_error_if_that_is_a_terminal(capsys, monkeypatch, terminal, disable):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TQDM_DISABLE", disable)
    fit(*regressor(), (X, X), epochs=2)
    out, err = capsys.readouterr()
    assert not out
    assert "2/2" in err if terminal and not disable else not err


def test_a_wrong_num_data_is_pointed_out():
    with pytest.warns(UserWarning, match="num_data=100, but the data has 24"):
        quiet_fit(*classifier(rows=100), images(), epochs=1)


def test_a_fit_spoiled_by_unscaled_data_is_pointed_out():
    with pytest.warns(UserWarning, match="values of y are far.*BayesianRegressor"):
        quiet_fit(*regressor(), (X, 1e4 + X), epochs=20)


def spoiled(tensor, value):
    tensor = tensor.clone().to(torch.tensor(value).dtype)
    tensor[17] = value
    return tensor


IMAGES, LABELS = images()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": (IMAGES[:, :1], LABELS)}, r"cannot take rows of shape \[1, 5, 5\]"),
        ({"data": (IMAGES.byte(), LABELS)}, "torch.uint8"),
        ({"data": (IMAGES, LABELS[1:])}, "24 rows but y has 23"),
        ({"data": (IMAGES, torch.eye(3)[LABELS])}, "argmax"),
        ({"data": (spoiled(IMAGES, torch.nan), LABELS)}, "x holds NaN.*row 17"),
        ({"data": (IMAGES, spoiled(LABELS, torch.inf))}, "y holds NaN"),
        ({"data": (IMAGES, spoiled(LABELS, 3))}, "Label 3.*0 to 2"),
        ({"data": (IMAGES, spoiled(LABELS, 0.5))}, "Label 0.5"),
        ({"data": (IMAGES, ["a"] * 24)}, "must hold numbers"),
        ({"data": DataLoader(TensorDataset(IMAGES, spoiled(LABELS, -1)), 4)}, "Label -1"),
        ({"data": Subset(TensorDataset(spoiled(IMAGES, torch.nan), LABELS), range(24))}, "row 17"),
        ({"data": (IMAGES[:0], LABELS[:0])}, "empty"),
        ({"data": Subset(TensorDataset(IMAGES, LABELS), [])}, "empty"),
        ({"data": IMAGES}, r"pair \(x, y\)"),
        ({"validation": (IMAGES, LABELS + 1)}, "Label 3"),
        ({"patience": 2}, "validation"),
        ({"epochs": 0}, "epochs"),
        ({"lr": -1}, "lr"),
        ({"schedule": "step"}, "'cosine'"),
        ({"optimizer": Adam({})}, "torch optimiser"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1, requires_grad=True)])}, "lacks"),
        ({"device": "gpu"}, "no device 'gpu'"),
        ({"guide": classifier()[1]}, "another model"),
        ({"guide": AutoNormal(classifier()[0])}, "another model"),
        ({"guide": BernoulliGuide}, "Expected a guide"),
        ({"sample_weight": torch.ones(23)}, "each of 24 rows"),
        ({"sample_weight": -torch.ones(24)}, "none below 0"),
        ({"sample_weight": torch.ones(24), "data": DataLoader(TensorDataset(IMAGES, LABELS))}, "an index"),
    ],
)
def test_bad_input_is_refused_before_training(arguments, message):
    model, guide = classifier()
    with pytest.raises((ValueError, TypeError), match=message):
        quiet_fit(**{"model": model, "guide": guide, "data": (IMAGES, LABELS)} | arguments)
    assert model.net[1].num_batches_tracked == 0


def test_targets_never_broadcast():
    with pytest.raises(ValueError, match=r"shape \[rows, 2\]"):
        quiet_fit(*regressor(outputs=2), (X, X))
