"""`hostnames` in a config, and the lines that `forward hosts` makes of them."""

import errno
import ipaddress
import socket
from contextlib import suppress
from pathlib import Path

import pytest
import trio
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from forward.cli.root import group
from forward.config.load import parse_config
from forward.daemon import missing
from forward.daemon.serve import open_daemon
from forward.daemon.source import Source
from forward.forwarders.registry import needs_of
from forward.model.dns import parse_hostname
from forward.model.errors import ConfigError, ListenError
from forward.model.names import address_for, host_aliases
from forward.model.spec import ClusterSpec, Listen
from forward.model.target import Target
from forward.net.listen import Listener
from tests.support.running import examples, save

FROZEN = Path(__file__).parents[1] / "data/config-v1-hostnames.yaml"
RIVALS = "s3157.data.svc", "s6858.data.svc"  # both come to 127.190.244.78


def parse(text):
    return parse_config(text, "f.yaml", Path(), needs_of=needs_of).forwards


def forwards(*entries):
    return parse("forwards:\n" + "".join(f"  - {{name: f{n}, {each}}}\n" for n, each in enumerate(entries)))


def run(*arguments):
    return CliRunner().invoke(group, list(map(str, arguments)), catch_exceptions=False).stdout


def test_the_frozen_file_keeps_its_addresses_targets_and_lines():
    assert [(str(each.listen), each.target) for each in parse(FROZEN.read_text())] == [
        ("127.145.160.147:5432", Target.service("postgres", namespace="data", port=5432)),
        (
            "127.253.177.28:6379",
            Target("service", "redis", namespace="data", port=6379, hostname="redis-0", cluster="prod"),
        ),
        ("127.209.196.62:443", Target.service("api", port=8443)),
        ("localhost:80", Target.service("web", namespace="shop", port=80)),
    ]
    assert run("hosts", "-f", FROZEN).splitlines() == [
        "127.145.160.147 postgres.data.svc postgres.data postgres.data.svc.cluster.local postgres",
        "127.253.177.28 redis-0.redis.data.svc redis-0.redis.data redis-0.redis.data.svc.cluster.local",
        "127.209.196.62 api.example.com",
        "127.0.0.1 old.example.com web.shop.svc web.shop web.shop.svc.cluster.local",
    ]


def test_the_example_of_the_page_loads():
    [example] = examples("hostnames.md", "yaml")
    assert len(host_aliases(parse(example))) == 3


@given(st.text() | st.text("aZ0-._*: \n\N{KELVIN SIGN}", max_size=6))
def test_any_text_is_refused_or_is_one_safe_word_with_a_loopback_address(text):
    with suppress(ConfigError):
        name = parse_hostname(text)
        assert set(name) <= set("abcdefghijklmnopqrstuvwxyz0123456789-.") and text.isascii()
        assert parse_hostname(name) == name
        _, first, _, last = address = ipaddress.ip_address(address_for(name)).packed
        assert address[0] == 127 and 0 < first < 255 and 0 < last < 255


@pytest.mark.parametrize(
    ("written", "fields"),
    [
        ("{}", {"name": "db", "hostname": "db-0"}),
        (
            "{name: other, namespace: n, port: p}",
            {"name": "other", "hostname": "db-0", "namespace": "n", "port": "p"},
        ),
        ("{selector: a=b}", {"selector": "a=b", "hostname": "db-0"}),
        ("{kind: sts}", {"kind": "sts", "name": "db", "hostname": "db-0"}),
        ("{kind: pod}", {"kind": "pod", "name": "db-0"}),
        ("{kind: pod, name: other}", {"kind": "pod", "name": "other"}),
        ("{kind: node, name: n}", {"kind": "node", "name": "n", "namespace": None, "port": None}),
    ],
)
def test_a_cluster_name_gives_only_what_the_target_leaves_out(written, fields):
    [forward] = forwards(f"listen: 5432, hostnames: [db-0.db.data.svc], target: {written}")
    assert forward.target == Target(**{"kind": "service", "namespace": "data", "port": 5432} | fields)


def test_a_gateway_a_url_and_a_name_outside_the_cluster_imply_no_target():
    found = forwards(
        "listen: 1, hostnames: [a.b.svc], protocol: gateway",
        "listen: 2, hostnames: [a.b.svc], target: {url: 'http://example.com'}",
        "listen: 3, hostnames: [db.data]",
    )
    assert [each.target for each in found] == [None, Target.url("http://example.com"), None]


def test_a_forwards_names_are_in_the_domain_of_its_targets_cluster():
    found = parse(FROZEN.with_name("config-v1-domains.yaml").read_text())
    assert [each.target.name for each in found] == ["a", "b", "c"]
    assert host_aliases(found) == {
        address_for("a.x.svc"): ["a.x.svc", "a.x", "a.x.svc.corp.internal"],
        address_for("b.x.svc"): ["b.x.svc", "b.x", "b.x.svc.corp.internal"],
        address_for("c.x.svc"): ["c.x.svc", "c.x", "c.x.svc.k8s", "d.x.svc.cluster.local"],
    }


def test_the_flag_replaces_the_configs_domain_but_not_a_clusters_own(tmp_path):
    text = FROZEN.with_name("config-v1-domains.yaml").read_text().replace("a.x.svc.corp.internal", "a.x.svc")
    lines = run(
        "hosts", "-f", save(tmp_path / "f.yaml", text), "--cluster-domain", "cluster.local"
    ).splitlines()
    assert [line.split()[3] for line in lines] == [
        "a.x.svc.cluster.local",
        "b.x.svc.cluster.local",
        "c.x.svc.k8s",
    ]


@pytest.mark.parametrize("domain", ["", ".", "a b", "a..b", "*.local", "10.0.0.1", "a/b"])
def test_a_wrong_cluster_domain_is_refused_at_its_place(domain):
    with pytest.raises(ConfigError, match=r"clusterDomain: .* is not a cluster domain"):
        parse(f"clusterDomain: '{domain}'\nforwards: []")


def test_two_names_may_have_one_port_and_one_name_two_ports():
    found = forwards(
        "listen: 80, hostnames: [a.x.svc]",
        "listen: 80, hostnames: [b.x.svc]",
        "listen: 81, hostnames: [a.x.svc.cluster.local, a]",
    )
    assert list(host_aliases(found).values()) == [
        ["a.x.svc", "a.x", "a.x.svc.cluster.local", "a"],
        ["b.x.svc", "b.x", "b.x.svc.cluster.local"],
    ]


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ([f"listen: {n + 1}, hostnames: [{name}]" for n, name in enumerate(RIVALS)], r":3: .*line 2 collide"),
        (["listen: 1, hostnames: [a.x.svc]", "listen: 2, hostnames: [b, a.x]"], r"\[1\]: a.x would have two"),
        (["listen: 1, hostnames: [a.x.svc]", "listen: 'localhost:2', hostnames: [a.x.svc]"], "two addresses"),
        (["listen: 1, hostnames: [a.x.svc]"] * 2, "is taken by"),
        (["listen: 1, hostnames: [a.x.svc]", "listen: '0.0.0.0:1'"], "is taken by"),
        (["listen: 'unix:a', hostnames: [a]"], "listen: a host name needs an IP address"),
        (["listen: 'box:1', hostnames: [a]"], "listen: a host name needs an IP address"),
        (["listen: 1, hostnames: [a.b], target: {url: 'http://A.b:1'}"], "url: .* lead back"),
        (["listen: 1, hostnames: [LocalHost]"], "has its address already"),
        *(
            ([f"listen: 1, hostnames: ['{name}']"], r"hostnames\[0\]: .* is not a host name")
            for name in ("", "a:80", "*.a", "10.0.0.1", "a b", "a_b", "a" * 64, "a." * 127 + "a")
        ),
        (["listen: 1, hostnames: [a, null]"], r"hostnames\[1\]"),
    ],
)
def test_a_wrong_name_or_address_is_refused_at_its_place(entries, words):
    with pytest.raises(ConfigError, match=words):
        forwards(*entries)


def test_hosts_refuses_a_config_with_no_names(tmp_path):
    with pytest.raises(ConfigError, match="has hostnames"):
        run("hosts", "-f", save(tmp_path / "f.yaml", {"forwards": []}))


@pytest.mark.parametrize(
    ("number", "cure"),
    [
        (errno.EADDRNOTAVAIL, "macOS .* sudo ifconfig lo0 alias 127.1.2.3"),
        (errno.EACCES, "ip_unprivileged_port_start=80"),
        (errno.EADDRINUSE, "listens on all addresses"),
    ],
)
def test_an_address_that_cannot_be_bound_comes_with_its_cure(monkeypatch, number, cure):
    def bind(*_):
        raise OSError(number, "no")

    monkeypatch.setattr(socket.socket, "bind", bind)
    with pytest.raises(ListenError, match=cure):
        Listener(Listen(80, ("127.1.2.3",)), None, None)


async def test_a_reload_that_adds_a_name_says_that_it_leads_nowhere_yet(
    tmp_path, monkeypatch, caplog, nursery
):
    def config(*names):
        forward = {"name": "a", "listen": "127.0.0.1:0", "target": {"url": "http://a"}, "hostnames": names}
        return save(tmp_path / "f.yaml", {"forwards": [forward]})

    monkeypatch.setattr(missing, "HOSTS", save(tmp_path / "hosts", "127.0.0.1\tOLD # new\n\n10.0.0.1 new\n"))
    async with open_daemon(Source(str(config("old"))), ClusterSpec()) as daemon:
        changed = daemon.state.changed
        nursery.start_soon(daemon.run)
        await changed.wait()
        config("old", "new")
        daemon.reloader.ask()
        with trio.fail_after(20):
            while "new pod" not in caplog.text:  # noqa: ASYNC110
                await trio.sleep(0.01)
        nursery.cancel_scope.cancel()
    [warning] = [line for line in caplog.messages if "new pod" in line]
    assert "does not lead here for new;" in warning
