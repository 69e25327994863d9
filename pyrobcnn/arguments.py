"""Remembering how an object was built, so that a file can build it again."""

import inspect
from typing import Self

from torch import nn


class RemembersArguments(nn.Module):
    """A module that keeps what its constructor was called with."""

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        module = super().__new__(cls)
        vars(module)["_arguments"] = args, kwargs
        return module

    def arguments(self) -> dict[str, object]:
        """The constructor's arguments by name, with those of its defaults that are plain values."""
        args, kwargs = vars(self)["_arguments"]
        signature = inspect.signature(type(self).__init__)
        given = signature.bind(self, *args, **kwargs).arguments
        named = {}
        for name, parameter in list(signature.parameters.items())[1:]:
            if parameter.kind is parameter.VAR_KEYWORD:
                named.update(given.get(name, {}))
            elif parameter.kind is parameter.VAR_POSITIONAL and name in given:
                raise ValueError(f"{type(self).__name__} cannot be saved with *{name}. Pass them by name.")
            elif name in given or isinstance(parameter.default, int | float | str | None):
                named[name] = given.get(name, parameter.default)
        return named
