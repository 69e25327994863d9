"""Learning the particles of every series, with what the series share and with their outliers and shifts."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import Normal

from pyrobcnn.guides.importance import adapted_bank, empirical_prior, systematic_resample
from pyrobcnn.models.series import kalman, prior
from pyrobcnn.models.series.comovement import find_loadings
from pyrobcnn.models.series.events import as_random_walk, events_to_come, mark_events
from pyrobcnn.models.series.evidence import MOST_ROWS, Evidence, evidence
from pyrobcnn.models.series.model import SeriesGP
from pyrobcnn.models.series.panel import Batch, chunks
from pyrobcnn.models.series.population import usual_steps
from pyrobcnn.models.series.state_space import Particles, Sets, StateSpace
from pyrobcnn.seeding import Stream, derive

NUM_PARTICLES = 32
_TEACHERS = 192  # series to which the bank is adapted, and from which the young ones' prior is learned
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
        if not teachers.any():  # then the young first teach each other
            teachers = own & (space.panel.total(space.panel.is_seen) > 0)
        learner.learn(np.flatnonzero(teachers), np.flatnonzero(own & is_young), censored=kind)
    learner.finish()
    return learner.particles


class _Learner:
    """Holds what is learned so far. The draws are made on the CPU, whatever the model's device."""

    def __init__(self, model: SeriesGP, seed: int, advance: Callable[[float], object]) -> None:
        self.model = model
        self.device = model.anchor.device
        self.advance = advance
        self.stream = Stream(derive(seed, "particles"))
        shape = (len(self.space.panel.lengths), NUM_PARTICLES)
        bank = torch.zeros(0, self.space.population.hyper.shape[-1], dtype=torch.float64)
        scale = torch.ones(shape, dtype=torch.float64)
        self.particles = Particles(bank, torch.zeros(shape).int(), scale, torch.zeros(shape).byte())
        self.innovations = np.zeros(len(self.space.panel.y))
        self.bank = bank  # of the kind of series that is being learned
        self.log_proposal = torch.zeros(0)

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
                changed = teachers
            advance = self.advance if search == 0 else float
            scored = self._adapt(teachers, censored, advance) if is_stale else teachers[:0]
            self._choose(self._evidence(np.setdiff1d(changed, scored), self.bank), advance)
            changed = self._examine(changed, seeks_events=not censored and search < _SEARCHES)
            if not len(changed):
                break
            self.model.space = replace(self.space, scales=self.model.scales_of(self.space.panel))
            is_stale = len(changed) > len(teachers) / 4 or len(teachers) <= 16
        if len(young):
            self._lend(teachers, young, censored)
            are_counted = np.isin(teachers, young).any()
            self._choose(self._evidence(young, self.bank), float if are_counted else self.advance)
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

    def _adapt(self, teachers: NDArray, censored: bool, advance: Callable[[float], object]) -> NDArray:
        """Grow a bank towards the posteriors of some of the series, and learn a prior for the young.

        Returns:
            Those series, whose particles it has drawn.
        """
        space = self.space
        population = space.population
        loc, scale = torch.from_numpy(population.hyper[int(censored), 0])
        some = _spread_over(teachers, _TEACHERS // (4 if censored else 1))
        some = some[np.argsort(-space.panel.lengths[some].clip(max=MOST_ROWS), kind="stable")]
        rounds: list[Evidence] = []

        def log_likelihood(points: Tensor) -> Tensor:
            if not len(some):
                return torch.zeros(1, len(points), dtype=torch.float64)
            parts = [found for _, found in self._evidence(some, loc + scale * points)]
            rounds.append(Evidence(*map(torch.cat, zip(*parts, strict=True))))
            return rounds[-1].log_evidence.logsumexp(1)

        work = space.panel.lengths[teachers].clip(max=MOST_ROWS).sum() * space.num_states**2
        most_rounds = int(np.clip(_WORK // max(work, 1), _LEAST_ROUNDS, _MOST_ROUNDS))
        bank = adapted_bank(log_likelihood, len(loc), _LEAST_ROUNDS, most_rounds, self.stream)
        self.bank = loc + scale * bank.points
        self.log_proposal = bank.log_proposal
        if len(some):
            every = torch.cat([found.log_evidence for found in rounds], 2)
            own_loc, own_scale = empirical_prior(bank, every.logsumexp(1), _PRIOR_WEIGHT)
            population.hyper[int(censored), 1] = (loc + scale * own_loc).numpy(), (scale * own_scale).numpy()
            shares = (every + bank.log_ratios()).logsumexp(2).softmax(1).sum(0).numpy()
            warps = shares + _PRIOR_WEIGHT * population.warps[int(censored), 0]
            population.warps[int(censored), 1] = warps / warps.sum()
            squares = torch.cat([found.squares for found in rounds], 2)
            self._choose([(some, Evidence(every, squares, rounds[0].degrees))], advance)
        return some

    def _log_prior(self, series: NDArray) -> Tensor:
        """Of each warp and each point of the bank, over its proposal, [series, W, B], less a constant."""
        population = self.space.population
        kind = int(self.space.scales.is_censored[series[0]])
        loc, scale = torch.from_numpy(population.hyper[kind]).unbind(1)
        log_ratios = Normal(loc[:, None], scale[:, None]).log_prob(self.bank).sum(2) - self.log_proposal
        by_age = torch.from_numpy(population.warps[kind]).log()[..., None] + log_ratios[:, None]
        return by_age[population.is_young[series].astype(int)]

    def _evidence(self, series: NDArray, bank: Tensor) -> Iterator[tuple[NDArray, Evidence]]:
        """Of a chunk of the series at a time, the longest first."""
        lengths = self.space.panel.lengths[series].clip(max=MOST_ROWS)
        for some in chunks(lengths, _SCORED_SERIES, _SCORED_ROWS):
            log_evidence, squares, degrees = evidence(self.space, series[some], bank.to(self.device))
            log_evidence = log_evidence.cpu().nan_to_num(-1e12, -1e12, -1e12)
            yield series[some], Evidence(log_evidence, squares.cpu(), degrees.cpu())

    def _choose(self, scored: Iterable[tuple[NDArray, Evidence]], advance: Callable[[float], object]) -> None:
        """Resample the bank for each series, and draw its scales from their conjugate posterior."""
        particles = self.particles
        for some, (log_evidence, squares, degrees) in scored:
            with self.stream:
                chosen = systematic_resample((log_evidence + self._log_prior(some)).flatten(1), NUM_PARTICLES)
            # The particles are in random order, so evenly spaced quantiles of the scale suit any of them.
            distinct, positions = degrees.unique(return_inverse=True)
            levels = (np.arange(NUM_PARTICLES) + 0.5) / NUM_PARTICLES
            quantiles = torch.from_numpy(scipy.stats.chi2.ppf(levels, distinct.numpy()[:, None]))
            with self.stream:
                chi_squared = quantiles[positions].gather(1, torch.rand(chosen.shape).argsort(1))
            particles.positions[some] = (len(particles.bank) + chosen % len(self.bank)).int()
            particles.warp[some] = (chosen // len(self.bank)).byte()
            particles.scale[some] = (squares.flatten(1).gather(1, chosen) / chi_squared).sqrt()
            advance(len(some))

    def _typical(self, series: NDArray) -> Iterator[tuple[Batch, Sets]]:
        """Batches of those series, each with one of its particles."""
        space = self.space
        bank, *own = self.particles
        typical = Particles(torch.cat([bank, self.bank]), *(values[:, :1] for values in own))
        for some in space.groups(series, space.panel.lengths[series], 1, self.device):
            yield space.panel.batch(series[some], space.columns.time), typical.of(series[some], self.device)

    def _residuals(self, batch: Batch, sets: Sets) -> NDArray:
        """The innovations, and the z-scores of outliers and of shifts, [3, N, L]."""
        system = self.space.system(batch, sets)
        smoothed = kalman.smoothed(system.dynamics, system.gaussian())
        return torch.stack(smoothed[2:])[..., 0, 0].cpu().numpy()

    def _examine(self, series: NDArray, *, seeks_events: bool) -> NDArray:
        """Record those series' innovations, and mark their events. Returns the series that have new ones."""
        changed = [series[:0]]
        for batch, sets in self._typical(series):
            fitted = self._residuals(batch, sets)
            is_real = batch.rows >= 0
            self.innovations[batch.rows[is_real]] = fitted[0][is_real]
            if seeks_events:
                walking = self._residuals(batch, sets._replace(hyper=as_random_walk(sets.hyper)))
                _, outlier, shift = np.stack([fitted, walking], -1)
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
            # Scales differ far more than an inverse gamma allows, so each series pulls the guess its way.
            count = (self.space.panel.total(self.space.panel.is_seen)[young] - 1).clip(0)
            own = usual_steps(self.space.panel, self.space.scales)[young].clip(guess / 30)
            population.scale[young, 0] = _YOUNG_DEGREES
            population.scale[young, 1] = guess * (own / guess) ** (count / (count + _YOUNG_DEGREES))
        states = []
        for batch, sets in self._typical(_spread_over(teachers, _TEACHERS)):
            system = self.space.system(batch, sets)
            state = kalman.last_state(system.dynamics, system.gaussian())
            states.append((sets.scale * state.mean[:, :, 0, 0]).cpu())
        if states and not population.is_young[teachers].any():
            pattern = torch.cat(states).sum(0).numpy() / (sum(map(len, states)) + 0.5)
            pattern[: prior.NUM_TREND_STATES] = 0
            population.pattern[int(censored)] = pattern


def _spread_over(series: NDArray, most: int) -> NDArray:
    return series[np.linspace(0, len(series) - 1, min(len(series), most)).astype(int)]
