"""BALD and BatchBALD against their definitions."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyrobcnn import Ensemble, Posterior, acquire
from pyrobcnn.prediction.acquisition import batch_bald
from tests.cases import classifier, images, regressor


def information(probs, shares, rows):
    """Between the draw and those rows' labels, by listing every labelling."""
    labellings = itertools.product(range(probs.shape[2]), repeat=len(rows))
    given_draw = torch.stack([probs[:, rows, list(labels)].prod(1) for labels in labellings], 1)
    return (shares[:, None] * given_draw * (given_draw / (shares @ given_draw)).log()).sum()


def greedy(probs, shares, count):
    chosen = []
    for _ in range(count):
        left = set(range(probs.shape[1])) - set(chosen)
        chosen.append(max(left, key=lambda row: information(probs, shares, [*chosen, row])))
    return chosen


@given(st.integers(0, 999), st.integers(2, 3))
def test_batchbald_is_the_greedy_choice_by_joint_information(seed, classes):
    torch.manual_seed(seed)
    probs, shares = (2 * torch.randn(6, 7, classes).double()).softmax(2), torch.randn(6).double().softmax(0)
    assert batch_bald(probs, shares, 4).tolist() == greedy(probs, shares, 4)


def test_sampled_labellings_lose_little(monkeypatch):
    monkeypatch.setattr("pyrobcnn.prediction.acquisition._MOST_LABELLINGS", 30)
    probs, shares = (2 * torch.randn(200, 12, 3).double()).softmax(2), torch.full((200,), 1 / 200).double()
    probs[:, 6:] = probs[:, :6]  # so that a careless choice repeats itself
    assert sorted((batch_bald(probs, shares, 6) % 6).tolist()) == list(range(6))


def test_bald_takes_copies_of_one_row_and_batchbald_does_not():
    posterior, (x, _) = Posterior(*classifier()), images(8)
    posterior.calibration = 0.02
    best = posterior.predict(x, 4000).mutual_information.argmax()
    pool = torch.cat([x[best].expand(5, -1, -1, -1), x[torch.arange(8) != best]])
    assert (acquire(posterior, pool, 3, method="bald", num_samples=20000) < 5).all()
    assert (acquire(posterior, pool, 3, num_samples=300) < 5).sum() == 1


def test_an_ensembles_weights_count():
    members, (x, _) = [Posterior(*classifier("point")) for _ in range(3)], images()
    for member in members[1:]:
        member.guide.mean_weights()["7.weight"].data += torch.randn(
            3, 8, generator=torch.Generator().manual_seed(members.index(member))
        )
    ensemble = Ensemble(members, [1, 20, 3])
    expected = ensemble.predict(x, 1).mutual_information.topk(10).indices
    assert torch.equal(acquire(ensemble, x, 10, method="bald", num_samples=1), expected)


def test_a_seed_repeats_it_and_bad_requests_are_named():
    posterior, (x, _) = Posterior(*classifier()), images()
    assert torch.equal(*(acquire(posterior, x, 9, seed=1) for _ in range(2)))
    for other, pool, count, message in (
        (posterior, x, 25, "The pool has 24 rows"),
        (Posterior(*classifier("point")), x, 2, "Bayesian guide"),
        (Posterior(*regressor()), torch.randn(5, 1), 2, "epistemic_std"),
    ):
        with pytest.raises(ValueError, match=message):
            acquire(other, pool, count)
