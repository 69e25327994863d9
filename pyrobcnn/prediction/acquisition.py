"""Active learning: which unlabelled rows would teach a classifier most."""

import torch
from torch import Tensor

from pyrobcnn import checks, rows
from pyrobcnn.latent import Request
from pyrobcnn.likelihoods.class_prediction import entropy
from pyrobcnn.prediction.blocks import Job
from pyrobcnn.prediction.predictor import Predictor
from pyrobcnn.prediction.raw import Raw
from pyrobcnn.seeding import Stream, derive, fresh_seed

_MOST_LABELLINGS = 1000  # of the chosen rows, beyond which they are sampled
_VALUES_AT_ONCE = 2**22


@torch.no_grad()
def acquire(
    posterior: Predictor,
    pool: Raw,
    count: int,
    *,
    method: str = "batchbald",
    num_samples: int | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Tensor:
    """The positions in `pool` of the `count` rows to label next, best first.

    Args:
        posterior: A classifier's posterior or ensemble.
        pool: Unlabelled rows, in any form that `predict` takes.
        count: How many to pick.
        method: "bald" takes the rows of highest mutual information, which are often alike. "batchbald"
            (Kirsch, van Amersfoort and Gal) picks each for what it adds to those before it.
        num_samples: The draws, 100 by default. T draws can tell BatchBALD at most log T nats, so keep
            `count` to about ten.
        seed: Repeats the choice.
        progress: Show a bar if the work takes more than a few seconds.
    """
    checks.count("count", count)
    checks.choice("method", method, ("bald", "batchbald"))
    checks.optional_counts(num_samples=num_samples)
    seed = fresh_seed() if seed is None else seed
    request = Request(num_samples, seed if method == "batchbald" else None, Stream(seed))
    with posterior._jobs(pool, Job(request, posterior.calibration), "acquire", progress) as jobs:
        parts = [posterior._class_draws(posterior._completed(block), job) for block, job in jobs]
    probs = torch.cat([own for own, _ in parts], 1)
    shares = parts[0][1]
    if count > probs.shape[1]:
        raise ValueError(f"The pool has {probs.shape[1]:,} rows, so {count:,} cannot be picked from it.")
    if (probs == probs[0]).all():
        raise ValueError("All the draws agree, so no row is better than another. Use a Bayesian guide.")
    if method == "bald":
        mutual_information = entropy(probs.movedim(0, -1) @ shares) - shares @ entropy(probs)
        return mutual_information.topk(count).indices.cpu()
    with Stream(derive(seed, "labels")):
        return batch_bald(probs, shares, count)


def batch_bald(probs: Tensor, shares: Tensor, count: int) -> Tensor:
    """Greedily maximise the information that the batch's labels hold about the draw.

    A row adds H(y | the chosen labels) − E H(y | the draw). `probs` is [T, N, C].
    """
    num_draws, num_rows, num_classes = probs.shape
    noise = shares @ entropy(probs)
    chosen: list[int] = []
    # For each labelling of the chosen rows: its probability, and the draws' shares once it is known.
    chances = shares.new_ones(1)
    beliefs = shares[None]
    for _ in range(count):
        pieces = rows.slices(num_rows, max(1, _VALUES_AT_ONCE // (len(beliefs) * num_classes)))
        doubt = [chances @ entropy(torch.einsum("mt,tnc->mnc", beliefs, probs[:, some])) for some in pieces]
        gains = torch.cat(doubt) - noise
        gains[chosen] = -torch.inf
        chosen.append(int(gains.argmax()))

        joint = (chances[:, None, None] * beliefs[:, None] * probs[:, chosen[-1]].T).reshape(-1, num_draws)
        chances = joint.sum(1)
        beliefs = joint / chances[:, None].clamp_min(torch.finfo(joint.dtype).tiny)
        if len(chances) > _MOST_LABELLINGS:
            kept, times = chances.multinomial(_MOST_LABELLINGS, replacement=True).unique(return_counts=True)
            chances = times.to(chances) / _MOST_LABELLINGS
            beliefs = beliefs[kept]
    return torch.tensor(chosen)
