"""The state machine for how a port-forwarded connection ends.

This module does no I/O and reads no clock. The channel feeds in events, and acts on the resulting state.

A connection is two SPDY streams, *data* and *error*. Three facts about the container runtime shape its end.

1. The runtime sends FIN on the data stream whether the pod closed, reset or refused. Only afterwards does it
   say which, by ending the error stream either empty or with an error text. We call that the *verdict*. So
   the end of the data means nothing until the verdict has arrived.
2. The runtime does not pass our FIN on to the pod. It closes the whole connection a second later, and reports
   a clean end even if that cut off an answer. So if a client may still be reading, its FIN is held back until
   the pod has been quiet for a while. The end that follows was caused by us and not by the pod, so it is
   reported as a cut.
3. Teleport gives its verdict only once we have ended the data stream too. So we answer the runtime's FIN with
   our own.

The client's side and the pod's side each have a state, and a table of transitions. An event that the table
does not list leaves the state unchanged. Our FIN is due once either state is in `_FIN_IS_DUE`. The *outcome*
is the final state of the pod's side. If we have given up waiting for the pod, or have evicted the client, the
outcome is the client's state instead.
"""

from enum import Enum, auto


class _Name(Enum):
    __hash__ = object.__hash__  # Enum's own __hash__ is slow Python code, and every event is hashed


class ChannelEvent(_Name):
    HALF_CLOSE = auto()  # the client has finished sending, and is still reading
    CLOSE_OR_HALF_CLOSE = auto()  # a remote client's FIN, which may be a close or a half-close
    TIMEOUT = auto()  # the pod has been silent for the half-close timeout
    EVICT = auto()  # `lingering.py` has given up on a client that has probably left
    CLOSE = auto()
    DATA = auto()  # from the pod
    DATA_FIN = auto()
    ERROR_TEXT = auto()
    ERROR_FIN = auto()
    RESET = auto()  # of either stream
    TUNNEL_LOST = auto()


class ClientState(_Name):
    OPEN = auto()
    HALF_CLOSED = auto()
    MAYBE_GONE = auto()
    TIMED_OUT = auto()
    EVICTED = auto()
    CLOSED = auto()


class PodState(_Name):
    OPEN = auto()
    NO_VERDICT = auto()  # the error stream has ended first, and empty
    AWAITING_VERDICT = auto()
    FAILING = auto()  # error text has begun to arrive
    ENDED = auto()
    ENDED_WITHOUT_VERDICT = auto()
    FAILED = auto()
    LOST = auto()


_CLIENT = {
    ClientState.OPEN: {
        ChannelEvent.HALF_CLOSE: ClientState.HALF_CLOSED,
        ChannelEvent.CLOSE_OR_HALF_CLOSE: ClientState.MAYBE_GONE,
    },
    ClientState.HALF_CLOSED: {ChannelEvent.TIMEOUT: ClientState.TIMED_OUT},
    ClientState.MAYBE_GONE: {
        ChannelEvent.TIMEOUT: ClientState.EVICTED,
        ChannelEvent.EVICT: ClientState.EVICTED,
        # A client that had closed answers this data with a reset, which then ends the connection.
        ChannelEvent.DATA: ClientState.HALF_CLOSED,
    },
}

_BREAK = {
    ChannelEvent.RESET: PodState.FAILED,
    ChannelEvent.TUNNEL_LOST: PodState.LOST,
    ChannelEvent.ERROR_TEXT: PodState.FAILING,
}
_POD = {
    PodState.OPEN: _BREAK
    | {ChannelEvent.DATA_FIN: PodState.AWAITING_VERDICT, ChannelEvent.ERROR_FIN: PodState.NO_VERDICT},
    PodState.NO_VERDICT: _BREAK | {ChannelEvent.DATA_FIN: PodState.ENDED_WITHOUT_VERDICT},
    PodState.AWAITING_VERDICT: _BREAK | {ChannelEvent.ERROR_FIN: PodState.ENDED},
    PodState.FAILING: dict.fromkeys(
        (ChannelEvent.ERROR_FIN, ChannelEvent.RESET, ChannelEvent.TUNNEL_LOST), PodState.FAILED
    ),
}

_FIN_IS_DUE = {ClientState.TIMED_OUT, ClientState.CLOSED, PodState.AWAITING_VERDICT, PodState.FAILING}


class Ending:
    """The state of both sides.

    `pod_listens`, `is_lingering`, `owes_fin` and `outcome` are derived from `client` and `pod`. They are
    stored because they are read for every message.
    """

    __slots__ = ("_sent_fin", "client", "is_lingering", "outcome", "owes_fin", "pod", "pod_listens")

    def __init__(self) -> None:
        self.client, self.pod = ClientState.OPEN, PodState.OPEN
        self.pod_listens = True
        self.is_lingering = self.owes_fin = self._sent_fin = False
        self.outcome: ClientState | PodState | None = None

    def handle(self, event: ChannelEvent) -> None:
        self.pod = _POD.get(self.pod, {}).get(event, self.pod)
        moves = _CLIENT.get(self.client, {})
        self.client = ClientState.CLOSED if event is ChannelEvent.CLOSE else moves.get(event, self.client)
        sides, has_finished = (self.client, self.pod), self.pod not in _POD
        self.pod_listens = self.pod in (PodState.OPEN, PodState.NO_VERDICT)
        self.is_lingering = self.pod_listens and self.client in (
            ClientState.HALF_CLOSED,
            ClientState.MAYBE_GONE,
        )
        self.owes_fin = not (self._sent_fin or has_finished or _FIN_IS_DUE.isdisjoint(sides))
        if self.outcome is None and (has_finished or self.client is ClientState.EVICTED):
            is_ours = not has_finished or (
                self.client is ClientState.TIMED_OUT and self.pod is not PodState.FAILED
            )
            self.outcome = self.client if is_ours else self.pod

    def note_fin_sent(self) -> None:
        self._sent_fin, self.owes_fin = True, False
