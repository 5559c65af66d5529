"""The plug-in of docs/plugins.md, found by its entry point."""

import json
import ssl
import tomllib

import pytest
import yaml

from tests.support.backends import Issuer
from tests.support.clients import connect, read_to_end, read_until
from tests.support.running import Running, examples, save

[GREETER] = yaml.safe_load(examples("plugins.md", "yaml")[0])["forwards"]
OTHERS = """
class Tail(Lookup):
    async def handle(self, client, context):
        async with context.stream("GET", self.target, "/events/1000?every=0.1", body_timeout=None) as events:
            async for chunk in events:
                await client.send_all(chunk)


class Broken(Banner):
    async def handle(self, client, context):
        raise KeyError("oops")
"""


@pytest.fixture
def installed(tmp_path):
    """The environment in which the package is installed, laid out as pip would."""
    project = tomllib.loads(examples("plugins.md", "toml")[0])["project"]
    info = tmp_path / "site" / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n".format_map(project)
    )
    [(group, points)] = project["entry-points"].items()
    points |= {
        name.lower(): f"banner:{name}" for name in ("Broken", "Lookup", "Tail", "Switchboard", "Regions")
    }
    lines = [f"{name} = {value}" for name, value in points.items()]
    (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *lines]))
    (info.parent / "banner.py").write_text("".join(examples("plugins.md", "python")) + OTHERS)
    return {"PYTHONPATH": info.parent}


def test_the_plug_in_serves_and_a_broken_one_harms_only_its_own_connection(forward, installed, tmp_path):
    forwards = [GREETER | {"listen": 0}, GREETER | {"name": "broken", "listen": 0, "protocol": "broken"}]
    running = Running(forward, tmp_path, {"forwards": forwards}, env=installed)
    with connect(running.port("greeter")) as connection:
        assert read_until(connection) == b"welcome\n"
        with pytest.raises(ConnectionResetError), connect(running.port("broken")) as doomed:
            doomed.recv(1)
        connection.sendall(b"ping\n")
        assert read_until(connection) == b"ping\n"
    assert running.metric('forward_bytes_total{direction="sent",forward="greeter"}') == len("welcome\nping\n")
    assert running.forward("broken")["lastError"] == "the broken forwarder failed: KeyError('oops')"


def test_the_plug_in_serves_on_a_tls_listener(forward, installed, tmp_path):
    issuer = Issuer()
    for name, text in issuer.issue("localhost").items():
        (tmp_path / name).write_text(text)
    guarded = GREETER | {"listen": 0, "tls": {"certFile": "tls.crt", "keyFile": "tls.key"}}
    running = Running(forward, tmp_path, {"forwards": [guarded]}, env=installed)
    context = ssl.create_default_context(cadata=issuer.pem)
    with context.wrap_socket(connect(running.port("greeter")), server_hostname="localhost") as connection:
        assert read_until(connection) == b"welcome\n"
        connection.sendall(b"ping\n")
        assert read_until(connection) == b"ping\n"


def test_a_plug_in_sends_requests_and_its_log_lines_appear(forward, installed, tmp_path):
    target = {"name": "app", "port": "http"}
    forwards = [
        {"name": name, "listen": 0, "protocol": name, "target": target} for name in ("lookup", "tail")
    ]
    running = Running(forward, tmp_path, {"forwards": forwards}, "--log-format", "json", env=installed)
    with connect(running.port("lookup")) as connection:
        connection.sendall(b"/orders\n")
        assert json.loads(read_to_end(connection))["target"] == "/orders"
    with connect(running.port("tail")) as connection:
        assert read_until(connection).startswith(b"data:")
    running.process.wait_for_log(
        '"level": "info", "message": "lookup: /orders gave 200", "forward": "lookup"'
    )


def test_a_plug_in_restricts_the_targets_that_its_clients_choose(forward, installed, tmp_path):
    config = {"forwards": [{"name": "any", "listen": 0, "protocol": "switchboard"}]}
    running = Running(forward, tmp_path, config, env=installed)
    with connect(running.port("any"), b"app 7001\n") as connection:
        assert read_until(connection).startswith(b"app-")
    with pytest.raises(ConnectionResetError), connect(running.port("any"), b"web 80\n") as refused:
        refused.recv(1)
    running.process.wait_for_log(r"port 8080 of pod/web-\S+ is not one of the app's")


def test_check_asks_the_plug_in_and_knows_it_only_when_installed(forward, installed, tmp_path):
    file = save(tmp_path / "forward.yaml", examples("plugins.md", "yaml")[0].replace("welcome", "[1]"))
    asked, unknown = (forward.start("run", "-f", file, "--check", env=env) for env in (installed, {}))
    assert [asked.wait(), unknown.wait()] == [2, 2]
    assert asked.stderr == f"error: {file}:2: forwards[0].options.text: the option text takes a string\n"
    assert "no forwarder has the protocol 'banner'" in unknown.stderr


def test_a_plug_in_reaches_the_clusters_that_it_declares(forward, installed, tmp_path):
    (tmp_path / "greeting").write_text("which region?\n")
    options = {"clusters": ["east"], "namespace": "default", "greetingFile": "greeting"}
    regions = {"name": "regions", "listen": 0, "protocol": "regions", "options": options}
    running = Running(forward, tmp_path, {"clusters": {"east": {}}, "forwards": [regions]}, env=installed)
    running.wait_for(lambda status: sum(each["up"] for each in status["clusters"]) == 2, "both clusters")
    with connect(running.port("regions"), b"east\n") as connection:
        assert read_until(connection) == b"which region?\n"
        running.process.wait_for(
            lambda: running.metric('forward_tunnels{cluster="east",state="in_use"}'), "a tunnel to east"
        )
        connection.sendall(b"ping\n")
        assert read_until(connection) == b"ping\n"
