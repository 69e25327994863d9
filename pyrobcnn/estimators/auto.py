"""`method="auto"`: a few candidates that suit the table's size, judged by held-out likelihood."""

from dataclasses import replace
from typing import NamedTuple

from pyrobcnn.estimators.methods import GP_METHODS
from pyrobcnn.estimators.tabular import TableTask, train
from pyrobcnn.inference.fit import fit
from pyrobcnn.inference.posterior import Posterior

_FEWEST_TO_CHOOSE = 300  # with fewer rows, a held-out score is mostly luck
_MOST_FOR_EXACT = 4000


class Choice(NamedTuple):
    method: str
    posterior: Posterior
    scores: dict[str, float]  # each candidate's mean held-out log-likelihood
    reason: str


def candidates(task: TableTask) -> list[str]:
    """The first is the favourite."""
    if task.num_classes is not None:
        return ["bernoulli", "meanfield"]
    return ["exact" if len(task.x) <= _MOST_FOR_EXACT else "fvssgp", "concrete"]


def choose(task: TableTask) -> Choice:
    favourite, rival = candidates(task)
    if len(task.x) < _FEWEST_TO_CHOOSE:
        reason = f"{len(task.x)} rows are too few to compare methods on"
        return Choice(favourite, train(favourite, task), {}, reason)

    task = replace(task, noise="input")
    kept, held = task.split()  # the same rows that a network holds out for itself
    without_held = replace(task, x=task.x[kept], y=task.y[kept])
    trained = {m: train(m, without_held if m in GP_METHODS else task) for m in (favourite, rival)}
    log_probs = {
        m: p.predict(task.x[held], seed=task.seed).log_prob(task.y[held]) for m, p in trained.items()
    }
    lead = log_probs[rival] - log_probs[favourite]
    method = rival if lead.mean() > lead.std() / len(held) ** 0.5 else favourite

    scores = {m: values.mean().item() for m, values in log_probs.items()}
    reason = "held-out log-likelihood was " + " and ".join(
        f"{score:.3f} for {m}" for m, score in scores.items()
    )
    if method == favourite and lead.mean() > 0:
        reason += ", which is within a standard error"
    elif method == rival and task.num_classes is None:
        reason += ", a network with input-dependent noise"
    return Choice(method, _on_all_rows(method, trained[method], task), scores, reason)


def _on_all_rows(method: str, posterior: Posterior, task: TableTask) -> Posterior:
    """A GP carries on briefly with the held-out rows too. A network needs them for its calibration."""
    if method not in GP_METHODS:
        return posterior
    epochs = max(1, len(posterior.history.nll) // 5)
    rate = 0.01 if method == "fvssgp" else None
    return fit(
        posterior.model, posterior.guide, (task.x, task.y), epochs=epochs, lr=rate, **task.fit_options()
    )
