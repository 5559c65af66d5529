"""Matches a request to a route: first by host, and then by the longest path prefix.

A prefix matches only whole segments, so `/api` matches `/api/v1` but not `/apis`.
"""

from collections.abc import Iterable

from forward.model.spec import Route
from forward.model.target import encode_path


class Routes:
    def __init__(self, routes: Iterable[Route]) -> None:
        self._by_host: dict[str | None, list[tuple[bytes, Route]]] = {}
        for route in sorted(routes, key=lambda route: -len(route.path.rstrip("/"))):
            prefix = encode_path(route.path.rstrip("/")).encode()
            self._by_host.setdefault(route.host, []).append((prefix, route))

    def match(self, host: str, target: bytes) -> tuple[Route, bytes] | None:
        """Return the matching route and the path and query to send to the app, or None if nothing matches."""
        for key in (host, "*." + host.partition(".")[2], None):
            for prefix, route in self._by_host.get(key, ()):
                rest = target[len(prefix) :]
                if target.startswith(prefix) and rest[:1] in (b"", b"/", b"?"):
                    return route, b"/" + rest.removeprefix(b"/") if route.strip_prefix else target
        return None


def host_name(authority: bytes | None) -> str:
    """A `Host` header's name: in lower case, without port, brackets or final dot."""
    text = (authority or b"").decode("latin-1").lower()
    return text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0].removesuffix(".")
