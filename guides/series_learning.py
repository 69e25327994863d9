"""Learning the particles of every series, with the prior that they share and each one's outliers and shifts."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyrobcnn.guides.importance import adapted_bank, empirical_prior, systematic_resample
from pyrobcnn.models.series import kalman, prior
from pyrobcnn.models.series.comovement import find_loadings
from pyrobcnn.models.series.events import events_to_come, mark_events
from pyrobcnn.models.series.evidence import Evidence, evidence
from pyrobcnn.models.series.model import SeriesGP
from pyrobcnn.models.series.panel import Batch, chunks
from pyrobcnn.models.series.population import usual_steps
from pyrobcnn.models.series.state_space import Particles, StateSpace, System
from pyrobcnn.seeding import Stream, derive

NUM_PARTICLES = 32
_TEACHERS = 192  # series to which the bank is adapted, and from which the prior is learned
_PRIOR_WEIGHT = 10.0  # series that the default prior counts for
_LEAST_ROUNDS = 4
_MOST_ROUNDS = 12
_WORK = 20_000_000  # rows × states² × rounds, beyond which the bank stops growing
_SCORED_SERIES = 1024  # at a time
_SCORED_ROWS = 2**17
_SEARCHES = 4  # for events, which can hide each other
_YOUNG_DEGREES = 3.0


def learn(model: SeriesGP, seed: int, advance: Callable[[float], object]) -> Particles:
    """Draw the particles of a model that has its rows, and fill in its population and its events.

    Args:
        model: It is changed in place.
        seed: Repeats the result.
        advance: Told how many more series are done.
    """
    learner = _Learner(model, seed, advance)
    space = model.space
    is_young = space.population.is_young
    for kind in (False, True):
        own = space.scales.is_censored == kind
        teachers = own & ~is_young
        if not teachers.any():  # then the young teach each other, unless only the stand-in is left
            teachers = own & (space.panel.total(space.panel.is_seen) > 0)
        learner.learn(np.flatnonzero(teachers), np.flatnonzero(own & ~teachers), censored=kind)
    learner.finish()
    return learner.particles


class _Learner:
    """Holds what is learned so far. Draws are made on the CPU, and the filter runs on the model's device."""

    def __init__(self, model: SeriesGP, seed: int, advance: Callable[[float], object]) -> None:
        self.model = model
        self.device = model.anchor.device
        self.advance = advance
        self.stream = Stream(derive(seed, "particles"))
        shape = (len(self.space.panel.lengths), NUM_PARTICLES)
        bank = torch.zeros(0, self.space.population.hyper.shape[2], dtype=torch.float64)
        scale = torch.ones(shape, dtype=torch.float64)
        self.particles = Particles(bank, torch.zeros(shape).int(), scale, torch.zeros(shape).byte())
        self.innovations = np.zeros(len(self.space.panel.y))
        self.bank = bank  # of the kind of series that is being learned
        self.log_prior = torch.zeros(0)  # over its proposal, for each warp and each point of that bank

    @property
    def space(self) -> StateSpace:
        return self.model.space

    def learn(self, teachers: NDArray, young: NDArray, *, censored: bool) -> None:
        """Learn the series of one kind: first the longer ones, and then those that borrow from them."""
        if not len(teachers) and not len(young):
            return
        changed = teachers
        is_stale = True
        for search in range(_SEARCHES + 1):
            if is_stale:
                self._adapt(teachers, censored)
                changed = teachers
            self._choose(changed, self.advance if search == 0 else float)
            changed = self._examine(changed, seeks_events=not censored and search < _SEARCHES)
            if not len(changed):
                break
            self.model.space = replace(self.space, scales=self.model.scales_of(self.space.panel))
            is_stale = len(changed) > len(teachers) / 4 or len(teachers) <= 16
        if len(young):
            self._lend(teachers, young, censored)
            self._choose(young, self.advance)
        self.particles = self.particles._replace(bank=torch.cat([self.particles.bank, self.bank]))

    def finish(self) -> None:
        """Work out what the series' pasts say of their joint future."""
        panel = self.space.panel
        population = self.space.population
        everyone = np.arange(len(panel.lengths))
        spans = -self.space.ahead(panel.x[panel.starts[:-1]], everyone)
        warps = self.particles.warp.long().mode(1).values.numpy()
        population.outliers, population.shifts = events_to_come(panel, self.space.scales, spans, warps)
        used = np.flatnonzero(self.innovations)
        times = self.space.structure.clock.steps(panel.x[used, self.space.columns.time])
        loadings = find_loadings(times, panel.owners[used], self.innovations[used], len(everyone))
        population.slow_loadings, population.fast_loadings = loadings

    def _adapt(self, teachers: NDArray, censored: bool) -> None:
        """Grow a bank towards the posteriors of some of the series, and learn their prior from it."""
        space = self.space
        population = space.population
        loc, scale = prior.default_prior(space.structure, float(population.span), censored=censored)
        some = _spread_over(teachers, _TEACHERS // (4 if censored else 1))
        scores = []

        def log_likelihood(points: Tensor) -> Tensor:
            if not len(some):
                return torch.zeros(1, len(points), dtype=torch.float64)
            parts = [found.log_evidence for _, found in self._evidence(some, loc + scale * points)]
            scores.append(torch.cat(parts))
            return scores[-1].logsumexp(1)

        work = space.panel.lengths[teachers].clip(max=1000).sum() * space.num_states**2
        most_rounds = int(np.clip(_WORK // max(work, 1), _LEAST_ROUNDS, _MOST_ROUNDS))
        bank = adapted_bank(log_likelihood, len(loc), _LEAST_ROUNDS, most_rounds, self.stream)
        log_warps = torch.zeros(population.warps.shape[1], dtype=torch.float64)
        log_ratios = bank.log_ratios()
        if len(some) > 1:
            every = torch.cat(scores, 2)
            own_loc, own_scale = empirical_prior(bank, every.logsumexp(1), _PRIOR_WEIGHT)
            log_ratios = bank.log_ratios(own_loc, own_scale)
            population.hyper[int(censored)] = torch.stack([loc + scale * own_loc, scale * own_scale]).numpy()
            shares = (every + log_ratios).logsumexp(2).softmax(1).sum(0) + _PRIOR_WEIGHT / len(log_warps)
            log_warps = (shares / shares.sum()).log()
        population.warps[int(censored)] = log_warps.softmax(0).numpy()
        self.bank = loc + scale * bank.points
        self.log_prior = log_warps[:, None] + log_ratios

    def _evidence(self, series: NDArray, bank: Tensor) -> Iterator[tuple[NDArray, Evidence]]:
        lengths = self.space.panel.lengths[series].clip(max=1000)
        for some in chunks(lengths, _SCORED_SERIES, _SCORED_ROWS):
            log_evidence, squares, degrees = evidence(self.space, series[some], bank.to(self.device))
            log_evidence = log_evidence.cpu().nan_to_num(-1e12, -1e12, -1e12)
            yield series[some], Evidence(log_evidence, squares.cpu(), degrees.cpu())

    def _choose(self, series: NDArray, advance: Callable[[float], object]) -> None:
        """Resample the bank for each series, and draw its scales from their conjugate posterior."""
        particles = self.particles
        for some, (log_evidence, squares, degrees) in self._evidence(series, self.bank):
            with self.stream:
                chosen = systematic_resample((log_evidence + self.log_prior).flatten(1), NUM_PARTICLES)
            # The particles are in random order, so evenly spaced quantiles of the scale suit any of them.
            distinct, positions = degrees.unique(return_inverse=True)
            levels = (np.arange(NUM_PARTICLES) + 0.5) / NUM_PARTICLES
            chi_squared = torch.from_numpy(2 * scipy.special.gammaincinv(distinct.numpy()[:, None] / 2, levels))
            with self.stream:
                chi_squared = chi_squared[positions].gather(1, torch.rand(chosen.shape).argsort(1))
            particles.positions[some] = (len(particles.bank) + chosen % len(self.bank)).int()
            particles.warp[some] = (chosen // len(self.bank)).byte()
            particles.scale[some] = (squares.flatten(1).gather(1, chosen) / chi_squared).sqrt()
            advance(len(some))

    def _typical_systems(self, series: NDArray) -> Iterator[tuple[Batch, Tensor, System]]:
        """Batches of those series, each under one particle, with its scale."""
        space = self.space
        bank, *own = self.particles
        typical = Particles(torch.cat([bank, self.bank]), *(values[:, :1] for values in own))
        for some in space.groups(series, space.panel.lengths[series], 1, self.device):
            batch = space.panel.batch(series[some], space.columns.time)
            sets = typical.of(series[some], self.device)
            yield batch, sets.scale, space.system(batch, sets)

    def _examine(self, series: NDArray, *, seeks_events: bool) -> NDArray:
        """Record those series' innovations, and mark their events. Returns the series that have new ones."""
        changed = [series[:0]]
        for batch, _, (dynamics, observations, _, _) in self._typical_systems(series):
            smoothed = kalman.smoothed(dynamics, observations)
            innovations, outlier, shift = (values[:, :, 0, 0].cpu().numpy() for values in smoothed[2:])
            is_real = batch.rows >= 0
            self.innovations[batch.rows[is_real]] = innovations[is_real]
            if seeks_events:
                changed.append(batch.series[mark_events(self.space.panel, batch, outlier, shift)])
        return np.sort(np.concatenate(changed))

    def _lend(self, teachers: NDArray, young: NDArray, censored: bool) -> None:
        """Give the young series the mean pattern of the others, and a prior for their scale."""
        population = self.space.population
        if not censored:
            guess = 0.5
            if len(teachers):
                hyper = self.bank[self.particles.positions[teachers, 0].long() - len(self.particles.bank)]
                steps = self.particles.scale[teachers, 0] * prior.step_variance(hyper).sqrt()
                guess = float(steps.quantile(0.75))
            # Series differ far more in their scales than an inverse gamma allows, so each pulls the guess its way.
            count = (self.space.panel.total(self.space.panel.is_seen)[young] - 1).clip(0)
            own = usual_steps(self.space.panel, self.space.scales)[young].clip(guess / 30)
            population.scale[young, 0] = _YOUNG_DEGREES
            population.scale[young, 1] = guess * (own / guess) ** (count / (count + _YOUNG_DEGREES))
        states = [
            (scale * kalman.last_state(dynamics, observations).mean[:, :, 0, 0]).cpu()
            for _, scale, (dynamics, observations, _, _) in self._typical_systems(_spread_over(teachers, _TEACHERS))
        ]
        if states and not population.is_young[teachers].any():
            pattern = torch.cat(states).sum(0) / (sum(map(len, states)) + 0.5)
            population.pattern[int(censored), prior.NUM_TREND_STATES :] = pattern[prior.NUM_TREND_STATES :].numpy()


def _spread_over(series: NDArray, most: int) -> NDArray:
    return series[np.linspace(0, len(series) - 1, min(len(series), most)).astype(int)]
