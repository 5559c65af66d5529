"""The parsers of targets, ports, selectors, addresses and durations."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forward import ConfigError, Target
from forward.cli.ports import parse_port_pair
from forward.concurrency.nurseries import ungrouped
from forward.model.errors import printable
from forward.model.spec import Listen, parse_duration
from forward.model.target import KINDS, parse_selector

words = st.from_regex(r"[a-z]([a-z0-9-]{0,8}[a-z0-9])?", fullmatch=True)
ports = st.integers(1, 65535)
noise = st.text() | st.text("ab1:/.,=!() []-%\n٣")


@given(st.sampled_from(list(KINDS)), words, st.data())
def test_every_spelling_of_a_kind_gives_the_same_target(kind, name, draw):
    group, short = KINDS[kind]
    word = draw.draw(st.sampled_from([kind, f"{kind}s", short, kind.upper()]))
    qualifier = draw.draw(st.sampled_from(["", f".{group}", f".v1.{group}"]))
    assert Target.parse(f"{word}{qualifier}/{name}") == Target(kind, name)


def test_a_bare_word_is_a_pod_unless_there_is_a_selector():
    assert Target.parse("service") == Target.pod("service")
    assert Target.parse("service", selector="a=b") == Target.service(selector={"a": "b"})
    with pytest.raises(ConfigError, match="not both"):
        Target.parse("svc/web", selector="a=b")


@given(noise, noise)
def test_no_name_or_namespace_that_is_taken_can_alter_a_url(text, namespace):
    for fields in ({"name": text}, {"name": "web", "namespace": namespace}):
        with contextlib.suppress(ConfigError):
            target = Target.pod(**fields)
            for part in (target.name, target.namespace or "x"):
                assert set(part) <= set("abcdefghijklmnopqrstuvwxyz0123456789-.")
                assert part.strip(".") == part != ""


terms = st.one_of(
    st.tuples(words, st.sampled_from(["=", "==", "!=", " = "]), words | st.just("")).map("".join),
    st.tuples(st.sampled_from(["", "!", "example.com/"]), words).map("".join),
    st.tuples(words, st.sampled_from(["in", "notin"]), st.lists(words, min_size=1)).map(
        lambda term: f"{term[0]} {term[1]} ({', '.join(term[2])})"
    ),
)


@given(st.lists(terms, min_size=1), st.sampled_from([",", ", "]))
def test_kubectls_selectors_are_taken_as_they_are(parts, comma):
    assert parse_selector(comma.join(parts)) == comma.join(parts).strip()


@pytest.mark.parametrize("selector", ["", "a:b", "a=b,", "a in b", "a=b&watch=1", "a=b\nc", {}, {"a": "b,c"}])
def test_what_is_not_a_selector_is_refused(selector):
    with pytest.raises(ConfigError):
        parse_selector(selector)


@given(ports, ports, words)
def test_port_pairs_are_kubectls(local, remote, name):
    assert parse_port_pair(f"{local}:{remote}") == (local, remote)
    assert parse_port_pair(f"{remote}") == (remote, remote)
    assert parse_port_pair(f":{remote}") == parse_port_pair(f"0:{remote}") == (0, remote)
    assert parse_port_pair(f"{local}:{name}") == (local, name)
    assert parse_port_pair(name) == (None, name)


@given(ports, st.ip_addresses())
def test_an_address_reads_back_from_its_text(port, host):
    listen = Listen(port, (str(host),))
    assert Listen.parse(str(listen)) == listen
    assert Listen.parse(port) == Listen.parse(f":{port}") == Listen(port)
    assert Listen.parse(port).is_local


@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 999))
def test_durations_add_up(minutes, seconds, milliseconds):
    expected = 60 * minutes + seconds + milliseconds / 1000
    assert parse_duration(f"{minutes}m{seconds}s{milliseconds}ms") == pytest.approx(expected)
    assert parse_duration(seconds) == seconds


@given(noise)
def test_any_text_gives_a_value_or_a_config_error(text):
    for parse in (Target.parse, Target.url, parse_selector, parse_port_pair, Listen.parse, parse_duration):
        with contextlib.suppress(ConfigError):
            assert parse(text) is not None


@given(st.text() | st.binary())
def test_any_text_can_be_made_one_short_printable_line(text):
    line = printable(text, 50)
    assert line.isprintable()
    assert len(line) <= 53


def test_a_lone_error_leaves_a_group_as_itself_and_others_are_noted():
    first = KeyError("first")
    with pytest.raises(KeyError) as raised, ungrouped():
        raise ExceptionGroup("", [first, ValueError("second")])
    assert raised.value is first
    assert first.__context__ is None
    assert "second" in first.__notes__[0]
