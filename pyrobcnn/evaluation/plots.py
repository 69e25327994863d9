"""Plots. Each draws on a matplotlib axis and returns it.

N counts the rows, and D a row's targets.
"""

import math
from collections.abc import Sequence
from functools import partial
from statistics import NormalDist

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray
from sklearn.metrics import precision_recall_curve
from torch import Tensor
from torch.utils.data import Dataset

from pyrobcnn.evaluation import class_scores, scores
from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.likelihoods.prediction import Prediction, Reliability
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.prediction.history import History
from pyrobcnn.rows import Array, as_tensor
from pyrobcnn.storage.atomic import PathLike, atomic_path

__all__ = [
    "bands",
    "class_reliability",
    "column_shares",
    "error_by_share_kept",
    "most_uncertain",
    "precision_recall",
    "reliability",
    "save",
    "training_curves",
]


def bands(
    ax: Axes,
    x: Array,
    prediction: RegressionPrediction,
    *,
    data: tuple[Array, Array] | None = None,
    level: float = 0.95,
    output: int = 0,
) -> Axes:
    """Plot a fit along one input: the mean, the function's band, and a new observation's wider one.

    Args:
        ax: Where to draw.
        x: The input of each predicted row, [N] or [N, 1], in any order.
        prediction: The predictive distribution of those rows.
        data: Points (x, y) to show, such as the training rows.
        level: The probability that each band holds.
        output: Which of the D targets to show.

    Returns:
        The axis.
    """
    x = as_tensor("x", x).cpu()
    if x.numel() != len(prediction.mean):
        raise ValueError(f"x must hold one value for each of the {len(prediction.mean)} predicted rows.")
    x, order = x.flatten().sort()
    columns = (prediction.mean, prediction.epistemic_std, *prediction.interval(level))
    mean, epistemic_std, lower, upper = (column.detach().cpu()[order, output] for column in columns)
    (line,) = ax.plot(x, mean, linewidth=1.4, label="mean")

    half_width = NormalDist().inv_cdf((1 + level) / 2) * epistemic_std
    inner_lower = (mean - half_width).maximum(lower.minimum(mean))
    inner_upper = (mean + half_width).minimum(upper.maximum(mean))
    fill = partial(ax.fill_between, x, color=line.get_color(), lw=0)
    fill(lower, upper, label=f"observation, {100 * level:g}%", alpha=0.15)
    fill(inner_lower, inner_upper, label=f"function, {100 * level:g}%", alpha=0.3)

    if data is not None:
        points, targets = (as_tensor("data", values).cpu() for values in data)
        targets = targets.reshape(len(points), -1)[:, output]
        ax.plot(points.flatten(), targets, "k.", markersize=2.5, label="data")
    return ax


def reliability(
    ax: Axes, prediction: Prediction, y: Array, *, label: str | None = None, bins: int = 15
) -> Axes:
    """Plot what happened against what was claimed. Below the diagonal is overconfident.

    A point's area shows the share of rows in its bin.

    Args:
        ax: Where to draw.
        prediction: The predictive distribution of N rows.
        y: The true targets, [N] or [N, D], or the classes' positions in `probs`, [N].
        label: The curve's name in a legend.
        bins: The number of bins of confidence, or of levels of an interval.

    Returns:
        The axis.
    """
    _against_diagonal(ax, scores.reliability(prediction, y, bins=bins), label)
    names = prediction.reliability_axes
    ax.set(xlabel=names[0], ylabel=names[1], xlim=(0, 1), ylim=(0, 1))
    return _with_legend(ax, label)


def class_reliability(
    ax: Axes, prediction: ClassPrediction, y: Array, position: int, *, label: str | None = None, bins: int = 8
) -> Axes:
    """Plot how often one class occurs against its probability. Above the diagonal, it is underestimated.

    A point's area shows the share of rows in its bin. The axes end where the points do.

    Args:
        ax: Where to draw.
        prediction: The class probabilities of N rows.
        y: The true classes, [N], as positions in `probs`.
        position: The class's position in `probs`.
        label: The curve's name in a legend.
        bins: The most points. Each expects about the same number of the class's rows.

    Returns:
        The axis.
    """
    _against_diagonal(ax, class_scores.class_reliability(prediction, y, position, bins=bins), label)
    reach = min(1, 1.1 * max(ax.dataLim.max))
    ax.set(
        xlabel="predicted probability of the class",
        ylabel="observed frequency of the class",
        xlim=(0, reach),
        ylim=(0, reach),
    )
    return _with_legend(ax, label)


def precision_recall(
    ax: Axes, prediction: ClassPrediction, y: Array, position: int, *, label: str | None = None
) -> Axes:
    """Plot precision against recall, as ever more rows are flagged for one class. Guessing is dashed.

    Args:
        ax: Where to draw.
        prediction: The class probabilities of N rows.
        y: The true classes, [N], as positions in `probs`.
        position: The class's position in `probs`.
        label: The curve's name in a legend.

    Returns:
        The axis.
    """
    probs, is_own = class_scores.against_rest(prediction, y, position)
    if not is_own.any():
        raise ValueError(f"No row of y is of class {position}, so it has no recall. Score more rows.")
    if not ax.lines:
        ax.axhline(float(is_own.double().mean()), color="0.6", linewidth=1, linestyle="--")
    precision, recall, _ = precision_recall_curve(is_own, probs)
    ax.plot(recall, precision, drawstyle="steps-post", linewidth=1.2, label=_literal(label))
    ax.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    return _with_legend(ax, label)


def error_by_share_kept(
    ax: Axes, prediction: Prediction, y: Array, *, label: str | None = None, uncertainty: Array | None = None
) -> Axes:
    """Plot the error that is left when only the most certain rows are kept.

    Args:
        ax: Where to draw.
        prediction: The predictive distribution of N rows.
        y: The true targets, [N] or [N, D], or the classes' positions in `probs`, [N].
        label: The curve's name in a legend.
        uncertainty: Ranks the rows. The default is 1 − confidence, or the standard deviation.

    Returns:
        The axis.
    """
    share, error = scores.error_by_share_kept(prediction, y, uncertainty=uncertainty)
    first = len(share) // 20  # the first few rows are too noisy to read
    ax.plot(share[first:], error[first:], label=_literal(label))
    ax.set(xlabel="share kept, most certain first", ylabel=prediction.error_name, xlim=(0, 1))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    if prediction.error_name == "error":
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    return _with_legend(ax, label)


def column_shares(ax: Axes, shares: Array, columns: Sequence[str], *, count: int = 12) -> Axes:
    """Plot the columns that matter most. A bar is a column's mean absolute share, and a dot one row's share.

    Args:
        ax: Where to draw.
        shares: For one target or class, [N, C], from an explanation's `shares` or `width_shares`.
        columns: The names of the C columns.
        count: How many of them to show.

    Returns:
        The axis.
    """
    values = as_tensor("shares", shares).detach().cpu()
    if values.shape[1:] != (len(columns),):
        raise ValueError(f"shares must have shape [rows, {len(columns)}], but has {list(values.shape)}.")
    sizes, order = values.abs().mean(0).topk(min(count, len(columns)))
    places = torch.arange(len(order))
    offsets = torch.linspace(-0.25, 0.25, len(values))[:, None]  # so that equal shares do not hide each other
    ax.barh(places.tolist(), sizes.tolist(), alpha=0.35)
    ax.plot(values[:, order].flatten(), (places + offsets).flatten(), "k.", markersize=2.5, alpha=0.6)
    ax.axvline(0, color="0.6", linewidth=1)
    names = [columns[at] if len(columns[at]) <= 24 else columns[at][:23] + "…" for at in order.tolist()]
    ax.set_yticks(places.tolist(), names, parse_math=False)
    ax.set(xlabel="share", ylim=(len(order) - 0.5, -0.5))
    return ax


def most_uncertain(
    ax: Axes,
    images: Tensor | NDArray | Dataset[object],
    prediction: ClassPrediction,
    *,
    classes: Sequence[str] | None = None,
    count: int = 12,
) -> Axes:
    """Show the images of highest entropy, each with its two likeliest classes.

    Args:
        ax: Where to draw.
        images: An array or Dataset of N images, each [C, H, W], in the order that they were predicted.
        prediction: Their class probabilities.
        classes: The names of the classes. The default is their positions.
        count: How many images to show.

    Returns:
        The axis.
    """
    if prediction.entropy.ndim > 1:
        raise ValueError("most_uncertain needs one class for each image. Show a row's `entropy` with imshow.")
    rows = prediction.entropy.argsort(descending=True)[:count].tolist()
    columns = min(len(rows), 6)
    lines = math.ceil(len(rows) / columns)
    for place, row in enumerate(rows):
        left = place % columns / columns
        bottom = 1 - (place // columns + 1) / lines
        inset = ax.inset_axes((left, bottom + 0.27 / lines, 0.92 / columns, 0.7 / lines))
        inset.imshow(picture(images[row]).numpy(), cmap="gray")
        probs, indices = prediction.probs[row].topk(2)
        names = [str(i if classes is None else classes[i])[:16] for i in indices.tolist()]
        caption = "\n".join(f"{name}: {p:.0%}" for name, p in zip(names, probs.tolist(), strict=True))
        inset.set_xlabel(caption, fontsize="small", labelpad=2, parse_math=False)
        inset.set(xticks=[], yticks=[])
    ax.set_axis_off()
    return ax


def picture(item: object) -> Tensor:
    """An image, or the first part of an item, as [H, W] or [H, W, 3] from 0 to 1."""
    image = as_tensor("images", item[0] if isinstance(item, tuple | list) else item).float().cpu()
    image = image.reshape(-1, *image.shape[-2:])
    image = (image - image.min()) / (image.max() - image.min()).clamp_min(1e-12)
    return image.permute(1, 2, 0) if len(image) == 3 else image[0]


def training_curves(ax: Axes, history: History) -> Axes:
    """Plot the losses of each epoch, and mark the best on held-out rows. The KL has an axis of its own.

    Args:
        ax: Where to draw.
        history: A posterior's `history`.

    Returns:
        The axis of the NLL.
    """
    epochs = torch.arange(1, len(history.nll) + 1)
    marker = "." if len(history.nll) < 30 else ""
    for name, values in {"training NLL": history.nll, "validation NLL": history.validation_nll}.items():
        if values:
            ax.plot(epochs[: len(values)], values, label=name, marker=marker)
    if history.best_epoch is not None:
        ax.axvline(history.best_epoch + 1, color="0.3", linestyle=":", label="best epoch")
    if max(abs(value) for value in [0, *history.nll, *history.validation_nll]) > 10:
        ax.set_yscale("symlog")  # the first epochs would flatten the rest
    ax.set(xlabel="epoch", ylabel="NLL, nats per row")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    right = ax.twinx()
    right.plot(epochs, history.kl, color="0.6", linewidth=1, label="KL, on the right")
    right.set_ylabel("KL, nats per row", color="0.4")
    right.legend(handles=[*ax.lines, *right.lines], frameon=False, loc="upper center", ncols=4)
    ax.margins(y=0.15)
    right.margins(y=0.15)
    return ax


def save(figure: Figure, path: PathLike) -> None:
    """Write a figure atomically.

    Args:
        figure: A matplotlib figure.
        path: The file to write, whose suffix names the format.
    """
    with atomic_path(path) as scratch:
        figure.savefig(scratch, dpi=110)


def has_font(text: str) -> bool:
    """Whether matplotlib's own font can show a text. It has the Latin, Greek and Cyrillic scripts."""
    return text.isprintable() and all(ord(letter) < 0x500 for letter in text)


def _against_diagonal(ax: Axes, points: Reliability, label: str | None) -> None:
    if not ax.lines:
        ax.axline((0, 0), slope=1, color="0.6", linewidth=1, linestyle="--")
    (line,) = ax.plot(points.claimed, points.observed, linewidth=1.2, label=_literal(label))
    ax.scatter(
        points.claimed, points.observed, s=6 + 150 * points.share, color=line.get_color(), clip_on=False
    )


def _literal(text: str | None) -> str | None:
    """Keeps matplotlib from reading a label as mathematics, or hiding it for its leading underscore."""
    if text is None:
        return None
    text = text.replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def _with_legend(ax: Axes, label: str | None) -> Axes:
    if label is not None:
        ax.legend(frameon=False)
    return ax
