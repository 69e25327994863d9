"""Messages that name arguments to Python users, and flags to command-line users.

    raise ValueError(f"{path} has no labels. Name them with " + option("target") + ".")

Join the parts with `+`: an f-string keeps only the Python wording. Warnings work in the same way.
"""

import inspect
import warnings


class Message(str):
    """The Python wording, which carries the command line's with it."""

    command_line: str

    def __new__(cls, python: str, command_line: str = "") -> "Message":
        message = super().__new__(cls, python)
        message.command_line = command_line
        return message

    def __add__(self, other: str) -> "Message":
        return Message(f"{self}{other}", self.command_line + for_command_line(other))

    def __radd__(self, other: str) -> "Message":
        return Message(f"{other}{self}", for_command_line(other) + self.command_line)


def option(name: str, value: str | int | None = None) -> Message:
    """`image_size=` or `--image-size`; with a value, `task='regression'` or `--task regression`."""
    flag = "--" + name.replace("_", "-")
    if value is None:
        return Message(f"{name}=", flag)
    return Message(f"{name}={value!r}", f"{flag} {value if str(value).isalnum() else repr(value)}")


def warn(message: str) -> None:
    """All such warnings come from one line, so that Python shows each text only once."""
    warnings.warn(message, stacklevel=1)


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn from the line of the user's code that called the library, however deep in it this is."""
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("pyrobcnn.", "contextlib")):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


def for_command_line(message: str | BaseException) -> str:
    """The command line's wording of a text, an error or a warning."""
    text = message.args[0] if isinstance(message, BaseException) and len(message.args) == 1 else message
    return text.command_line if isinstance(text, Message) else str(message)


def rows_notice(path: object) -> str:
    """What to say on writing a model that predicts from its training rows."""
    return f"This model predicts from its training rows, so {path} holds them. Guard it like the data."
