"""The errors for a stream that broke off.

They are apart from the other errors because they need trio, and a command reads its arguments and its
kubeconfig before it imports trio.
"""

import trio

from forward.model.errors import ForwardError


class Cut(ForwardError, trio.BrokenResourceError):
    """A stream or message broke off. How much of it arrived is unknown."""

    reason = "cut"
    may_have_arrived = is_transient = True


class TunnelLost(Cut):
    """A stream broke on the way to its pod, not at the pod."""


class ClientCut(Cut):
    """The client broke off its connection. This is not counted as a failure of the forward."""
