"""The entry point: run a command, and turn its errors and warnings into plain messages."""

import gc
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module

from pyrobcnn.cli.arguments import parser
from pyrobcnn.messages import for_command_line


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or in the process's own arguments, and return its exit status."""
    args = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # results are UTF-8, whatever the console's code page
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    with warnings.catch_warnings(), _stopping_cleanly():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = _show_warning
        try:
            with _uncollected() if argv is None else nullcontext():
                command = import_module(f"pyrobcnn.cli.{args.command}")
                from pyrobcnn.devices import advising_on_memory  # it imports torch, as each command does
            with advising_on_memory("Use fewer rows, smaller images or fewer --samples."):
                command.run(args)
            sys.stdout.flush()
        except BrokenPipeError:  # the reader, such as `head`, has all it wants
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except (ValueError, OSError, FloatingPointError, MemoryError) as error:
            print(f"pyrobcnn: error: {for_command_line(error)}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            print("pyrobcnn: interrupted", file=sys.stderr)
            return 130
    return 0


@contextmanager
def _uncollected() -> Iterator[None]:
    """Hide what importing makes from the garbage collector, which would spend much of a short command on it.

    It is only for a process that is the command's own.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Treat `kill` as Ctrl-C, so that scratch files are removed on the way out."""
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _show_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
    print(f"pyrobcnn: warning: {for_command_line(message)}", file=sys.stderr)
