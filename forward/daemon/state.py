"""What a running process knows about itself. The admin server, the metrics and the table all read this."""

from collections import Counter
from dataclasses import dataclass, field

import trio

from forward.daemon.health import Health
from forward.engine import Engine
from forward.model.config import Config
from forward.model.target import Target


@dataclass
class State:
    file: str
    engine: Engine
    config: Config = field(default_factory=Config)
    """The config that is running."""
    loaded_at: float | None = None
    """When that config was applied. None until the first listeners are bound."""
    changed: trio.Event = field(default_factory=trio.Event)
    """Set when a new config is applied, and then replaced by a fresh event for the next change."""
    reloads: Counter[str] = field(default_factory=lambda: Counter(success=0, failure=0))
    reload_error: str | None = None
    """Why the last reload failed, or None if it succeeded."""
    health: dict[str | None, Health] = field(default_factory=dict)
    """The health of each cluster in use, by name. The key None stands for the default cluster."""
    checked: set[Target] = field(default_factory=set)
    """The targets about which the relay has been asked, or need not be."""
    ingress_result: str | None = None
    ingress_error: str | None = None
    stopping: trio.Event = field(default_factory=trio.Event)
