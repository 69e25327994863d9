"""Sharing a model, or a setting of the whole process, between threads. Both survive a fork."""

import functools
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TypeVar

Value = TypeVar("Value")


class Lock:
    """A reentrant lock. A copy of it is a new one, and a forked child can take it whoever held it.

    Attributes:
        undo: What puts back the holder's temporary changes. A child runs these for a holder that it lacks.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._owner: int | None = None
        self._depth = 0
        self.undo: list[Callable[[], None]] = []

    @property
    def depth_here(self) -> int:
        """How many times over this thread holds it."""
        return self._depth if self._owner == threading.get_ident() else 0

    def __enter__(self) -> None:
        if self._process != os.getpid():
            self._after_fork()
        self._lock.acquire()
        self._owner = threading.get_ident()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._owner = None
        self._lock.release()

    def __reduce__(self) -> tuple[type["Lock"], tuple[()]]:
        return Lock, ()

    def _after_fork(self) -> None:
        self._process = os.getpid()
        if self.depth_here:  # the thread that forked lives on in the child
            return
        self._lock = threading.RLock()
        self._depth = 0
        while self.undo:
            self.undo.pop()()


class Shared:
    """A context that changes a setting of the whole process, for as long as any thread is inside it."""

    def __init__(self, context: Callable[[], AbstractContextManager[object]]) -> None:
        self._context = context
        self._lock = Lock()
        self._stack = ExitStack()
        self._num_inside = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._num_inside:
                self._stack.enter_context(self._context())
            self._num_inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._num_inside -= 1
            if not self._num_inside:
                self._stack.close()


class cached_property(functools.cached_property[Value]):
    """Without Python 3.11's one lock for all instances, on which a forked child can wait for ever."""

    def __init__(self, func: Callable[..., Value]) -> None:
        super().__init__(func)
        self.lock = nullcontext()
