"""The relay's allow-list, as the pure function that it is: nothing here is dialled or looked up."""

import contextlib
from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forward.model.errors import ConfigError, NotAllowed
from forward.relay.policy import Policy, Rule

OWN = ip_address("10.0.0.9")
EVERYTHING = ("0.0.0.0/0", "::/0", "*.test")


def allowed(rules, addresses, port=5432, name=""):
    policy = Policy(map(Rule.parse, rules), OWN.__eq__)
    if name:
        policy.check_name(name, port)
    return [str(each) for each in policy.allowed(map(ip_address, addresses.split()), port, name)]


@pytest.mark.parametrize(
    ("text", "hosts", "port"),
    [
        ("10.20.30.0/24:5432", ip_network("10.20.30.0/24"), 5432),
        (" 10.1.2.3 ", ip_network("10.1.2.3/32"), None),
        ("fd00::/8", ip_network("fd00::/8"), None),
        ("fd00::1:80", ip_network("fd00::1:80"), None),
        ("[fd00::1]:80", ip_network("fd00::1"), 80),
        ("[fd00::/8]:80", ip_network("fd00::/8"), 80),
        ("[FD00::]/8:80", ip_network("fd00::/8"), 80),
        ("DB.Example.internal.:5432", "db.example.internal", 5432),
        ("*.svc.cluster.local", "*.svc.cluster.local", None),
        ("db", "db", None),
    ],
)
def test_a_rule_is_read_as_people_write_it(text, hosts, port):
    assert Rule.parse(text) == Rule(hosts, port)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "*",
        "*:80",
        "a.*.b",
        "*db",
        "db:0",
        "db:65536",
        "db:www",
        "10.1.2",
        "10.1.2.300",
        "10.1.2.3/24",
        "a b",
        "a,b",
    ],
)
def test_what_is_no_rule_is_refused_by_name(text):
    with pytest.raises(ConfigError) as raised:
        Rule.parse(text)
    assert repr(text) in str(raised.value)


@given(st.text() | st.text("0129af.:/[]*%-"))
def test_any_text_is_a_rule_or_a_config_error(text):
    with contextlib.suppress(ConfigError):
        assert Rule.parse(text).hosts


def test_a_name_passes_by_its_name_or_by_its_addresses_and_only_those_that_pass_are_dialled():
    assert allowed(["*.example.internal"], "192.0.2.1", name="A.b.Example.internal.") == ["192.0.2.1"]
    assert allowed(["10.1.0.0/16"], "192.0.2.1 10.1.2.3 fd00::1", name="db.test") == ["10.1.2.3"]
    assert allowed(["db.test"], "127.0.0.1 10.1.2.3", name="db.test") == ["10.1.2.3"]
    assert allowed(["10.1.0.0/16:5432"], "::ffff:10.1.2.3") == ["10.1.2.3"]


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        ("10.1.0.0/16:80", ""),
        ("10.2.0.0/16", ""),
        ("::/0", ""),
        ("db.test", ""),
        ("*.test", ""),
        ("db.test:80", "db.test"),
        ("db.test", "x.db.test"),
        ("*.db.test", "db.test"),
        ("*.db.test", "xdb.test"),
        ("10.2.0.0/16", "db.test"),
    ],
)
def test_what_no_rule_covers_is_refused(rule, name):
    with pytest.raises(NotAllowed, match="no rule of the relay allows it"):
        allowed([rule], "10.1.2.3", name=name)


@pytest.mark.parametrize(
    "name", ["other.example", "a\0.test", "a b.test", "a..test", "é.test", "a." * 130 + "test"]
)
def test_a_name_that_cannot_pass_is_not_even_looked_up(name):
    with pytest.raises(NotAllowed):
        Policy([Rule.parse("*.test"), Rule.parse("10.0.0.0/8:80")], OWN.__eq__).check_name(name, 5432)


NEVER_V4 = "127.0.0.1 127.9.9.9 0.0.0.0 169.254.169.254 169.254.170.2 224.0.0.1 255.255.255.255"
NEVER_V4 += " 100.100.100.200 168.63.129.16 192.0.0.192"
PREFIXES = ("", "::", "::ffff:", "64:ff9b::", "64:ff9b:1::", "64:ff9b:1:fffe::")
NEVER = [prefix + address for address in NEVER_V4.split() for prefix in PREFIXES]
NEVER += ["::1", "::", "fe80::1", "fe80::1%eth0", "ff02::1", "fd00:ec2::254", "fd00:ec2::23", "fd20:ce::254"]
NEVER += ["::1%lo", str(OWN), f"::ffff:{OWN}", f"64:ff9b::{OWN}"]


@pytest.mark.parametrize("address", NEVER)
def test_no_rule_allows_loopback_metadata_or_the_relay_itself(address):
    for name in ("", "alias.test"):
        with pytest.raises(NotAllowed, match="never connects to"):
            allowed([*EVERYTHING, address.partition("%")[0]], address, name=name)


@pytest.mark.parametrize("prefix", PREFIXES)
def test_a_metadata_address_that_a_pod_may_have_needs_a_rule_of_its_own(prefix):
    address = prefix + "100.96.0.96"
    for name in ("", "alias.test"):
        with pytest.raises(NotAllowed, match="unless a rule names exactly"):
            allowed([*EVERYTHING, "100.96.0.96/31", "100.96.0.96:80", "100.96.0.97"], address, name=name)
    assert allowed([address.removeprefix("::ffff:")], address)
    assert allowed(EVERYTHING, prefix + "100.96.0.97")


@given(st.ip_addresses())
def test_nothing_special_passes_the_widest_rules(address):
    with contextlib.suppress(NotAllowed):
        [passed] = map(ip_address, allowed(EVERYTHING, str(address)))
        assert not (
            passed.is_loopback or passed.is_link_local or passed.is_multicast or passed.is_unspecified
        )


def test_one_verdict_does_not_stand_for_another_port_or_name():
    policy = Policy(map(Rule.parse, ["10.1.2.3:80", "db.test"]), lambda _: False)
    address = [ip_address("10.1.2.3")]
    for _ in range(2):
        assert policy.allowed(address, 80) == policy.allowed(address, 81, "db.test") == address
        for name in ("", "other.test"):
            with pytest.raises(NotAllowed):
                policy.allowed(address, 81, name)
