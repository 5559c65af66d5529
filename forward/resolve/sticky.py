"""A Service's affinity over /proxy, where the apiserver would pick any pod for each request."""

from forward.kube.endpoint import Endpoint
from forward.kube.mirrors import View
from forward.model.errors import Forbidden, ForwardError, NoEndpoint
from forward.model.target import Target
from forward.resolve.rules import proxy_endpoints, stream_endpoints
from forward.resolve.services import has_affinity


class AffinityForbidden(Forbidden):
    """A right is missing without which /proxy cannot keep a client to its pod."""

    @classmethod
    def because(cls, refusal: Forbidden) -> "AffinityForbidden":
        error = cls(f"the Service's sessionAffinity needs requests to go to one pod, but {refusal.fact}", 403)
        error.cure = (
            "grant that in a Role, or give up the affinity with --balance spread or `balance: spread`"
        )
        return error


class StickyProxyRule:
    """Gives the pods of a Service that has an affinity, and else the Service.

    A user who asks for /proxy needs only the right to proxy to the Service, and does without the affinity
    if another right is missing. Where `auto` chose /proxy, a known affinity `is_required`.
    """

    def __init__(self, *, is_required: bool) -> None:
        self.is_required = is_required
        self.is_refused = False

    def __call__(self, target: Target, view: View) -> list[Endpoint]:
        is_sticky = False
        try:
            if is_sticky := not self.is_refused and has_affinity(target, view):
                return stream_endpoints(target, view)
        except Forbidden as error:
            if is_sticky and self.is_required:
                raise AffinityForbidden.because(error) from None
            self.is_refused = True
        except ForwardError as error:
            # Any other error is left to the apiserver, which will say the same to the request.
            if isinstance(error, NoEndpoint) or (self.is_required and error.is_transient):
                raise
        return proxy_endpoints(target, view)
