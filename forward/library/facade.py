"""Lends the trio library's signatures to the blocking and asyncio styles, so that each is written once."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, Generic, ParamSpec, TypeVar

from forward.library.portal import Portal

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
Inner = TypeVar("Inner")


class Facade(Generic[Inner]):
    """Stands, in the caller's thread, for an object that lives in the portal's."""

    def __init__(self, portal: Portal, inner: Inner) -> None:
        self._portal, self._inner = portal, inner


def adapt_function(function: Callable[P, T], convert: Callable[[T], U]) -> Callable[P, U]:
    """`function`, with its result passed through `convert`, whose docstring it takes."""

    @wraps(function, assigned=("__name__", "__qualname__"))
    @wraps(convert, assigned=("__module__", "__doc__"))
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> U:
        return convert(function(*args, **kwargs))

    return wrapper


def adapt_method(
    method: Callable[Concatenate[Inner, P], T], convert: Callable[[Portal, T], U]
) -> Callable[Concatenate[Facade[Inner], P], U]:
    """A method of the inner object that does not wait, with its result passed through `convert`."""

    @wraps(method, assigned=("__name__", "__doc__"))
    def wrapper(self: Facade[Inner], /, *args: P.args, **kwargs: P.kwargs) -> U:
        return convert(self._portal, method(self._inner, *args, **kwargs))

    return wrapper
