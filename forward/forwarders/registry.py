"""Finds forwarders by their protocol's name, and helps them check their settings."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any

from forward.forwarders.context import Forwarder
from forward.forwarders.needs import Needs
from forward.model.errors import ConfigError
from forward.model.spec import BOOLEANS, ForwardSpec
from forward.model.words import suggestion

GROUP = "forward.forwarders"
_BUILT_IN = {"tcp": "TcpForwarder", "http": "HttpForwarder", "gateway": "GatewayForwarder"}


def make_forwarder(spec: ForwardSpec) -> Forwarder:
    """Create the forwarder for `spec`, or raise `ConfigError`. This blocks, since it may import a package."""
    if (load := _loader(spec.protocol)) is None:
        cure = suggestion(spec.protocol, sorted({*_BUILT_IN, *_plug_ins()}))
        raise ConfigError(f"no forwarder has the protocol {spec.protocol!r}", cure=cure, key="protocol")
    with _blaming(spec):
        forwarder: Forwarder = load()(spec)
    return forwarder


def needs_of(spec: ForwardSpec) -> Needs:
    """Return the `Needs` that the spec's forwarder declares.

    The result is empty if that forwarder is not installed or declares nothing. This blocks, since it may
    import a package.
    """
    load = _loader(spec.protocol)
    with _blaming(spec):
        needs = load().needs(spec) if load and hasattr(load(), "needs") else Needs()
        if not isinstance(needs, Needs):
            raise TypeError(f"needs() must return a forward.Needs, not {type(needs).__name__}")
        return replace(needs, files=[spec.folder / os.path.expanduser(path) for path in needs.files])


def is_installed(protocol: str) -> bool:
    return _loader(protocol) is not None


def is_built_in(protocol: str) -> bool:
    return protocol in _BUILT_IN or (protocol.lower() in _BUILT_IN and protocol not in _plug_ins())


def read_options(spec: ForwardSpec, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return `defaults`, overridden by the spec's options.

    Raises `ConfigError` for an unknown option, and for a value that is not a boolean where the default is.
    """
    options = dict(defaults)
    for key, value in spec.options.items():
        if key not in defaults:
            cure = suggestion(key, sorted(defaults)) if defaults else "it takes none"
            fact = f"the protocol {spec.protocol} has no option {key!r}"
            raise ConfigError(fact, cure=cure, key=f"options.{key}")
        if value is None:
            continue
        if isinstance(defaults[key], bool):
            value = BOOLEANS.get(str(value).lower())
            if value is None:
                raise ConfigError(
                    f"the option {key} is true or false, not {spec.options[key]!r}", key=f"options.{key}"
                )
        options[key] = value
    return options


@contextmanager
def _blaming(spec: ForwardSpec) -> Iterator[None]:
    """Turn whatever a plug-in's code raises into an error that names the plug-in."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"the forwarder for {spec.protocol} failed to start: {error!r}") from error


def _loader(protocol: str) -> Callable[[], Any] | None:
    """Return a function that imports the protocol's class, or None if the protocol is unknown.

    Built-in forwarders are found without entry points, because a vendored copy of this package has none.
    """
    for name in (protocol, protocol.lower()):
        if name in _BUILT_IN:
            return partial(resolve_name, f"{__package__}.{name}:{_BUILT_IN[name]}")
        if name in _plug_ins():
            return _plug_ins()[name]
    return None


@cache
def _plug_ins() -> dict[str, Callable[[], Any]]:
    """Map each plug-in's protocol to a function that imports its class.

    This reads the metadata of every installed package, which is slow. So built-in names are checked first.
    """
    from importlib.metadata import entry_points

    return {entry.name: entry.load for entry in reversed(entry_points(group=GROUP))}
