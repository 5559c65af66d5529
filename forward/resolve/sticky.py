"""A Service's affinity over /proxy, where the apiserver would pick any pod for each request."""

from forward.kube.endpoint import Endpoint
from forward.model.errors import Forbidden, ForwardError, NoEndpoint
from forward.model.target import Target
from forward.resolve.mirrors import View
from forward.resolve.rules import proxy_endpoints, stream_endpoints
from forward.resolve.services import has_affinity


class StickyProxyRule:
    """Gives the pods of a Service that has an affinity, and else the Service.

    The right to proxy to the Service is all that a user needs. So once another is refused, it looks no more.
    """

    def __init__(self) -> None:
        self.is_refused = False

    def __call__(self, target: Target, view: View) -> list[Endpoint]:
        try:
            if not self.is_refused and has_affinity(target, view):
                return stream_endpoints(target, view)
        except Forbidden:
            self.is_refused = True
        except NoEndpoint:
            raise
        except ForwardError:
            pass  # the apiserver will say the same to the request
        return proxy_endpoints(target, view)
