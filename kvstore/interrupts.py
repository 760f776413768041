"""Holds Ctrl-C back while blocks change hands."""

import functools
import signal
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Held(list[Any]):
    """A signal handler that only remembers."""

    def __call__(self, _number: int, frame: Any) -> None:
        self[:] = [frame]


def uninterrupted(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Deliver a SIGINT that arrives during `function` after it. For short bookkeeping, never for the model's work.

    `KeyboardInterrupt` can strike between any two lines, such as taking a block and noting who has it.
    """

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        handler = signal.getsignal(signal.SIGINT)
        if isinstance(handler, _Held) or not callable(handler) or threading.current_thread() != threading.main_thread():
            return function(*args, **kwargs)
        held = _Held()
        signal.signal(signal.SIGINT, held)
        try:
            return function(*args, **kwargs)
        finally:
            signal.signal(signal.SIGINT, handler)
            if held:
                # A frame that stayed in `held` would form a cycle, and keep its callers' blocks until a collection.
                handler(signal.SIGINT, held.pop())

    return wrapper
