"""Wraps the trio library's objects and methods for `sync` and `aio`, so each signature is written once."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager as Block
from functools import partial, wraps
from typing import Concatenate, Generic, ParamSpec, TypeVar

from forward.library.exposed import ExposedService
from forward.library.kept import Kept
from forward.library.local_port import LocalPort, ServedPort
from forward.library.portal import Portal
from forward.model.errors import ForwardError

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
Inner = TypeVar("Inner")


class Facade(Generic[Inner]):
    """A proxy, used in the caller's thread, for an object in the portal (the background trio thread)."""

    def __init__(self, portal: Portal, inner: Inner) -> None:
        self._portal, self._inner = portal, inner


class KeptFacade(Facade[Inner]):
    """A proxy for the value of an `async with` block that is kept open in the portal."""

    def __init__(self, kept: Kept[Inner]) -> None:
        super().__init__(kept.portal, kept.value)
        self._kept = kept


class KeptPort(KeptFacade[LocalPort], ServedPort):
    def __init__(self, kept: Kept[LocalPort]) -> None:
        KeptFacade.__init__(self, kept)
        ServedPort.__init__(self, kept.value.host, kept.value.port, self._read_error)

    def _read_error(self) -> ForwardError | None:
        # The trio thread resets a client and then records the error, without a checkpoint in between. A
        # caller who has just seen the reset must wait for the error to be recorded.
        self._portal.catch_up()
        return self._inner.last_error


class KeptService(KeptFacade[ExposedService], ExposedService):
    def __init__(self, kept: Kept[ExposedService]) -> None:
        KeptFacade.__init__(self, kept)
        ExposedService.__init__(
            self, kept.value.name, kept.value.namespace, kept.value.port, lambda: kept.value.last_error
        )


def keep_cluster(function: Callable[P, Block[T]], convert: Callable[[Kept[T]], U]) -> Callable[P, U]:
    """Wrap `connect`, so that `convert` opens its block in a new portal.

    The docstring comes from `convert`.
    """

    @wraps(function, assigned=("__name__", "__qualname__"))
    @wraps(convert, assigned=("__module__", "__doc__"))
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> U:
        return convert(Kept(Portal(), partial(function, *args, **kwargs)))

    return wrapper


def keep_method(
    method: Callable[Concatenate[Inner, P], Block[T]], convert: Callable[[Kept[T]], U]
) -> Callable[Concatenate[KeptFacade[Inner], P], U]:
    """Wrap a `Cluster` method that returns an async context manager.

    `convert` enters the context manager. Closing the cluster exits it, if the caller has not done so.
    """

    @wraps(method, assigned=("__name__", "__doc__"))
    def wrapper(self: KeptFacade[Inner], /, *args: P.args, **kwargs: P.kwargs) -> U:
        return convert(Kept(self._portal, partial(method, self._inner, *args, **kwargs), self._kept))

    return wrapper


def adapt_method(
    method: Callable[Concatenate[Inner, P], T], convert: Callable[[Portal, T], U]
) -> Callable[Concatenate[Facade[Inner], P], U]:
    """Wrap a synchronous method of the inner object, passing its result through `convert`."""

    @wraps(method, assigned=("__name__", "__doc__"))
    def wrapper(self: Facade[Inner], /, *args: P.args, **kwargs: P.kwargs) -> U:
        return convert(self._portal, method(self._inner, *args, **kwargs))

    return wrapper
