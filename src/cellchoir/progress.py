"""Named steps of long work. The library emits them; a listener displays or times them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

type Advance = Callable[[float], None]
type Listener = Callable[[str, float | None], AbstractContextManager[Advance]]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def track_step(name: str, total: float | None = None) -> AbstractContextManager[Advance]:
    """Mark a step. The context gives a function to call with each amount of `total` that is done."""
    listener = _listener.get()
    return listener(name, total) if listener else nullcontext(lambda _: None)


@contextmanager
def attach_listener(listener: Listener) -> Iterator[None]:
    """Send the steps that run inside this context to `listener`."""
    with _listener.set(listener):
        yield
