"""Which pods a target means: the rules as plain functions, over objects that are written out here."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forward.kube.trim import trim
from forward.model.errors import Forbidden, ForwardError, NoEndpoint, NotFound
from forward.model.target import Target
from forward.resolve.rules import proxy_endpoints, stream_endpoints
from forward.resolve.sticky import StickyProxyRule
from tests.support.objects import labels_match

WEB = Target.service("web", port=80, namespace="shop")
SELECTOR = {"app": "web"}


class View:
    """Holds the collections that it is given, and forbids the others."""

    cluster_domain = "cluster.local"

    def __init__(self, node=None, **collections):
        self.node, self._collections = node, collections

    def expect(self, query):
        pass

    def objects(self, query):
        if (items := self._collections.get(query.path.rpartition("/")[2])) is None:
            raise Forbidden(query.path)
        return [
            trim(item)
            for item in items
            if query.name in (None, item["metadata"]["name"])
            and labels_match(query.labels or "", item["metadata"].get("labels", {}))
        ]


def pod(name, ready=True, terminating=False, ports=(), since=None, metadata=(), spec=(), **status):
    deletion = {"deletionTimestamp": "2030-01-01T00:00:00Z"} if terminating else {}
    condition = {"type": "Ready", "status": str(ready), "lastTransitionTime": since}
    addresses = {"podIP": "10.0.0.1", "podIPs": [{"ip": "10.0.0.1"}]}
    return {
        "metadata": {"name": name, "uid": f"uid-{name}", "labels": SELECTOR, **deletion, **dict(metadata)},
        "spec": {"containers": [{"name": "main", "ports": ports}], **dict(spec)},
        "status": {"phase": "Running", "conditions": [condition], **addresses, **status},
    }


def service(name="web", **spec):
    ports = [{"name": "", "port": 80, "protocol": "TCP", "targetPort": 8080}]
    return {
        "metadata": {"name": name, "labels": {"pool": "yes"}},
        "spec": {"selector": SELECTOR, "ports": ports, "ipFamilies": ["IPv4"], **spec},
    }


def workload(name):
    return {"metadata": {"name": name}, "spec": {"selector": {"matchLabels": SELECTOR}}}


def slices_of(service, pods):
    """What the EndpointSlice controller writes, by its source, with a slice for each pod and family."""
    name, spec = service["metadata"]["name"], service["spec"]
    for pod in pods:
        metadata, status = pod["metadata"], pod["status"]
        if not spec["selector"] or not spec["selector"].items() <= metadata["labels"].items():
            continue
        if status["phase"] in ("Succeeded", "Failed"):
            continue
        serving, terminating = status["conditions"][0]["status"] == "True", "deletionTimestamp" in metadata
        ready = bool(spec.get("publishNotReadyAddresses")) or (serving and not terminating)
        entry = {
            "conditions": {"ready": ready, "serving": serving, "terminating": terminating},
            "targetRef": {"kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]},
            "nodeName": pod["spec"].get("nodeName"),
            "hostname": pod["spec"].get("hostname") if pod["spec"].get("subdomain") == name else None,
        }
        ports = [{**port, "port": number} for port in spec["ports"] if (number := target_port(pod, port))]
        for family in spec["ipFamilies"]:
            if ips := [each["ip"] for each in status["podIPs"] if (":" in each["ip"]) == (family == "IPv6")]:
                yield {
                    "metadata": {"name": "any", "labels": {"kubernetes.io/service-name": name}},
                    "addressType": family,
                    "ports": ports,
                    "endpoints": [{**entry, "addresses": ips}],
                }


def target_port(pod, port):
    if isinstance(port["targetPort"], int):
        return port["targetPort"]
    sidecars = [each for each in pod["spec"].get("initContainers", ()) if each["restartPolicy"] == "Always"]
    for container in [*pod["spec"]["containers"], *sidecars]:
        for declared in container["ports"]:
            if (declared["name"], declared["protocol"]) == (port["targetPort"], port["protocol"]):
                return declared["containerPort"]
    return None


def names(target, **collections):
    return [endpoint.name for endpoint in stream_endpoints(target, View(**collections))]


def maybe(usual, *others):
    """Mostly the usual value, or few examples would have any endpoint."""
    return st.sampled_from([usual] * (2 * len(others)) + list(others))


protocols = maybe("TCP", "UDP", "SCTP")
container_ports = st.lists(
    st.fixed_dictionaries(
        {"name": maybe("http", "other"), "containerPort": st.sampled_from([80, 8080]), "protocol": protocols}
    ),
    max_size=2,
)
init_containers = st.fixed_dictionaries(
    {"name": st.just("init"), "restartPolicy": st.sampled_from([None, "Always"]), "ports": container_ports}
)


@st.composite
def any_pod(draw, name):
    ips = draw(maybe(["10.0.0.1"], [], ["fd00::1"], ["fd00::1", "10.0.0.1"]))
    return pod(
        name,
        ready=draw(maybe(True, False)),
        terminating=draw(maybe(False, True)),
        ports=draw(container_ports),
        metadata={"labels": {"app": draw(maybe("web", "other"))}},
        spec={
            "initContainers": draw(st.lists(init_containers, max_size=1)),
            "hostname": draw(maybe("member", None)),
            "subdomain": draw(st.sampled_from([None, "web"])),
            "hostNetwork": draw(st.booleans()),
            "nodeName": draw(maybe("here", "there")),
        },
        phase=draw(maybe("Running", "Pending", "Succeeded", "Failed", "Unknown")),
        podIP=ips[0] if ips else None,
        podIPs=[{"ip": ip} for ip in ips],
    )


@st.composite
def any_service(draw, name, selectors):
    targets = st.sampled_from([80, 8080, "http", "http"])
    return service(
        name,
        selector=draw(selectors),
        ports=[
            {"name": label, "port": number, "protocol": draw(protocols), "targetPort": draw(targets)}
            for label, number in draw(maybe([("www", 80)], [], [("", 80)], [("dns", 80), ("www", 80)]))
        ],
        clusterIP=draw(maybe("10.96.0.1", "None")),
        ipFamilies=draw(maybe(["IPv4"], ["IPv6"], ["IPv6", "IPv4"], ["IPv4", "IPv6"])),
        internalTrafficPolicy=draw(maybe("Cluster", "Local")),
        publishNotReadyAddresses=draw(st.booleans()),
        sessionAffinity=draw(st.sampled_from(["None", "ClientIP"])),
    )


@settings(max_examples=500)
@given(
    st.tuples(any_service("web", st.just(SELECTOR)), any_service("more", maybe(SELECTOR, {"app": "other"}))),
    st.tuples(any_pod("a"), any_pod("b"), any_pod("c")),
    st.builds(
        replace,
        maybe(WEB, replace(WEB, name=None, selector="pool=yes")),
        port=maybe(80, "www", 9000, None),
        hostname=maybe(None, "member", "a"),
        include_unready=st.booleans(),
        balance=st.sampled_from(["auto", "one"]),
    ),
)
def test_pods_give_what_the_slices_would(services, pods, target):
    def outcome(**slices):
        try:
            found = stream_endpoints(target, View("here", services=services, pods=pods, **slices))
        except ForwardError as error:
            return repr(error)
        return found if target.balance == "one" else sorted(found)

    assert outcome() == outcome(endpointslices=[each for one in services for each in slices_of(one, pods)])


def test_service_with_no_selector_does_not_hide_the_pods_of_its_pool():
    pool = Target.service(selector="pool=yes", port=80, namespace="shop")
    assert names(pool, services=[service("bare", selector=None), service()], pods=[pod("a")]) == ["a"]


MIXED = [
    pod("ended", ready=False, terminating=True),
    pod("leaving", terminating=True),
    pod("sealed", ready=False),
    pod("well"),
    pod("done", ready=False, phase="Succeeded"),
]


@pytest.fixture(params=["slices", "pods", "deployment", "label"])
def among(request):
    """From some pods to the names that one kind of target finds among them."""

    def among(pods, **fields):
        target = {
            "deployment": Target("deployment", "web", port=80, namespace="shop"),
            "label": Target.pod(selector=SELECTOR, port=80, namespace="shop"),
        }.get(request.param, WEB)
        slices = {"endpointslices": [*slices_of(service(), pods)]} if request.param == "slices" else {}
        objects = {"services": [service()], "deployments": [workload("web")], "pods": pods, **slices}
        return names(replace(target, **fields), **objects)

    return among


def test_unready_and_terminating_pods_count_only_when_asked_for_and_come_last(among):
    assert among(MIXED) == ["well"]
    assert among(MIXED, include_unready=True) == ["well", "sealed", "leaving"]


def test_error_names_the_flag_only_where_it_would_help(among):
    with pytest.raises(NoEndpoint, match="2 pods run but are not ready; --include-unready"):
        among([MIXED[0], MIXED[2], pod("starting", ready=False)])
    assert among([MIXED[0], MIXED[4]]) == []


def test_with_no_ready_pod_those_that_drain_are_used(among):
    assert among(MIXED[:3]) == ["leaving"]


@pytest.fixture(params=["slices", "pods"])
def behind(request):
    """From a Service and some pods to its endpoints, with and without the right to read slices."""

    def behind(web, pods, node=None, **fields):
        slices = {"endpointslices": [*slices_of(web, pods)][::-1]} if request.param == "slices" else {}
        return stream_endpoints(replace(WEB, **fields), View(node, services=[web], pods=pods, **slices))

    return behind


@pytest.mark.parametrize(
    ("families", "expected"),
    [(["IPv6", "IPv4"], {"fd00::1", "10.0.0.2"}), (["IPv4", "IPv6"], {"10.0.0.1", "10.0.0.2"})],
)
def test_a_pod_is_reached_in_the_services_first_family_if_it_has_that(behind, families, expected):
    both = pod("both", podIPs=[{"ip": "10.0.0.1"}, {"ip": "fd00::1"}])
    pods = [both, pod("one", podIPs=[{"ip": "10.0.0.2"}])]
    assert {each.address for each in behind(service(ipFamilies=families), pods)} == expected


LOCAL = service(internalTrafficPolicy="Local")
NEAR, FAR = pod("near", spec={"nodeName": "here"}), pod("far", spec={"nodeName": "there"})


def test_a_local_traffic_policy_keeps_a_pod_to_its_own_node(behind):
    draining = pod("draining", terminating=True, spec={"nodeName": "here"})
    assert [each.name for each in behind(LOCAL, [FAR, NEAR, draining], "here")] == ["near"]
    assert [each.name for each in behind(LOCAL, [FAR, draining], "here")] == ["draining"]
    with pytest.raises(NoEndpoint, match=r"no pod on this node, here, .* internalTrafficPolicy is Local"):
        behind(LOCAL, [FAR], "here")


def test_a_local_traffic_policy_holds_only_where_the_cluster_ip_would_be_used(behind):
    headless = service(internalTrafficPolicy="Local", clusterIP="None")
    assert len(behind(LOCAL, [FAR, NEAR])) == len(behind(headless, [FAR, NEAR], "here")) == 2
    assert len(behind(service(), [FAR, NEAR], "here")) == 2
    assert [each.name for each in behind(LOCAL, [FAR, NEAR], "here", hostname="far")] == ["far"]


@pytest.mark.parametrize("balance", ["auto", "spread"])
def test_proxy_names_the_pod_on_this_node(balance):
    rule, target = StickyProxyRule(is_required=True), replace(WEB, balance=balance)
    for node, name in (("here", "near"), (None, "web")):
        assert [each.name for each in rule(target, View(node, services=[LOCAL], pods=[FAR, NEAR]))] == [name]
    with pytest.raises(Forbidden, match="internalTrafficPolicy needs"):
        rule(target, View("here", services=[LOCAL]))


def test_named_pod_is_used_for_as_long_as_it_runs():
    everyone = [each["metadata"]["name"] for each in MIXED]
    used = [name for name in everyone if names(Target.pod(name, port=80, namespace="shop"), pods=MIXED)]
    assert used == ["ended", "leaving", "sealed", "well"]


def test_one_picks_in_kubectls_order(among):
    early, late = "2030-01-01T00:00:00Z", "2030-01-02T00:00:00Z"
    restarted = {"containerStatuses": [{"name": "main", "restartCount": 1}]}
    sidecar = {
        "spec": {"initContainers": [{"name": "side", "restartPolicy": "Always", "ports": []}]},
        "initContainerStatuses": [{"name": "side", "restartCount": 9}],
    }
    pods = [
        pod("a-unready", ready=False, since=early),
        pod("b-restarted", since=late, metadata={"creationTimestamp": early}, **restarted),
        pod("c-restarted-sidecar", since=late, metadata={"creationTimestamp": early}, **sidecar),
        pod("d-young", since=late, metadata={"creationTimestamp": late}),
        pod("e-old", since=late, metadata={"creationTimestamp": early}),
        pod("f-ready-for-longest", since=early, metadata={"creationTimestamp": late}, **restarted),
    ]
    assert [name[0] for name in among(pods, balance="one", include_unready=True)] == list("fedcba")


def test_one_picks_by_name_where_it_may_not_list_pods():
    slices = [*slices_of(service(), [pod("b", since="2030-01-01T00:00:00Z"), pod("a")])]
    assert names(replace(WEB, balance="one"), services=[service()], endpointslices=slices) == ["a", "b"]


def owned_by(name, kind, owner, **options):
    labels = SELECTOR | {"pod-template-hash": "5d4"}
    return pod(
        name, metadata={"labels": labels, "ownerReferences": [{"kind": kind, "name": owner}]}, **options
    )


@pytest.mark.parametrize(
    ("kind", "name", "expected"),
    [
        ("deployment", "front", ["front"]),
        ("deployment", "front-worker", ["worker"]),
        ("deployment", "x" * 253, ["long"]),
        ("replicaset", "front-5d4", ["front"]),
        ("statefulset", "front", ["member"]),
        ("job", "front", ["task"]),
        ("daemonset", "front", ["front", "worker", "long", "member", "task", "bare"]),
    ],
)
def test_workload_means_the_pods_that_it_owns_or_else_all_that_it_selects(kind, name, expected):
    pods = [
        owned_by("front", "ReplicaSet", "front-5d4"),
        owned_by("worker", "ReplicaSet", "front-worker-5d4"),
        owned_by("long", "ReplicaSet", "x" * 249 + "-5d4"),
        owned_by("member", "StatefulSet", "front"),
        owned_by("task", "Job", "front"),
        pod("bare"),
    ]
    target = Target(kind, name, port=80, namespace="shop")
    assert names(target, pods=pods, **{f"{kind}s": [workload(name)]}) == expected


def test_workload_whose_own_pod_is_unready_does_not_turn_to_anothers():
    pods = [owned_by("own", "StatefulSet", "db", ready=False), pod("foreign")]
    with pytest.raises(NoEndpoint, match="1 pod runs but is not ready"):
        names(Target("sts", "db", port=80, namespace="shop"), pods=pods, statefulsets=[workload("db")])


@pytest.mark.parametrize("kind", ["pod", "service", "headless"])
def test_port_that_is_only_udp_is_called_that(kind):
    def reach(wanted, *protocols):
        ports = [{"name": each.lower(), "protocol": each} for each in protocols]
        web = service(
            ports=[{**port, "port": 53, "targetPort": 53} for port in ports],
            clusterIP="None" if kind == "headless" else "10.96.0.1",
        )
        pods = [pod("web", ports=[{**port, "containerPort": 53} for port in ports])]
        target = Target("pod" if kind == "pod" else "service", "web", port=wanted, namespace="shop")
        return names(target, services=[web], pods=pods)

    for wanted in (53, "udp"):
        with pytest.raises(NotFound, match=rf"port {wanted} of \w+/web is UDP only"):
            reach(wanted, "UDP")
    assert reach(53, "UDP", "TCP") == reach(53, "TCP", "UDP") == ["web"]


@pytest.mark.parametrize(
    ("spec", "seconds"),
    [
        ({"sessionAffinity": "None"}, 0),
        ({"sessionAffinity": "ClientIP"}, 10800),
        ({"sessionAffinity": "ClientIP", "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 7}}}, 7),
    ],
)
def test_endpoints_carry_their_services_affinity(spec, seconds):
    [endpoint] = stream_endpoints(WEB, View(services=[service(**spec)], pods=[pod("a")]))
    assert endpoint.affinity == seconds


@pytest.mark.parametrize(
    ("fields", "kind"), [({}, "service"), ({"balance": "one"}, "pod"), ({"include_unready": True}, "pod")]
)
def test_proxy_names_a_pod_where_it_matters_which_one_answers(fields, kind):
    [endpoint] = proxy_endpoints(replace(WEB, **fields), View(services=[service()], pods=[pod("a")]))
    assert endpoint.kind == kind
