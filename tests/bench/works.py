"""Which contender does which work."""

import compileall
import resource
from pathlib import Path

import forward
from tests.bench import ceiling, endpoints, idle, tenants, work
from tests.bench.contenders import HTTP, TCP, TEMPORARY

_LEADERS = ("forward", "forward relay", "kubectl")

WORKS = {
    "download": [(work.download, name) for name in TCP + HTTP] + [(ceiling.download, "ceiling")],
    "upload": [(work.upload, name) for name in TCP],
    "one": [(work.one_connection, name) for name in TCP],
    "many": [(work.many_connections, name) for name in (*TCP, *HTTP, "forward tcp")],
    "new": [(work.new_connections, name) for name in TCP],
    "far-clients": [(work.new_connections_from_far_clients, name) for name in _LEADERS],
    "far-download": [(work.download_from_afar, name) for name in _LEADERS],
    "running": [(work.beside_a_running_download, name) for name in _LEADERS],
    "cut": [(work.across_a_cut_link, "forward relay")],
    "far": [(work.first_byte_from_afar, name) for name in TCP],
    "stalled": [(work.beside_a_stalled_download, name) for name in TCP],
    "start": [(work.start_up, name) for name in (*TCP, "forward tcp")],
    "service-start": [(work.start_for_a_service, name) for name in ("forward tcp", "kubectl")],
    "idle-requests": [(idle.requests_of_idle_services, "forward")],
    "temporary": [(work.start_up, TEMPORARY)],
    "burst": [(work.cold_burst, name) for name in TCP],
    "endpoints": [(endpoints.many_endpoints, "forward tcp")],
    "library": [],
    # Last, since the control plane stays swollen afterwards.
    "idle-cpu": [(idle.cpu_of_idle_clusters, "forward")],
    "tenants": [(tenants.many_tenants, "forward gateway")],
    "held": [(work.held_connections, name) for name in _LEADERS],
}


def prepare():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # An installed package has its bytecode. This one is editable, and Python may be told to write none.
    compileall.compile_dir(Path(forward.__file__).parent, quiet=1)
