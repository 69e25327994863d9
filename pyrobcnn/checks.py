"""Checks of arguments, with errors that name the cause and the fix."""

import math
from collections.abc import Collection
from importlib.util import find_spec
from numbers import Integral, Real


def count(name: str, value: object, minimum: int = 1) -> int:
    """`value` as an int, if it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, but is {value!r}.")
    return int(value)


def optional_counts(**values: object) -> None:
    """Check that each value is None or a whole number above 0."""
    for name, value in values.items():
        if value is not None:
            count(name, value)


def positive(name: str, value: object) -> float:
    """`value` as a float, if it is finite and above 0."""
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, but is {value!r}.")
    return float(value)


def rate(name: str, value: object) -> float:
    """`value` as a float, if it can be a dropout rate."""
    if not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise ValueError(f"{name} must be in [0, 1), but is {value!r}.")
    return float(value)


def choice(name: str, value: object, options: Collection[str]) -> str:
    """`value`, if it is one of the `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, but is {value!r}.")
    return value


def installed(extra: str, *packages: str, needed_by: str) -> None:
    """Raise if one of an extra's packages is missing. One that is broken raises its own error on import."""
    for package in packages:
        if find_spec(package) is None:
            raise ValueError(
                f"{needed_by} needs {package}. Install pyrobcnn's extra: pip install '.[{extra}]'."
            )
