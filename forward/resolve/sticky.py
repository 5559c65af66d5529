"""A Service's affinity and traffic policy over /proxy, where the apiserver would pick any pod."""

from forward.kube.endpoint import Endpoint
from forward.kube.mirrors import View
from forward.model.errors import Forbidden, ForwardError, NoEndpoint
from forward.model.target import Target
from forward.resolve.rules import proxy_endpoints, stream_endpoints
from forward.resolve.services import setting_that_picks_pods


class AffinityForbidden(Forbidden):
    """A right is missing without which /proxy cannot keep a client to its pod."""

    @classmethod
    def because(cls, setting: str, refusal: Forbidden) -> "AffinityForbidden":
        error = cls(f"the Service's {setting} needs requests to go to one pod, but {refusal.fact}", 403)
        error.cure = "grant that in a Role"
        if setting == "sessionAffinity":
            error.cure += ", or give up the affinity with --balance spread or `balance: spread`"
        return error


class StickyProxyRule:
    """Gives the pods of a Service that has a setting which picks among them, and else the Service.

    A user who asks for /proxy needs only the right to proxy to the Service, and does without the setting
    if another right is missing. Where `auto` chose /proxy, a known setting `is_required`.
    """

    def __init__(self, *, is_required: bool) -> None:
        self.is_required = is_required
        self.is_refused = False
        self.setting = ""
        """The name of the setting for which it last gave pods."""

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
            # Any other error is left to the apiserver, which will say the same to the request.
            if isinstance(error, NoEndpoint) or (self.is_required and error.is_transient):
                raise
        return proxy_endpoints(target, view)
