"""The entry point: run a command, and turn its errors and warnings into plain messages."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from pyrobcnn.cli.arguments import parser
from pyrobcnn.messages import for_command_line


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = _show_warning
        try:
            import_module(f"pyrobcnn.cli.{args.command}").run(args)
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


def _show_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
    print(f"pyrobcnn: warning: {for_command_line(message)}", file=sys.stderr)
