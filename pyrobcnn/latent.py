"""The posterior over f at some rows: what every guide answers with, and every likelihood takes.

N counts the rows, T the draws, and P the components of a mixture.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pyrobcnn.seeding import Stream, derive, fresh_seed


@dataclass(frozen=True)
class Request:
    """What a guide is asked for.

    Attributes:
        num_samples: T. The default is the guide's own.
        joint_seed: If given, each draw is one function across the rows, which this seed alone decides.
        stream: Where the other draws come from. The default is the current one.
        approximation: "sampling" is the posterior itself. "moments" propagates means and variances through a
            network, and "mean" takes only its mean weights.
        subset: Which of the T draws are wanted now. The default is all of them.
        return_samples: Whether the draws themselves are wanted, and not only their marginals.
        set_size: If given, joint draws need only be joint within each set of so many consecutive rows. A
            set's draws must then be the same whichever other sets it comes with.
    """

    num_samples: int | None = None
    joint_seed: int | None = None
    stream: Stream | None = None
    approximation: Literal["sampling", "moments", "mean"] = "sampling"
    subset: range | None = None
    return_samples: bool = False
    set_size: int | None = None

    @property
    def joint(self) -> bool:
        """Whether each draw is one function across the rows."""
        return self.joint_seed is not None

    def made_joint(self) -> "Request":
        """The same request, with a `joint_seed` from its stream if it had none."""
        if self.joint:
            return self
        with self.stream or nullcontext():
            return replace(self, joint_seed=fresh_seed())

    def first_component(self) -> int:
        """Where whole functions start their turns through a mixture, so that even one draw is a fair one."""
        return derive(self.joint_seed or 0, "first component") % 2**30


class Group(NamedTuple):
    """The draws that a guide makes in one call."""

    indices: range
    total: int  # T
    joint: bool
    first_component: int = 0  # of a mixture of P, draw t comes from component (first_component + t) mod P
    set_size: int | None = None  # as in a `Request`


class Marginals(NamedTuple):
    """An equal mixture of P Gaussians for each value of f. A draw is a Gaussian with no variance."""

    mean: Tensor  # [P, N, ...]
    variance: Tensor | None = None
    noise: Tensor | None = None  # the noise's standard deviation, where the model infers one for each row


class Latent:
    """The posterior over f at N rows.

    Attributes:
        num_clusters: If it is given, draw t lies close to draw t + num_clusters, as draws of one network do
            in a mixture of networks. A likelihood may then sum up each cluster by its moments.
    """

    num_clusters: int | None = None

    def marginals(self) -> Iterator[Marginals]:
        """Each row's own distribution. The mixture comes a group at a time, so that none need be kept."""
        raise NotImplementedError

    def rsample(self, num_samples: int) -> Tensor:
        """Draws, [T, N, ...], each of them one function across the rows, and differentiable in x."""
        raise NotImplementedError

    def noise_of_draws(self, num_samples: int) -> Tensor | None:
        """The noise level that goes with each of those draws, where the model infers one for each row."""
        return None

    def with_draws(self, num_samples: int) -> tuple["Latent", Tensor]:
        """The same posterior, and draws of it. If the marginals are made of draws, it is those."""
        draws = torch.cat([group.mean for group in self.marginals()])
        return Points(draws, self.num_clusters), draws


@dataclass(frozen=True)
class Points(Latent):
    """Equally likely values of f, [P, N, ...], which are already at hand."""

    values: Tensor
    num_clusters: int | None = None

    def marginals(self) -> Iterator[Marginals]:
        yield Marginals(self.values)

    def rsample(self, num_samples: int) -> Tensor:
        return self.values[torch.arange(num_samples) % len(self.values)]


@dataclass(frozen=True)
class Draws(Latent):
    """A posterior that is known through its draws, which are made as they are needed.

    Attributes:
        draw: Makes a group of them, as [draws, N, ...].
        group_size: From a number of draws, and whether they are joint, how many to make at a time.
        request: With its `num_samples` filled in.
    """

    draw: Callable[[Group], Tensor]
    group_size: Callable[[int, bool], int]
    request: Request
    num_clusters: int | None = None

    def marginals(self) -> Iterator[Marginals]:
        return map(Marginals, self._groups(self.request, 0))

    def rsample(self, num_samples: int) -> Tensor:
        request = replace(self.request.made_joint(), num_samples=num_samples, subset=None)
        return torch.cat(list(self._groups(request, request.first_component())))

    def _groups(self, request: Request, first_component: int) -> Iterator[Tensor]:
        assert request.num_samples is not None
        wanted = request.subset or range(request.num_samples)
        size = self.group_size(len(wanted), request.joint)
        for start in range(0, len(wanted), size):
            indices = wanted[start : start + size]
            stream = request.stream
            if request.joint_seed is not None:
                stream = Stream(derive(request.joint_seed, indices.start), portable=True)
            with stream or nullcontext():
                f = self.draw(
                    Group(indices, request.num_samples, request.joint, first_component, request.set_size)
                )
            yield f


@dataclass(frozen=True)
class Gaussians(Latent):
    """A posterior whose marginals have a closed form.

    Attributes:
        closed_form: Works them out.
        draws: The same posterior, for whole functions.
        noise: Each component's noise level at each row, [P, N, D], if the model infers that.
    """

    closed_form: Callable[[], Marginals]
    draws: Draws
    noise: Tensor | None = None

    def noise_of_draws(self, num_samples: int) -> Tensor | None:
        if self.noise is None:
            return None
        components = self.draws.request.first_component() + torch.arange(num_samples)
        return self.noise[components % len(self.noise)]

    def marginals(self) -> Iterator[Marginals]:
        yield self.closed_form()

    def rsample(self, num_samples: int) -> Tensor:
        return self.draws.rsample(num_samples)

    def with_draws(self, num_samples: int) -> tuple[Latent, Tensor]:
        return self, self.rsample(num_samples)
