"""Finds forwarders by their protocol's name, and helps them check their settings."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import Any

from forward.forwarders.context import Forwarder
from forward.model.errors import ConfigError
from forward.model.spec import BOOLEANS, ForwardSpec

GROUP = "forward.forwarders"


def make_forwarder(spec: ForwardSpec) -> Forwarder:
    """Blocks, since it may import a package."""
    installed = _installed()
    if spec.protocol not in installed.names:
        raise ConfigError(
            f"no forwarder has the protocol {spec.protocol!r}; {_choices(spec.protocol, installed.names)}"
        )
    try:
        forwarder: Forwarder = installed[spec.protocol].load()(spec)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"the forwarder for {spec.protocol} failed to start: {error!r}") from error
    return forwarder


def read_options(spec: ForwardSpec, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The spec's options over their defaults. Where the default is a bool, the value must be one."""
    options = dict(defaults)
    for key, value in spec.options.items():
        if key not in defaults:
            raise ConfigError(
                f"the protocol {spec.protocol} has no option {key!r}; {_choices(key, set(defaults))}"
            )
        if value is None:
            continue
        if isinstance(defaults[key], bool):
            value = BOOLEANS.get(str(value).lower())
            if value is None:
                raise ConfigError(f"the option {key} is true or false, not {spec.options[key]!r}")
        options[key] = value
    return options


@cache
def _installed() -> EntryPoints:
    return entry_points(group=GROUP)


def _choices(wrong: str, names: set[str]) -> str:
    if near := get_close_matches(str(wrong), names, n=1):
        return f"did you mean {near[0]}?"
    return f"there are: {', '.join(sorted(names))}" if names else "it takes none"
