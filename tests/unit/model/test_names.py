"""Cluster DNS names as targets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forward.model.names import target_for_host
from forward.model.target import Target

labels = st.from_regex(r"[a-z0-9]([-a-z0-9]{0,20}[a-z0-9])?", fullmatch=True)


@given(
    st.none() | labels,
    labels,
    labels,
    st.sampled_from(["cluster.local", "k8s", "a.svc.corp.internal"]),
    st.sampled_from(["", ".", ".{}", ".{}."]),
    st.sampled_from([str.lower, str.upper]),
)
def test_every_spelling_of_a_name_gives_its_target(hostname, service, namespace, domain, suffix, case):
    host = case(".".join(filter(None, [hostname, service, namespace, "svc"])) + suffix.format(domain))
    expected = Target("service", service, namespace=namespace, hostname=hostname, port=80, cluster="prod")
    assert target_for_host(host, 80, domain, cluster="prod") == expected


@pytest.mark.parametrize(
    "host",
    [
        *(
            "",
            "web",
            "web.default",
            "default.svc",
            "a.b.c.d.svc",
            "web..svc",
            "-web.default.svc",
            "127.0.0.1",
        ),
        *("web.default.svc.test", "web.default.svc.cluster", "web.default.svc\n", "web.default.svc.."),
        *("web/x.default.svc", "\N{KELVIN SIGN}.default.svc", f"{'a' * 64}.default.svc"),
    ],
)
def test_any_other_host_is_no_target(host):
    assert target_for_host(host, 80) is None


@pytest.mark.parametrize("end", ["", ".", ".cluster.local", ".Corp.Internal."])
def test_a_name_in_any_domain_is_a_target_and_has_its_own_namespace(end):
    assert Target.parse(f"db.data.svc{end}", namespace="other") == Target.service("db", namespace="data")
    member = Target.parse(f"db-0.db.data.svc{end}", port=80)
    assert member == Target("service", "db", namespace="data", hostname="db-0", port=80)
    assert str(member) == "member db-0 of service/db"


@pytest.mark.parametrize("text", ["db.data", "etcd-node.svc.example", "pod/db.data.svc"])
def test_other_words_with_dots_are_pods(text):
    assert Target.parse(text) == Target.pod(text.removeprefix("pod/"))
