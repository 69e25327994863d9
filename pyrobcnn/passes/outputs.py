"""What a user's network returns, as the tensors that a likelihood scores."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor


class WithCompanions(NamedTuple):
    """What a deeply supervised network returns in training. The likelihood scores every head."""

    scores: Tensor
    companions: tuple[Tensor, ...]


def heads(result: object, output: str | int | None) -> tuple[Tensor, ...]:
    """The chosen part of what a network returned, then any companions."""
    if isinstance(result, WithCompanions):
        return result.scores, *result.companions
    return (_chosen(result, output),)


def as_rows(output: Tensor, num_rows: int) -> Tensor:
    """With at least one dimension after the rows. [N] and [N, D, 1, 1] become [N, 1] and [N, D]."""
    if output.shape[:1] != (num_rows,):
        raise ValueError(
            f"The network returns shape {list(output.shape)} for {num_rows} rows. "
            "The rows must come first, as in [rows, outputs]."
        )
    return output.reshape(num_rows, -1) if output.shape[2:].numel() == 1 else output


def _chosen(result: object, key: str | int | None) -> Tensor:
    if isinstance(result, Tensor) and key is None:
        return result
    parts = {name: part for name, part in _parts(result).items() if isinstance(part, Tensor)}
    if key is None and len(parts) == 1:
        return next(iter(parts.values()))
    if key in parts:
        return parts[key]
    if isinstance(result, Tensor):
        raise ValueError(f"The network returns one tensor, which has no part {key!r}. Leave out `output`.")
    if not parts:
        raise ValueError(f"The network returns a {type(result).__name__} with no tensor in it. Return one.")
    raise ValueError(
        f"The network returns a {type(result).__name__} with the tensors {', '.join(map(repr, parts))}. "
        f"Name the one for the likelihood, as in BayesianNetwork(net, output={next(iter(parts))!r})."
    )


def _parts(result: object) -> Mapping[str | int, object]:
    if isinstance(result, Mapping):
        return result
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, tuple | list):
        return dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    return getattr(result, "__dict__", {})
