"""Classification as regression (Milios and others, 2018), as in GPyTorch's Dirichlet likelihood."""

from torch import Tensor, nn

_PRIOR_COUNT = 0.01  # of each class, to which a row's label adds 1


def as_regression(labels: Tensor, num_classes: int) -> tuple[Tensor, Tensor]:
    """Turn labels into noisy observations of the logits.

    A label is read as a Dirichlet distribution over the probabilities. That is a normalised set of Gamma
    variables, and each of those is matched by a log-normal.

    Args:
        labels: The class of each row, [N].
        num_classes: C.

    Returns:
        The targets and the variances of their noise, each [N, C].
    """
    counts = _PRIOR_COUNT + nn.functional.one_hot(labels.flatten().long(), num_classes).to(labels)
    variances = (1 / counts + 1).log()
    return counts.log() - variances / 2, variances
