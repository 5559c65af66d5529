"""Decides when to give up on remote clients that have sent FIN.

When the client is on another machine, its close and its half-close look the same. So the channel stays open,
or *lingers*, in case the client is still reading. Far more often the client has left, and the channel wastes
a tunnel and a connection in the pod. To *evict* a channel is to give up on it. Its client is then reset, so a
client that was still reading sees an error.
"""

from collections.abc import Iterable

import trio

from forward.transports.portforward.channel import Channel

# How many channels may linger in one cluster if the pod had answered before the client's FIN. Such a FIN is
# nearly always a full close, so this is the lower of the two limits.
MAX_ANSWERED = 64
# How many channels may linger in one cluster if the pod had not answered before the client's FIN.
MAX_UNANSWERED = 128
# An app that serves one connection at a time is blocked by a lingering channel. We suspect this when a newer
# connection to the same app has had no answer for this long.
HELD_UP_SECONDS = 0.5


class Lingering:
    def __init__(self) -> None:
        self._answered: dict[Channel, None] = {}  # the oldest first
        self._unanswered: dict[Channel, None] = {}

    def add(self, channel: Channel) -> None:
        is_answered = channel.pair.spoke_last
        channels = self._answered if is_answered else self._unanswered
        channels[channel] = None
        if len(channels) > (MAX_ANSWERED if is_answered else MAX_UNANSWERED):
            self._evict(next(iter(channels)))

    def discard(self, channel: Channel) -> None:
        self._answered.pop(channel, None)
        self._unanswered.pop(channel, None)

    def make_way(self, channels: Iterable[Channel]) -> None:
        """Evict lingering channels that may be blocking a newer channel to the same pod and port."""
        if not self._answered:
            return
        late = trio.current_time() - HELD_UP_SECONDS
        waiting = sorted((c for c in channels if not c.pair.received), key=lambda c: c.opened_at)
        newest = {channel.endpoint: channel.opened_at for channel in waiting if channel.opened_at < late}
        for channel in list(self._answered):
            if channel.opened_at < newest.get(channel.endpoint, channel.opened_at):
                self._evict(channel)

    def _evict(self, channel: Channel) -> None:
        self.discard(channel)
        channel.evict()
