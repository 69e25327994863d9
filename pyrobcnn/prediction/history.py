"""The record of a training run."""

from dataclasses import dataclass, field


@dataclass
class History:
    """One entry an epoch. The losses are in nats per training row, averaged over the epoch's steps."""

    nll: list[float] = field(default_factory=list)  # −E[log-likelihood]
    kl: list[float] = field(default_factory=list)
    validation_nll: list[float] = field(default_factory=list)  # of the predictive distribution
    seconds: list[float] = field(default_factory=list)  # spent on training steps so far

    @property
    def loss(self) -> list[float]:
        """The negative ELBO."""
        return [nll + kl for nll, kl in zip(self.nll, self.kl, strict=True)]

    @property
    def best_epoch(self) -> int | None:
        """The index of the lowest validation loss."""
        return min(range(len(self.validation_nll)), key=self.validation_nll.__getitem__, default=None)
