"""Argument lists as kubectl's users type them. tests/e2e/test_kubectl.py gives them to kubectl too."""

import contextlib

import click
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from forward.cli import options
from forward.cli.arguments import CommandRunner, subcommand_first
from forward.cli.ports import parse_port_pair
from forward.cli.root import group


@click.command(cls=CommandRunner)
@click.argument("target")
@click.argument("ports", nargs=-1)
@click.option("-v", "--verbose", count=True)
@click.option("-n", "--namespace")
@click.option("--a-switch", is_flag=True)
@click.option("--a-wait", type=options.Duration())
def tcp():
    pass


def read(words):
    context = tcp.make_context("tcp", list(words))
    params = dict(context.params, command=context.meta["command"])
    positional = " ".join([params.pop("target"), *params.pop("ports")])
    return positional, {key: value for key, value in params.items() if value}


@pytest.mark.parametrize(
    ("line", "positional", "rest"),
    [
        ("-- web 80", "web 80", {}),
        ("web -- 80 81", "web 80 81", {}),
        ("web -- :www 81", "web :www 81", {}),
        ("web -- psql -h 80", "web", {"command": ["psql", "-h", "80"]}),
        ("-- web -- psql", "web", {"command": ["psql"]}),
        ("web 80 --", "web 80", {}),
        ("web 80 -- 81", "web 80", {"command": ["81"]}),
        ("web 80 -- sh -v 10 -- x", "web 80", {"command": ["sh", "-v", "10", "--", "x"]}),
        ("-- web 80 -- sh", "web 80", {"command": ["sh"]}),
        ("-n -- web 80", "web 80", {"namespace": "--"}),
        ("-n -v=1 web 80", "web 80", {"namespace": "-v=1"}),
        ("-n=shop web -- 80", "web 80", {"namespace": "shop"}),
        ("-nin web 80", "web 80", {"namespace": "in"}),
        ("-vn shop web -- 80", "web 80", {"namespace": "shop", "verbose": 1}),
        ("web 80 --a_switch --a_wait 1500000us", "web 80", {"a_switch": True, "a_wait": 1.5}),
        ("web 80 --a-switch --a-switch=false", "web 80", {}),
    ],
)
def test_list_is_read_as_go_reads_it_and_a_command_follows_the_arguments(line, positional, rest):
    assert read(line.split()) == (positional, rest)


@pytest.mark.parametrize(
    ("line", "positional"),
    [
        *(
            (f"{flag} web 80", "web 80")
            for flag in ("-v 6", "-v 10", "-v 99", "-v99", "-v=10", "--v 99", "--v=1")
        ),
        ("web 80 -v 10", "web 80"),
        ("web -v 10 80", "web 80"),
        ("web 80 --v 99", "web 80"),
        ("-v 10 -- web 80", "web 80"),
        ("-v 10 web -- 80", "web 80"),
        ("web -v 80", "web 80"),
        ("web -v 10", "web 10"),
        ("web -v 10 -- true", "web 10"),
        ("web 80 -v 443", "web 80 443"),
        ("web -v 80 443", "web 80 443"),
        ("-v 123 80 443", "123 80 443"),
        ("-v 10 svc/web", "svc/web"),
        ("-v 123 http", "123 http"),
    ],
)
def test_number_after_v_is_a_level_unless_it_is_a_port_or_the_target(line, positional):
    found, rest = read(line.split())
    assert (found, rest["verbose"]) == (positional, 1)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-n shop tcp web 80", "tcp -n shop web 80"),
        ("-n gateway --a-switch tcp web 80 -- sh", "tcp -n gateway --a-switch web 80 -- sh"),
        ("--namespace=run -v 10 tcp web 80", "tcp --namespace=run -v 10 web 80"),
        ("-v inject x", "-v inject x"),
        ("--help tcp", "--help tcp"),
    ],
)
def test_flags_may_come_before_the_subcommand(line, expected):
    assert subcommand_first(line.split(), tcp) == expected.split()


@pytest.mark.parametrize(
    ("text", "pair"),
    [("80", (80, 80)), ("0:80", (0, 80)), ("8000:www", (8000, "www")), ("www:www", (None, "www"))],
)
def test_ports_are_paired_as_kubectl_pairs_them(text, pair):
    assert parse_port_pair(text) == pair


flags = st.sampled_from(
    ["-n shop", "-n=shop", "--namespace --", "-v 6", "--v 10", "-v=10", "--a_switch=1", ""]
)


@given(st.tuples(flags, flags, flags, flags), st.integers(0, 3))
def test_no_order_of_flags_and_dashes_changes_the_target_or_the_ports(between, dashes_at):
    words = []
    for index, (flag, word) in enumerate(zip(between, ["web", "80", "8443:443", None], strict=True)):
        words += flag.split() if index <= dashes_at else []
        words += ["--"] * (index == dashes_at != 2) + [word] * bool(word)
    positional, rest = read(words)
    assert (positional, rest.get("command")) == ("web 80 8443:443", None)


@given(st.lists(st.text("-=vn10_ ²", max_size=4), max_size=6))
def test_any_list_is_read_or_is_a_usage_error(words):
    with contextlib.suppress(click.UsageError):
        assert set(read(words)[0]) <= set(" ".join(words)) | {" "}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        *(
            (f"{name} -f a.yaml --file=b.yaml", "-f is given more than once")
            for name in ("run", "hosts", "explain")
        ),
        ("request svc/web 80 / -d a=1 -db=2", "-d is given more than once"),
        *(
            (f"{start} -- true", "runs no command")
            for start in (
                "hosts -f a",
                "discover",
                "status",
                "wait",
                "quit",
                "inject -",
                "stdio web 22",
                "explain web 80",
            )
        ),
    ],
)
def test_a_word_that_would_be_dropped_is_an_error(line, words):
    result = CliRunner().invoke(group, line.split())
    assert result.exit_code == 2 and words in result.output


def test_the_last_of_a_repeated_flag_counts_and_that_is_said(caplog):
    assert read(["-na", "web", "-vv", "--namespace=b"]) == ("web", {"namespace": "b", "verbose": 2})
    assert caplog.messages == ["--namespace is given more than once; only the last one counts"]
