"""Owns every listener and connection task; adds, replaces and drains forwards. Knows no protocol."""

from forward.engine.binding import Binding
from forward.engine.engine import Engine, open_engine
from forward.engine.running import Forward

__all__ = ["Binding", "Engine", "Forward", "open_engine"]
