"""Seeds, locks and patches: nothing that one model does reaches another, or the rest of the process."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import distributions, nn

from pyrobcnn import Posterior
from pyrobcnn.guides import BernoulliGuide, MeanFieldGuide
from pyrobcnn.locks import cached_property
from pyrobcnn.models import BayesianNetwork
from pyrobcnn.seeding import Stream
from tests.cases import gp_case, quiet_fit

ONES = torch.ones(20)
RANDOM = {
    "rand": lambda: torch.rand(3),
    "randn_like": lambda: torch.randn_like(ONES),
    "randint_like": lambda: torch.randint_like(ONES, 9),
    "randperm": lambda: torch.randperm(9),
    "dropout": lambda: F.dropout(ONES),
    "alpha_dropout": lambda: nn.AlphaDropout()(ONES),
    "attention": lambda: F.scaled_dot_product_attention(*3 * [ONES.view(1, 5, 4)], dropout_p=0.5),
    "lstm": lambda: nn.LSTM(4, 3, 2, dropout=0.5)(ONES.view(5, 4))[0],
    "initialisers": lambda: torch.cat([nn.Conv1d(1, 2, 3).weight.flatten(), nn.Embedding(2, 1).weight[:, 0]]),
    "trunc_normal_": lambda: nn.init.trunc_normal_(torch.empty(3)),
    "xavier_normal_": lambda: nn.init.xavier_normal_(torch.empty(3, 2)),
    "orthogonal_": lambda: nn.init.orthogonal_(torch.empty(3, 2)),
    "normal": distributions.Normal(ONES, 1).rsample,
    "beta": distributions.Beta(ONES, 1).sample,
    "student_t": distributions.StudentT(3 * ONES).sample,
    "negative_binomial": distributions.NegativeBinomial(5 * ONES, 0.5).sample,
    "categorical": partial(distributions.Categorical(ONES).sample, [5]),
}


@pytest.mark.parametrize("name", RANDOM)
def test_a_stream_gives_torchs_numbers_and_leaves_its_generator_alone(name):
    before, stream = torch.get_rng_state(), Stream(7)
    found = []
    for _ in range(2):
        with stream:
            found.append(RANDOM[name]())
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(7)
    torch.testing.assert_close(found, [RANDOM[name](), RANDOM[name]()], rtol=0, atol=0)


class Pausing(nn.Linear):
    """Stops in the middle of a pass, in a thread that has a `gate`."""

    def forward(self, x):
        if gate := getattr(threading.current_thread(), "gate", None):
            gate.reached.set()
            gate.wait()
        return super().forward(x)


def posterior_of(make_guide=BernoulliGuide):
    model = BayesianNetwork(nn.Sequential(nn.Linear(2, 8), nn.Tanh(), Pausing(8, 3)), num_data=4)
    posterior = Posterior(model, make_guide(model))
    posterior.predict(X, 2)
    return posterior


X, Y = torch.linspace(-1, 1, 8).view(4, 2), torch.arange(4) % 3


@contextmanager
def in_the_middle_of(work):
    thread = threading.Thread(target=work)
    thread.gate = threading.Event()
    thread.gate.reached = threading.Event()
    thread.start()
    try:
        assert thread.gate.reached.wait(60)
        yield
    finally:
        thread.gate.set()
        thread.join()


def test_other_models_work_while_one_is_in_the_middle_of_a_prediction():
    stuck, other = posterior_of(), posterior_of(MeanFieldGuide)
    gp, guide, x, y = gp_case("fvssgp")

    def work():
        quiet_fit(other.model, other.guide, (X, Y), epochs=1)
        quiet_fit(gp, guide, (x, y), epochs=1).sample(x, 2)
        return other.predict(X, 3).probs

    with ThreadPoolExecutor(1) as pool, in_the_middle_of(partial(stuck.predict, X, 3)):
        assert pool.submit(work).result(timeout=60).shape == (4, 3)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.parametrize("make_guide", [BernoulliGuide, MeanFieldGuide])
def test_a_worker_that_is_forked_during_a_prediction_predicts_the_same(make_guide):
    posterior, context = posterior_of(make_guide), multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()

    def answer():
        return [p.probs.tolist() for p in (posterior.predict(X, 3, seed=0), posterior.predict_at_mean(X))]

    def in_worker():
        torch.set_num_threads(1)  # as a DataLoader's workers do, since OpenMP's threads do not survive a fork
        sender.send(answer())

    worker = context.Process(target=in_worker, daemon=True)
    with in_the_middle_of(partial(posterior.predict, X, 5)):
        worker.start()
        assert receiver.poll(60)
    worker.join()
    torch.testing.assert_close(receiver.recv(), answer(), rtol=1e-5, atol=1e-6)


def test_a_network_without_checkpoints_leaves_torch_unpatched():
    posterior, before = posterior_of(), dict(vars(torch.utils.checkpoint))
    with in_the_middle_of(partial(posterior.predict, X, 3)):
        assert dict(vars(torch.utils.checkpoint)) == before


def test_another_threads_random_numbers_are_its_own_during_a_seeded_prediction():
    posterior, found = posterior_of(), []
    torch.manual_seed(1)
    with in_the_middle_of(lambda: found.append(posterior.predict(X, 3, seed=0).probs)):
        numbers = torch.rand(3)
    torch.manual_seed(1)
    assert torch.equal(numbers, torch.rand(3))
    assert torch.equal(found[0], posterior.predict(X, 3, seed=0).probs)


def test_a_cached_value_does_not_wait_for_that_of_another_object():
    class Slow:
        @cached_property
        def value(self):
            return Pausing(2, 1)(X)

    with ThreadPoolExecutor(1) as pool, in_the_middle_of(lambda: Slow().value):
        assert pool.submit(lambda: Slow().value).result(timeout=60).shape == (4, 1)
