"""The live table's layout."""

from hypothesis import given
from hypothesis import strategies as st

from forward.daemon.rows import cells, size
from forward.daemon.table import _Frame, _layout


def row(name, state="ready", error=None, **more):
    counts = {"active": 0, "total": 0}
    fields = {"address": "[::1]:1", "endpoints": [], "targets": [], "transport": None, "connections": counts}
    return cells(fields | {"name": name, "state": state, "lastError": error} | more, "0B", "0B")


@given(st.lists(st.text(), max_size=30), st.integers(10, 200), st.integers(4, 40))
def test_the_table_fits_any_screen_and_holds_no_control_character(errors, width, height):
    lines = _layout(_Frame([row("a", error=error) for error in errors], []), width, height)
    assert len(lines) < height
    assert all(line.cell_len <= width and line.plain.isprintable() for line in lines)


def test_a_table_that_is_too_long_shows_trouble_first():
    rows = [*(row(f"f{n}") for n in range(99)), row("bad", "waiting", "[/why]")]
    head, first, *_, last = (line.plain for line in _layout(_Frame(rows, []), 200, 10))
    assert head.split()[:3] == ["NAME", "ADDRESS", "STATE"]
    assert first.startswith("bad ") and first.endswith("[/why]")
    assert last == "and 93 more; see forward status"


def test_sizes_are_short():
    assert [size(n) for n in (0, 999, 999.6, 12_345, 2.5e9)] == ["0B", "999B", "1.0kB", "12kB", "2.5GB"]


def named(name, host, cluster):
    target = {"cluster": cluster, "problem": None}
    return row(name, hostnames=[host], address="127.1.2.3:5432", targets=[target], transport="portforward")


def on_80_columns(*rows):
    return [line.plain.split() for line in _layout(_Frame(list(rows), []), 80, 24)]


def test_on_80_columns_a_forward_shows_its_host_name_and_cluster():
    assert on_80_columns(named("db", "postgres.data.svc", "prod")) == [
        ["NAME", "ADDRESS", "CLUSTER", "STATE", "PODS", "CONNS", "IN", "OUT"],
        ["db", "postgres.data.svc:5432", "prod", "ready", "0", "0/0", "0B", "0B"],
    ]


def test_long_names_give_way_to_the_state_and_keep_their_port():
    _, (name, address, *rest) = on_80_columns(named("a" * 58 + "-5432", "b" * 63 + ".data.svc", "prod"))
    assert name.endswith("-5432") and address.startswith("b" * 15) and address.endswith(":5432")
    assert rest == ["prod", "ready", "0", "0/0"]
