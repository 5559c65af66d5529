"""Obeys a Service's `sessionAffinity` and `internalTrafficPolicy` over /proxy.

The apiserver ignores both settings and picks any pod, so we pick the pod and proxy to that pod.
"""

from forward.kube.endpoint import Endpoint
from forward.model.errors import Forbidden, ForwardError, NoEndpoint
from forward.model.target import Target
from forward.resolve.lookups import View
from forward.resolve.rules import proxy_endpoints, stream_endpoints
from forward.resolve.services import setting_that_picks_pods


class AffinityForbidden(Forbidden):
    """The user lacks an RBAC permission that is needed to send /proxy requests to a particular pod."""

    @classmethod
    def because(cls, setting: str, refusal: Forbidden) -> "AffinityForbidden":
        error = cls(f"the Service's {setting} needs requests to go to one pod, but {refusal.fact}", 403)
        error.cure = "grant that in a Role"
        if setting == "sessionAffinity":
            error.cure += ", or give up the affinity with --balance spread or `balance: spread`"
        return error


class StickyProxyRule:
    """A rule that returns a Service's pods if a setting of the Service restricts the choice of pod.

    Otherwise the rule returns the Service itself, and the apiserver picks the pod.

    Looking up the pods and proxying to them takes more RBAC permissions than proxying to the Service. If the
    user asked for /proxy and lacks those permissions, the setting is ignored. If `auto` chose /proxy,
    `is_required` is set, and a setting that we can see but not obey raises `AffinityForbidden`.
    """

    def __init__(self, *, is_required: bool) -> None:
        self.is_required = is_required
        self.is_refused = False
        self.setting = ""
        """The Service setting that last made this rule return pods, for use in messages.

        The value is "sessionAffinity" or "internalTrafficPolicy", or empty if neither has applied yet.
        """

    def __call__(self, target: Target, view: View) -> list[Endpoint]:
        setting = None
        try:
            if not self.is_refused and (setting := setting_that_picks_pods(target, view)):
                self.setting = setting
                return stream_endpoints(target, view)
        except Forbidden as error:
            if setting and self.is_required:
                raise AffinityForbidden.because(setting, error) from None
            self.is_refused = True
        except ForwardError as error:
            # Errors that are not raised here are ignored. The request then goes to the Service, and the
            # apiserver reports the same problem in its response.
            if isinstance(error, NoEndpoint) or (self.is_required and error.is_transient):
                raise
        return proxy_endpoints(target, view)
