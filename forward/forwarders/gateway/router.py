"""Finds the target of a gateway's HTTP request, and applies the token, origin and policy checks."""

import re
from functools import partial

from forward.forwarders.gateway import addresses
from forward.forwarders.gateway.policy import Policy
from forward.forwarders.gateway.token import Token
from forward.forwarders.http.browsers import foreign_page
from forward.forwarders.http.failures import Rejection
from forward.forwarders.http.forwarder import to_origin_form
from forward.http.messages import Header, Headers, Request, end_to_end, header, without
from forward.model.spec import ForwardSpec, is_loopback
from forward.model.target import Target
from forward.net.stream import Stream

_CLUSTER = b"x-cluster-id"
_LOGINS = (b"proxy-authorization", b"authorization")
_API_TOKEN_PROTOCOL = b"base64url.bearer.authorization.k8s.io"

_AS_PROXY = (b"Proxy-Authenticate", b'Basic realm="forward"')
_AS_APP = (b"WWW-Authenticate", b'Basic realm="forward"')
# Proxy paths ask for a Bearer token and not for Basic. A browser would cache a Basic login and send it with
# every app's requests, since all proxy paths share one origin.
_AS_API = (b"WWW-Authenticate", b'Bearer realm="forward"')


class GatewayRouter:
    def __init__(self, policy: Policy, token: Token | None, spec: ForwardSpec) -> None:
        self._policy, self._token, self._spec = policy, token, spec
        # The Host check stops DNS rebinding, and is needed only on loopback. A web page cannot reach a Unix
        # socket. On any other address we cannot know the gateway's names, but there clients must
        # authenticate.
        self._takes_any_host = spec.listen.path is not None or not spec.listen.is_local

    def __call__(self, request: Request, client: Stream) -> Target:
        clusters = {value.decode("latin-1") for name, value in request.headers if name.lower() == _CLUSTER}
        cluster = min(clusters, default=None)
        if request.method == b"CONNECT":
            target = self._by_connect(request, self._spec.domain_of(cluster))
        elif not request.target.startswith(b"/"):
            target = self._by_url(request, self._spec.domain_of(cluster))
        else:
            authority = header(request.headers, b"host") or b"localhost"
            host = addresses.parse_authority(authority).host
            by = self._by_browser_host if host.endswith(".localhost") else self._by_path
            target = by(request, authority, host)
        if len(clusters) > 1:
            raise Rejection("the request has more than one X-Cluster-ID")
        request.headers = without(end_to_end(request.headers, upgrade=True), _CLUSTER)
        is_raw = request.method == b"CONNECT" or header(request.headers, b"upgrade") is not None
        path = None if is_raw else request.target
        if path and path.partition(b"?")[0] == b"/readyz":
            # A sidecar's /readyz shows error details only to clients on loopback, and port-forward makes our
            # client look like one. The `Via` header tells the sidecar to leave the details out.
            request.headers.append((b"Via", b"1.1 forward"))
        return self._policy.admit(target, cluster, path=path)

    def _by_connect(self, request: Request, domain: str) -> Target:
        self._authenticate(request, 407, _AS_PROXY)
        host, port = addresses.parse_authority(request.target)
        if port is None:
            raise Rejection("CONNECT needs a port, as in web.default.svc:80")
        _refuse_other_origins(request.headers, request.target)
        return addresses.cluster_host(host, port, domain)

    def _by_url(self, request: Request, domain: str) -> Target:
        self._authenticate(request, 407, _AS_PROXY)
        is_https = request.target.lower().startswith(b"https:")
        to_origin_form(request)
        authority = header(request.headers, b"host") or b""
        host, port = addresses.parse_authority(authority)
        _refuse_other_origins(request.headers, authority)
        if is_https:
            return addresses.cluster_host(host, port or 443, domain, "https")
        return addresses.cluster_host(host, port or 80, domain)

    def _by_browser_host(self, request: Request, authority: bytes, host: str) -> Target:
        """Route by a `*.localhost` host.

        The path is passed to the app unparsed. So a page of that app cannot use a path like
        `/api/v1/.../proxy/` to reach another app.
        """
        _refuse_other_origins(request.headers, authority)
        self._authenticate(request, 401, _AS_APP)
        return addresses.browser_host(host)

    def _by_path(self, request: Request, authority: bytes, host: str) -> Target:
        if not (self._takes_any_host or is_loopback(host)):
            raise Rejection(
                f"the gateway does not answer to the host {host[:260]}",
                403,
                cure="call it localhost or 127.0.0.1",
            )
        _refuse_other_origins(request.headers, authority)
        _refuse_pages(request.headers)
        self._authenticate(request, 401, _AS_API)
        target, prefix, request.target = addresses.proxy_path(request.target)
        request.headers = [item for item in request.headers if not _is_api_credential(item)]
        request.edit_response = partial(_redirect_under, prefix, authority)
        return target

    def _authenticate(self, request: Request, status: int, challenge: Header) -> None:
        """Require the token, and remove every header that holds it."""
        if (token := self._token) is None:
            return
        shown = [item for item in request.headers if item[0].lower() in _LOGINS and token.is_in(item[1])]
        if not shown:
            where = "the proxy's password" if status == 407 else "a bearer token, or as the password"
            raise Rejection("the gateway needs its token", status, [challenge], cure=f"send it as {where}")
        request.headers = [item for item in request.headers if item not in shown]


def _refuse_other_origins(headers: Headers, authority: bytes) -> None:
    if page := foreign_page(headers, authority):
        raise Rejection(
            f"the gateway refuses a request from a page of {page}",
            403,
            cure="to open this address, paste it into the address bar",
        )


def _refuse_pages(headers: Headers) -> None:
    """Refuse a request that a web page has made to a proxy path.

    All apps under the proxy paths share one origin, so a script from one app could otherwise read the others.
    """
    site = header(headers, b"sec-fetch-site")
    # `Origin` alone does not prove that the client is a browser, since WebSocket libraries send it too.
    is_browser = (header(headers, b"user-agent") or b"").startswith(b"Mozilla/")
    if site not in (None, b"none") or (is_browser and header(headers, b"origin")):
        raise Rejection(
            "a web page may not use the proxy paths",
            403,
            cure="browse to SERVICE.NAMESPACE.localhost on this port",
        )


def _is_api_credential(item: Header) -> bool:
    """Whether the header may hold a token meant for an apiserver, which must not reach the app."""
    name = item[0].lower()
    return name == b"authorization" or (name == b"sec-websocket-protocol" and _API_TOKEN_PROTOCOL in item[1])


def _redirect_under(prefix: bytes, authority: bytes, headers: Headers) -> Headers:
    """As the apiserver does, keep a redirect within the app's proxy path."""
    root = re.compile(rb"^(?:https?://%s(?:/|$)|/(?!/))" % re.escape(authority), re.IGNORECASE)
    return [
        (name, root.sub(lambda _: prefix + b"/", value) if name.lower() == b"location" else value)
        for name, value in headers
    ]
