"""What a plug-in declares: the config is held to it, `inject` grants it, and its forward holds it."""

import sys
from functools import partial
from types import ModuleType

import pytest
import trio

import forward
from forward.daemon.source import Source
from forward.forwarders import registry
from forward.manifests.rbac import forward_rights
from tests.support.chart import load_objects, of_kind
from tests.support.inject import pod, with_config
from tests.support.running import examples, save
from tests.unit.daemon.test_reload import open_rig
from tests.unit.daemon.test_run import echoes, until

OTHERS = """
class Declared(Switchboard):
    needs = staticmethod(lambda spec: spec.options["declare"]())


class Roamer(Switchboard):
    async def handle(self, client, context):
        target = forward.Target.pod("p", port=7, cluster=(await client.receive_some()).decode())
        await forward.pump(client, await context.open_stream(target))
"""


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    """The plug-ins of docs/plugins.md."""
    monkeypatch.setitem(sys.modules, "banner", module := ModuleType("banner"))
    exec("".join(examples("plugins.md", "python")) + OTHERS, vars(module))
    added = {name.lower(): partial(getattr, module, name) for name in ("Regions", "Declared", "Roamer")}
    monkeypatch.setattr(registry, "_plug_ins", lambda: added)


def regions(clusters="[]", file="/etc/regions/greeting"):
    options = f"{{namespace: shop, clusters: {clusters}, greetingFile: {file}}}"
    return with_config(f"listen: 7000, protocol: regions, options: {options}")


def declaring(declare):
    return forward.ForwardSpec("a", protocol="declared", options={"declare": declare})


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (regions("[est]", "f.yaml"), r"options\.clusters\[0\]: there is no cluster 'est'; did you mean east"),
        (regions(file="absent"), r"options\.greetingFile: there is no readable file .*absent"),
        (regions().replace("listen", "target: {name: a}, listen"), r"target: .*drop the target"),
    ],
)
def test_a_config_that_lacks_what_is_declared_is_refused_at_the_setting(tmp_path, config, words):
    with pytest.raises(forward.ConfigError, match=words):
        Source(str(save(tmp_path / "f.yaml", config + "\nclusters: {east: {}}"))).load()


def test_inject_grants_the_declared_rights_and_wants_the_declared_files(inject):
    with pytest.raises(forward.ConfigError, match="/etc/regions/greeting"):
        inject(pod(), "-n", "a", config=regions())
    output = inject(pod(), "-n", "a", "--secret", "greeting:/etc/regions", config=regions())
    [role] = of_kind(load_objects(output), "Role")
    granted = {resource for rule in role["rules"] for resource in rule["resources"]}
    assert role["metadata"]["namespace"] == "shop"
    assert granted == {"services", "endpointslices", "pods/portforward", "services/proxy"}
    assert not [line for line in inject.warnings if "plug-in" in line]


def test_inject_says_that_it_cannot_ask_a_plug_in_that_is_not_installed(inject):
    inject(pod(), config=with_config("listen: 7000, protocol: absent"))
    assert any("the plug-in absent is not installed here" in line for line in inject.warnings)


def test_rights_are_spread_over_the_namespaces_and_none_are_for_another_cluster():
    needs = forward.Needs(
        targets=[forward.Target.pod("p", transport="portforward"), forward.Target.pod("q", cluster="far")],
        namespaces=["a", "b"],
        rights=[forward.Right("", "configmaps", ["get"], "routes")],
    )
    assert {
        (each.resource, each.name, each.namespace) for each in forward_rights(declaring(lambda: needs))
    } == {
        ("configmaps", "routes", None),
        *((resource, "p", namespace) for resource in ("pods", "pods/portforward") for namespace in "ab"),
    }


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda: {"clusters": []}, "must return a forward.Needs"),
        (lambda: forward.Needs(clusters="prod"), "clusters takes a list"),
        (lambda: forward.Needs(targets=["svc/web"]), "takes a forward.Target"),
        (lambda: forward.Needs(namespaces=["a b"]), "not a valid namespace"),
        (lambda: forward.Needs(rights=[forward.Right("", "pods", "get")]), "verbs takes a list"),
        (lambda: 1 / 0, "the forwarder for declared failed.*ZeroDivisionError"),
    ],
)
def test_a_wrong_declaration_is_a_config_error(declare, words):
    with pytest.raises(forward.ConfigError, match=words):
        registry.needs_of(declaring(declare))


async def test_a_cluster_that_a_client_picks_is_held_until_its_forward_has_drained(tmp_path):
    def config(kubeconfig):
        roamer = {"name": "a", "listen": 0, "protocol": "roamer"}
        return {"clusters": {"far": {"kubeconfig": kubeconfig}}, "forwards": [roamer]}

    async def visit():
        stream = await trio.open_tcp_stream("127.0.0.1", rig.state.engine.forwards["a"].listener.port)
        await stream.send_all(b"far")
        return stream, await stream.receive_some()

    async with open_rig(tmp_path) as rig:
        _, east, west = rig.apis
        await rig.reload(config("east"))
        assert not rig.state.engine.clusters.current()
        old, old_greeting = await visit()
        await rig.reload(config("west"))
        new, new_greeting = await visit()
        assert (old_greeting, new_greeting) == (b"east p\n", b"west p\n")
        assert await echoes(old)
        await old.aclose()
        await until(lambda: not east.watches)
        assert west.watches and await echoes(new)
        await new.aclose()
