"""Finds forwarders by their protocol's name, and helps them check their settings."""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import Any

from forward.forwarders.context import Forwarder
from forward.model.errors import ConfigError
from forward.model.spec import BOOLEANS, ForwardSpec
from forward.model.words import suggestion

GROUP = "forward.forwarders"


def make_forwarder(spec: ForwardSpec) -> Forwarder:
    """Blocks, since it may import a package."""
    installed = _installed()
    if spec.protocol not in installed.names:
        cure = suggestion(spec.protocol, sorted(installed.names))
        raise ConfigError(f"no forwarder has the protocol {spec.protocol!r}", cure=cure, key="protocol")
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


@cache
def _installed() -> EntryPoints:
    return entry_points(group=GROUP)
