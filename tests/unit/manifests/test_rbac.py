import pytest

from forward.manifests.rbac import forward_rights, role_rules, target_rights
from forward.model.spec import ForwardSpec, Route
from forward.model.target import Target
from forward.model.tls import Tls

LOOK, ANY = "list,watch", "get,create,update,patch,delete"
SLICES, TUNNEL = f"{LOOK} endpointslices.discovery.k8s.io", "create pods/portforward"


def in_words(rights):
    return {
        f"{','.join(r.verbs)} {r.resource}{r.group and '.'}{r.group} {r.name or ''}".strip() for r in rights
    }


@pytest.mark.parametrize(
    ("target", "protocol", "expected"),
    [
        (Target.service("a"), "tcp", {f"{LOOK} services a", SLICES, TUNNEL}),
        (Target.service(selector="a"), "tcp", {f"{LOOK} services", SLICES, TUNNEL}),
        (
            Target.service("a", port=80),
            "http",
            {f"{LOOK} services a", SLICES, TUNNEL, f"{ANY} services/proxy a:80"},
        ),
        (Target.service("a", scheme="https", tls=Tls("ca")), "http", {f"{LOOK} services a", SLICES, TUNNEL}),
        (
            Target.service("a", scheme="https", tls=Tls(secret="s")),
            "http",
            {f"{LOOK} secrets s", f"{LOOK} services a", SLICES, TUNNEL},
        ),
        (Target.service("a", token_file="t"), "http", {f"{LOOK} services a", SLICES, TUNNEL}),
        (Target.url("https://a", tls=Tls(secret="s")), "http", {f"{LOOK} secrets s"}),
        (Target.service("a", transport="direct"), "http", {f"{LOOK} services a", SLICES}),
        (Target.service("a", port="www", transport="proxy"), "http", {f"{ANY} services/proxy a:www"}),
        (
            Target.service("a", port=443, scheme="https", transport="proxy"),
            "http",
            {f"{ANY} services/proxy https:a:443"},
        ),
        (Target.service("a", transport="proxy"), "http", {f"{LOOK} services a", f"{ANY} services/proxy"}),
        (
            Target.service("a", port=80, transport="proxy", balance="one"),
            "http",
            {f"{LOOK} services a", SLICES, f"{ANY} pods/proxy"},
        ),
        (Target.pod("a"), "tcp", {f"{LOOK} pods a", f"{TUNNEL} a"}),
        (Target.pod("a", port=80, transport="proxy"), "http", {f"{ANY} pods/proxy a:80"}),
        (Target.pod("a", port="www", transport="proxy"), "http", {f"{LOOK} pods a", f"{ANY} pods/proxy"}),
        (Target.parse("deploy/a"), "tcp", {f"{LOOK} deployments.apps a", f"{LOOK} pods", TUNNEL}),
        (
            Target.parse("job/a", transport="proxy"),
            "http",
            {f"{LOOK} jobs.batch a", f"{LOOK} pods", f"{ANY} pods/proxy"},
        ),
        (Target.node("a"), "http", {f"{ANY} nodes/proxy a"}),
        (Target.node("a", port=22, transport="direct"), "tcp", {f"{LOOK} nodes a"}),
        (Target.url("http://a"), "http", set()),
    ],
    ids=lambda value: "" if isinstance(value, set) else str(value),
)
def test_a_target_gets_just_what_its_transport_needs(target, protocol, expected):
    assert in_words(target_rights(target, protocol)) == expected


def test_rights_are_in_the_targets_namespace_and_none_are_for_another_cluster():
    routes = (
        Route(target=Target.pod("b", namespace="data")),
        Route(target=Target("pod", "c", cluster="prod")),
    )
    rights = forward_rights(ForwardSpec("f", protocol="http", target=Target.pod("a"), routes=routes))
    assert {(right.name, right.namespace) for right in rights if right.name} == {("a", None), ("b", "data")}


def test_a_gateway_gets_rights_in_the_namespaces_that_it_allows():
    options = {"allowNamespaces": ["a", "b"], "transport": "portforward"}
    rights = forward_rights(ForwardSpec("f", protocol="gateway", options=options))
    assert in_words(rights) == {f"{LOOK} services", f"{LOOK} pods", TUNNEL}
    assert {right.namespace for right in rights} == {"a", "b"}


def test_a_gateway_that_allows_nodes_may_leave_the_choice_of_pod_to_the_apiserver():
    rights = forward_rights(ForwardSpec("f", protocol="gateway", options={"allowNodes": True}))
    proxies = {right.resource for right in rights if right.resource.endswith("/proxy")}
    assert proxies == {"pods/proxy", "services/proxy", "nodes/proxy"}


@pytest.mark.parametrize("no", [False, "false", "no", "Off"])
def test_a_gateway_gets_no_more_for_the_way_that_no_is_written(no):
    rights = forward_rights(ForwardSpec("f", protocol="gateway", options={"allowNodes": no}))
    assert {right.resource for right in rights if right.resource.endswith("/proxy")} == {"pods/proxy"}


def test_rules_pool_names_until_one_target_needs_every_object():
    def names(*targets):
        rules = role_rules(right for target in targets for right in target_rights(target, "tcp"))
        return [rule.get("resourceNames") for rule in rules]

    assert names(Target.pod("b"), Target.pod("a"), Target.pod("a")) == [["a", "b"], ["a", "b"]]
    assert names(Target.pod("a"), Target.pod(selector="x")) == [None, None]
