"""From draws of logits to a prediction through sums, so that no draw has to be kept."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np
import scipy
import torch
from torch import Tensor

from pyrobcnn.latent import Latent, Points
from pyrobcnn.likelihoods.calibration import TEMPERATURE, HeldOut
from pyrobcnn.likelihoods.class_prediction import ClassPrediction, DensePrediction, LabelPrediction, entropy
from pyrobcnn.likelihoods.doubt import tempered
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.likelihoods.summary import Redraw, Summary

_FIRST_ROUND = 6  # draws before a row may stop early
_STANDARD_ERRORS = 5.0


@dataclass
class ClassSummary(Summary):
    """Averages the class probabilities of the draws, at one temperature."""

    logits: Callable[[Tensor], Tensor]  # from rows of f to their logits, with the classes last
    temperature: float
    dtype: torch.dtype
    class_dim: int | None = 1  # where `probs` has its classes. None keeps only the probability of a yes
    ignore_index: int | None = None

    def describe(self, f: Tensor) -> str:
        prediction = self._prediction(self._sums(Points(f[None])))
        return f"probabilities of shape {list(prediction.probs.shape[1:])}"

    def predict(self, latent: Latent) -> Prediction:
        return self._prediction(self._sums(latent))

    def predict_adaptively(self, redraw: Redraw, rows: Tensor, most_draws: int) -> Prediction:
        """Draw in rounds that double, for only the rows whose label is still in doubt."""
        done = min(_FIRST_ROUND, most_draws)
        sums = torch.cat([self.at(some)._sums(latent) for some, latent in redraw(rows, range(done))])
        while done < most_draws:
            rows = rows[~_settled(sums[rows], done)]
            if not len(rows):
                break
            more = range(done, min(2 * done, most_draws))
            further = torch.cat([self.at(some)._sums(latent) for some, latent in redraw(rows, more)])
            sums = sums.index_add(0, rows, further)
            done = more.stop
        return self._prediction(sums, _shortfall(sums, most_draws))

    def sample(self, latent: Latent, num_samples: int, *, noise: bool) -> Tensor:
        """Draw labels, or without `noise` their probabilities, laid out as a prediction's are."""
        probs = self._logits(latent.rsample(num_samples)).softmax(-1)
        if noise:
            return torch.multinomial(probs.flatten(0, -2), 1).view(probs.shape[:-1])
        if self.class_dim is None:
            return probs[..., 1]
        return probs.movedim(-1, 2) if self.class_dim == 1 else probs

    def class_probs(self, latent: Latent) -> Tensor:
        logits = torch.cat([self._logits(group.mean) for group in latent.marginals()])
        if logits.ndim > 3:
            raise ValueError(
                "This needs one class for each row. Rank the rows by `mutual_information`, summed."
            )
        return logits.softmax(-1)

    def held_out(self, latent: Latent, y: Tensor) -> HeldOut:
        """Score a grid of temperatures as the draws pass, and interpolate between them."""
        grid = TEMPERATURE.grid()
        table = torch.tensor(-math.inf, device=y.device)
        count = 0
        for f, _, _ in latent.marginals():
            logits = self._logits(f).flatten(1, -2)
            labels = y.flatten().long()
            if self.ignore_index is not None:
                counted = labels != self.ignore_index
                logits = logits[:, counted]
                labels = labels[counted]
            gaps = logits - logits.gather(2, labels.expand(len(f), -1)[..., None])
            terms = torch.stack([(-(gaps / math.exp(s)).logsumexp(2)).logsumexp(0) for s in grid])
            table = torch.logaddexp(table, terms.double())
            count = count + len(f)
        log_probs = table - math.log(count)
        spline = scipy.interpolate.CubicSpline(grid, np.eye(len(grid)))
        return HeldOut(lambda factor: log_probs.new_tensor(spline(math.log(factor))) @ log_probs, TEMPERATURE)

    def _logits(self, f: Tensor) -> Tensor:
        logits = self.logits(f.flatten(0, 1)).unflatten(0, f.shape[:2]) / self.temperature
        if self.doubt is None or self.doubt.class_shares is None:
            return logits
        return tempered(logits, self.doubt.class_shares, self.doubt.factor[:, None])

    def _sums(self, latent: Latent) -> Tensor:
        """Side by side, the sums of the probabilities, their squares, their entropy, and 1."""

        def of_chunk(f: Tensor) -> Tensor:
            # Over a last dimension of under 16 classes, a CPU's softmax is ten times slower.
            probs = self._logits(f).movedim(-1, 0).softmax(0).movedim(0, -1)
            doubt = entropy(probs).sum(0)[..., None]
            count = torch.full_like(doubt, len(f))
            return torch.cat([probs.sum(0), probs.square().sum(0), doubt, count], -1).double()

        return reduce(torch.add, (of_chunk(group.mean) for group in latent.marginals()))

    def _prediction(self, sums: Tensor, shortfall: Tensor | None = None) -> ClassPrediction:
        means = sums[..., :-1] / sums[..., -1:]
        probs = means[..., : means.shape[-1] // 2]
        total = entropy(probs)
        information = (total - means[..., -1]).clamp_min(0)
        if shortfall is not None:
            information = torch.minimum(information + shortfall, total)
        if self.doubt is not None:
            information = torch.lerp(information, total, self.doubt.shares.sum(1))
        doubts = {
            "entropy": total.to(self.dtype),
            "mutual_information": information.to(self.dtype),
            "num_samples": sums.flatten(1)[:, -1].detach().long(),
        }
        if self.class_dim is None:
            return LabelPrediction(probs=probs[..., 1].to(self.dtype), **doubts)
        probs = probs.movedim(-1, self.class_dim).to(self.dtype).contiguous()
        if probs.ndim == 2 and self.ignore_index is None:
            return ClassPrediction(probs=probs, **doubts)
        class_dim = self.class_dim
        return DensePrediction(probs=probs, class_dim=class_dim, ignore_index=self.ignore_index, **doubts)


def _settled(sums: Tensor, count: int) -> Tensor:
    """Whether the top two classes lie several standard errors apart, everywhere in each row."""
    probs, squares = (sums[..., :-2] / count).chunk(2, dim=-1)
    top, classes = probs.topk(2, dim=-1)
    # The sum of the two spreads bounds the spread of the gap, however they correlate.
    spread = (squares.gather(-1, classes) - top**2).clamp_min(0).sqrt().sum(-1)
    apart = top[..., 0] - top[..., 1] >= _STANDARD_ERRORS * spread / (count - 1) ** 0.5
    return apart.reshape(len(sums), -1).all(1)


def _shortfall(sums: Tensor, most_draws: int) -> Tensor:
    """How much more mutual information each row would show after `most_draws`, by the jackknife.

    Entropy is concave, so that of a mean of n draws is too low, by a term in 1/n. The jackknife needs each
    draw, but only sums are kept. So a class's probability is taken to be equal in k draws and 0 in the rest,
    with k such that both of its sums are right. That is exact if each draw is sure of its label, and
    right to second order if the draws are close together.
    """
    n = sums[..., -1:]
    total, squares = sums[..., :-2].chunk(2, dim=-1)
    k = total.square() / squares.clamp_min(1e-60)
    bias = total / n * (_left_out(k) - _left_out(n))
    return (bias.clamp_min(0) * (1 - n / most_draws)).sum(-1)


def _left_out(count: Tensor) -> Tensor:
    """(count − 1) log(1 − 1/count), which falls from 0 at a count of 1 towards −1."""
    others = (count - 1).clamp_min(1e-12)
    return -others * others.reciprocal().log1p()
