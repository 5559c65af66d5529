"""Finds forwarders by their protocol's name, and helps them check their settings."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from typing import Any

from forward.forwarders.context import Forwarder
from forward.forwarders.needs import Needs
from forward.model.errors import ConfigError
from forward.model.spec import BOOLEANS, ForwardSpec
from forward.model.words import suggestion

GROUP = "forward.forwarders"
_BUILT_IN = {"tcp": "TcpForwarder", "http": "HttpForwarder", "gateway": "GatewayForwarder"}


def make_forwarder(spec: ForwardSpec) -> Forwarder:
    """Blocks, since it may import a package."""
    installed = _installed()
    if (entry := _entry_point(spec.protocol)) is None:
        cure = suggestion(spec.protocol, sorted(installed.names))
        raise ConfigError(f"no forwarder has the protocol {spec.protocol!r}", cure=cure, key="protocol")
    with _blaming(spec):
        forwarder: Forwarder = entry.load()(spec)
    return forwarder


def needs_of(spec: ForwardSpec) -> Needs:
    """What its forwarder declares: nothing, if that is not installed. Blocks, as `make_forwarder` does."""
    entry = _entry_point(spec.protocol)
    with _blaming(spec):
        needs = entry.load().needs(spec) if entry and hasattr(entry.load(), "needs") else Needs()
        if not isinstance(needs, Needs):
            raise TypeError(f"needs() must return a forward.Needs, not {type(needs).__name__}")
        return replace(needs, files=[spec.folder / os.path.expanduser(path) for path in needs.files])


def is_installed(protocol: str) -> bool:
    return _entry_point(protocol) is not None


def is_built_in(protocol: str) -> bool:
    entry = _entry_point(protocol)
    return entry is not None and entry.name in _BUILT_IN


def read_options(spec: ForwardSpec, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The spec's options over their defaults. Where the default is a bool, the value must be one."""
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


def _entry_point(protocol: str) -> EntryPoint | None:
    installed = _installed()
    return next((installed[name] for name in (protocol, protocol.lower()) if name in installed.names), None)


@cache
def _installed() -> EntryPoints:
    """The built-in forwarders and the plug-ins. A vendored copy has no metadata, so ours are listed here."""
    built_in = [EntryPoint(name, f"{__package__}.{name}:{kind}", GROUP) for name, kind in _BUILT_IN.items()]
    plug_ins = [entry for entry in entry_points(group=GROUP) if entry.name not in _BUILT_IN]
    return EntryPoints([*built_in, *plug_ins])
