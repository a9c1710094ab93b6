"""The way out of a graph, for the few things that only the host can do."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

Action = Callable[[], object]

_handler: contextvars.ContextVar[Callable[[Action], object]] = contextvars.ContextVar(
    "handler", default=lambda action: action()
)


class NotCapturable(Exception):
    """Why a function cannot be a graph."""

    @classmethod
    def of(cls, work: str, error: Exception) -> "NotCapturable":
        return cls(f"{work} failed with {type(error).__name__}: {error}")


@contextlib.contextmanager
def failing_as_not_capturable(work: str) -> Iterator[None]:
    """Around work that an eager agent does not do."""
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
    """Ends one graph and starts the next; each replay calls `action` between the two.

    It may read tensors or change them in place, and raise to leave out the rest.
    """
    _handler.get()(action)


@contextlib.contextmanager
def handled_by(handler: Callable[[Action], object]) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)
