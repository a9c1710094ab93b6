"""Lets a graphed function run work on the host, such as an all-reduce, between two graphs."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

Action = Callable[[], object]

_handler: contextvars.ContextVar[Callable[[Action], object]] = contextvars.ContextVar(
    "handler", default=lambda action: action()
)


class NotCapturable(Exception):
    """Raised when a function cannot be a graph. Its message is the cause."""

    @classmethod
    def of(cls, work: str, error: Exception) -> "NotCapturable":
        return cls(f"{work} failed with {type(error).__name__}: {error}")


@contextlib.contextmanager
def failing_as_not_capturable(work: str) -> Iterator[None]:
    """Turns any error into `NotCapturable`. Use it around work that an eager agent does not do."""
    try:
        yield
    except NotCapturable:
        raise
    except Exception as error:
        raise NotCapturable.of(work, error) from error


def named(name: str) -> str:
    """Quotes a name from the code, and leaves a phrase as it is."""
    return name if " " in name else repr(name)


def on_host(action: Action) -> None:
    """Calls `action`. In a capture, it splits the graph, and each replay calls `action` there.

    `action` may read tensors or change them in place. It may raise to skip the rest of the
    function.
    """
    _handler.get()(action)


@contextlib.contextmanager
def handled_by(handler: Callable[[Action], object]) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)
