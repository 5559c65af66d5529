"""The far end of a port-forward, in the manner of each container runtime, and of Teleport in front of one.

`MANNERS` names them. Each class follows the upstream files that it cites, and the faults follow from that:
a pod's close shows a second late, a connection is cut a second after a FIN, and DATA that nobody reads any
more holds its worker for good.
"""

import contextlib

import trio

from tests.support.pod_socket import PodSocket
from tests.support.spdy import Session

FRAME = 32 * 1024


class PodGone(Exception):
    pass


class RuntimeFailure(Exception):
    """A pod's handler raises it to have the runtime fail in these words."""


class _Server:
    """One tunnel. `find_handler(port)` gives a pod's handler, or None, or raises PodGone.

    Handlers run in the nursery `pods`, since a pod outlives its tunnels. `second` is the runtime's one wait.
    """

    def __init__(self, link, find_handler, pods, second):
        self.connections = 0
        self.closed = False
        self._find_handler, self._pods, self._second = find_handler, pods, second
        self._session, self._pairs = Session(link, self._pair_up), {}

    @property
    def pings(self):
        return self._session.pings

    async def serve(self):
        try:
            async with trio.open_nursery() as self._nursery:
                await self._run()
                self._nursery.cancel_scope.cancel()
        finally:
            self.closed = True

    async def _run(self):
        await self._session.run()

    def _pair_up(self, stream):
        pair = self._pairs.setdefault(stream.headers["requestid"], {})
        pair[stream.headers["streamtype"]] = stream
        if len(pair) == 2:
            del self._pairs[stream.headers["requestid"]]
            self.connections += 1
            self._nursery.start_soon(self._handle, int(stream.headers["port"]), pair["data"], pair["error"])


class Containerd16(_Server):
    """sandbox_portforward_linux.go, and portforward/httpstream.go."""

    GONE = (
        'failed to find sandbox "5a4d" in store: not found',
        'network namespace for sandbox "5a4d" is closed',
    )
    PREFIX = 'failed to execute portforward in network namespace "/var/run/netns/cni-0": '
    REFUSED = (
        'failed to connect to localhost:{port} inside namespace "5a4d", '
        "IPv4: dial tcp4 127.0.0.1:{port}: connect: connection refused "
        "IPv6 dial tcp6 [::1]:{port}: connect: connection refused "
    )
    BROKEN = "tcp4 127.0.0.1:40000->127.0.0.1:{port}: {error}"

    async def _handle(self, port, data, errors):
        try:
            problem = await self._forward(port, self._find_handler(port), data)
        except PodGone as gone:
            problem = self.GONE[gone.args[0] % len(self.GONE)]
        text = problem and f"error forwarding port {port} to pod 5a4d, uid : {problem}".encode()
        await self._report(text, data, errors)

    async def _forward(self, port, handler, data):
        """Return what went wrong, if anything."""
        problem = await self._relay(port, handler, data) if handler else self.REFUSED.format(port=port)
        await data.close()
        return problem and self.PREFIX + problem

    async def _report(self, text, data, errors):
        if text:
            await errors.write(text)
        await errors.close()
        await data.close()

    async def _relay(self, port, handler, data):
        ours, theirs = PodSocket.pair()
        self._pods.start_soon(_run_pod, handler, theirs)
        report, results = trio.open_memory_channel(2)

        async def copy(direction):
            try:
                await direction(data, ours)
            except trio.BrokenResourceError as broken:
                [error] = broken.args
                known = not isinstance(error, RuntimeFailure)
                report.send_nowait(self.BROKEN.format(port=port, error=error) if known else str(error))
            else:
                report.send_nowait(None)

        # Nothing stops the copies at the end. So the upward one takes one late frame, and then fails.
        self._nursery.start_soon(copy, self._copy_up)
        self._nursery.start_soon(copy, self._copy_down)
        with contextlib.closing(ours):
            return await self._await_end(results)

    async def _await_end(self, results):
        problem, other = await results.receive(), None
        with trio.move_on_after(self._second):
            other = await results.receive()
        return problem or other

    async def _copy_up(self, data, pod):
        while frame := await data.read():
            await pod.send_all(frame)

    async def _copy_down(self, data, pod):
        while chunk := await pod.receive_some(FRAME):
            await data.write(chunk)


class Containerd17(Containerd16):
    """A reset or a broken pipe resets both streams, with no text."""

    async def _report(self, text, data, errors):
        if text and text.endswith((b"reset by peer", b"broken pipe")):
            await data.reset()
            await errors.reset()
        else:
            await super()._report(text, data, errors)


class Containerd21(Containerd16):
    """Any failure resets both streams. The worker is freed first, so PINGs can overtake the text."""

    async def _report(self, text, data, errors):
        if not text:
            return await super()._report(text, data, errors)
        data.stop_input()
        await trio.sleep(self._second / 100)
        await errors.write(text)
        await data.reset()
        return await errors.reset()


class Crio(Containerd16):
    """server/container_portforward.go, and internal/oci/runtime_oci_linux.go. It drains the data stream."""

    GONE = (
        "PodSandbox with ID starting with 5a4d not found: ID does not exist",
        "network namespace path of sandbox 5a4d is empty",
        "could not find sandbox 5a4d",
        "sandbox 5a4d is not running",
    )
    PREFIX = 'port forward into network namespace "/var/run/netns/0c1e": '
    REFUSED = (
        "failed to connect to localhost:{port} inside namespace 5a4d: "
        "dial tcp [::1]:{port}: connect: connection refused"
    )

    async def _report(self, text, data, errors):
        data.stop_input()
        await trio.sleep(self._second / 100)
        await super()._report(text, data, errors)


class Kata(Crio):
    """CRI-O's internal/oci/runtime_vm.go, which forwards nothing."""

    async def _forward(self, port, handler, data):
        return None


class CriDockerd(Containerd16):
    """streaming/streaming_others.go. It runs socat, whose input is a pipe that is filled from the start."""

    GONE = ("container not running (5a4d)", "Error response from daemon: No such container: 5a4d")
    PREFIX = "exit status 1: 2025/01/01 12:00:00 socat[4242] E "
    REFUSED = "connect(5, AF=2 127.0.0.1:{port}, 16): Connection refused\n"
    BROKEN = "{error}\n"
    PIPE = 64 * 1024

    async def _forward(self, port, handler, data):
        if handler:
            problem = await self._relay(port, handler, data)
            return problem and self.PREFIX + problem
        with trio.move_on_after(self._second / 50):  # socat starts
            taken = 0
            while taken < self.PIPE and (frame := await data.read()):
                taken += len(frame)
            await trio.sleep_forever()
        return self.PREFIX + self.REFUSED.format(port=port)

    async def _await_end(self, results):
        if problem := await results.receive():
            return problem
        with trio.move_on_after(self._second / 2):
            return await results.receive()
        return None

    async def _copy_up(self, data, pod):
        await super()._copy_up(data, pod)
        await pod.send_eof()


class Teleport(_Server):
    """lib/kube/proxy/portforward_spdy.go. It answers PINGs, and has its own tunnel to containerd 1.6."""

    async def _run(self):
        ours, theirs = PodSocket.pair()
        self._onward = Session(ours)
        runtime = Containerd16(theirs, self._find_handler, self._pods, self._second)
        self._nursery.start_soon(runtime.serve)
        self._nursery.start_soon(self._onward.run)
        await super()._run()

    async def _handle(self, port, data, errors):
        onward = []
        with trio.move_on_after(30 * self._second):
            onward = [await self._onward.open(stream.headers) for stream in (errors, data)]
        if onward:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._join_errors, errors, onward[0])
                await _join(data, onward[1])
        else:
            await errors.write(f"error creating error stream for port {port}".encode())
        await data.close()
        await errors.close()

    async def _join_errors(self, ours, theirs):
        await theirs.close()
        while text := await theirs.read():
            await ours.write(text)


class OldTeleport(Teleport):
    """Before July 2025 it joined the error streams like the data streams, so the client's FIN ends both."""

    async def _join_errors(self, ours, theirs):
        await _join(ours, theirs, after_end=False)


async def _join(one, other, after_end=True):
    """Teleport's ProxyConn: the end of either direction sends a FIN both ways, and the other copy goes on."""

    async def copy(source, sink):
        while frame := await source.read():
            if after_end or not sink.finished:
                await sink.write(frame)
        await one.close()
        await other.close()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(copy, one, other)
        await copy(other, one)


async def _run_pod(handler, stream):
    try:
        await handler(stream)
    except ConnectionResetError:
        stream.reset()
    except RuntimeFailure as failure:
        stream.reset(failure)
    except trio.BrokenResourceError:
        pass  # it wrote after the end
    finally:
        stream.close()


MANNERS = {
    "containerd-1.6": Containerd16,
    "containerd-1.7": Containerd17,
    "containerd-2.1": Containerd21,
    "cri-o": Crio,
    "cri-dockerd": CriDockerd,
    "kata": Kata,
    "teleport": Teleport,
    "old-teleport": OldTeleport,
}
