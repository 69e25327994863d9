"""Reading an encoder back from the JSON values in a model's file."""

from collections.abc import Callable, Mapping
from typing import TypeVar

T = TypeVar("T")


def restore(build: Callable[..., T], saved: Mapping[str, object]) -> T:
    try:
        return build(**saved)
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"The model's description of its data is damaged or from a newer version ({error}). "
            "Upgrade pyrobcnn, or fit the model again."
        ) from None
