"""Text and YAML files, as people save them."""

import json

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from forward.model.errors import ConfigError
from forward.text.files import MAX_BYTES, decode_text, read_text
from forward.text.yaml import load_config_tree, load_like_kubectl

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**18), 10**18) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=9), inner, max_size=4),
    max_leaves=12,
)


def load_yaml(text, source, lenient=False):
    return load_like_kubectl(text, source) if lenient else load_config_tree(text, source).value


@pytest.mark.parametrize("encoding", ENCODINGS)
@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r")),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_every_encoding_and_line_ending_gives_the_same_text(encoding, rest, mark, ending):
    text = f"a{rest}\n"
    assert decode_text((mark + text.replace("\n", ending)).encode(encoding), "f") == text


@given(st.binary())
def test_any_bytes_are_text_or_a_config_error(data):
    try:
        assert "\0" not in decode_text(data, "f")
    except ConfigError as error:
        assert str(error).startswith("f")


def test_a_legacy_encoding_is_refused_with_its_line():
    with pytest.raises(ConfigError, match=r"f:2: .*save the file as UTF-8"):
        decode_text("a: 1\nb: é\n".encode("latin-1"), "f")


def test_the_limit_is_one_mib(tmp_path):
    path = tmp_path / "big"
    path.write_bytes(b"a" * MAX_BYTES)
    assert len(read_text(path)) == 1024 * 1024
    path.write_bytes(b"a" * (MAX_BYTES + 1))
    for source in (path, "/dev/zero"):
        with pytest.raises(ConfigError, match=f"{source} is larger than the limit of 1 MiB"):
            read_text(source)


@pytest.mark.parametrize(("name", "cause"), [("missing", "no such file"), (".", "is a directory")])
def test_an_unreadable_file_is_named(tmp_path, name, cause):
    with pytest.raises(ConfigError, match=f"{tmp_path}.*{cause}"):
        read_text(tmp_path / name)


@given(json_values, st.sampled_from([None, 2, "\t"]))
def test_json_is_read_as_json(value, indent):
    assert load_yaml(json.dumps({"top": value}, indent=indent), "f") == {"top": value}


PIECES = st.sampled_from([" *", " &a.", ":", ",", "[", "]", "\t", "😀", "\\ud", '"', "'", ": |\n \t", "a"])
LOOKALIKES = st.lists(PIECES, max_size=5).map("".join)


@given(st.dictionaries(LOOKALIKES, LOOKALIKES | st.lists(LOOKALIKES), min_size=1))
@example({"hosts *": "a"})
def test_text_that_looks_like_yaml_syntax_stays_as_it_is(value):
    assert load_yaml(json.dumps(value, separators=(",", ":")), "f") == value
    for style in (None, "'", '"', "|"):
        assert load_yaml(yaml.safe_dump(value, default_style=style, allow_unicode=True), "f") == value


@given(st.text("ab:-?[]{},&*!|>'\"%@#<\\u1 \t\n"), st.booleans())
def test_any_text_is_a_value_or_a_config_error(text, lenient):
    try:
        assert isinstance(load_yaml(text, "f", lenient=lenient), dict | list | str | int | float | None)
    except ConfigError as error:
        assert str(error).startswith("f")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("80:22", "80:22"),
        ("no", "no"),
        ("2026-01-01", "2026-01-01"),
        ("080", 80),
        ("0x10", 16),
        ("1.5", 1.5),
        ("'80'", "80"),
        ("!!str 80", "80"),
        ("&anchor True", True),
        ("~", None),
        ("\tb\t# tabs", "b"),
        ('"b\tc"', "b\tc"),
        ("b\tc\t\n  d\n\n  e", "b\tc d\ne"),
        ("&anchor\tb\tc\t", "b\tc"),
        ("|\t# a block\n  b\n  \tc", "b\n\tc\n"),
        ("\n\t\n\t# a comment\n  b", "b"),
    ],
)
def test_scalars_are_plain_values_by_yaml_1_2(text, value):
    found = load_yaml(f"---\na: {text}\n", "f")["a"]
    assert (found, type(found)) == (value, type(value))


def test_merged_keys_yield_to_own_ones_and_keep_their_positions():
    text = "a: &a {x: 1, y: 1}\nb: &b {x: 2, z: 2}\nc:\n- y: 3\n  <<: [*a, *b]\n"
    [(line, merged)] = load_config_tree(text, "f").entries["c"].node.entries.values()
    assert merged.value == {"x": 1, "y": 3, "z": 2}
    assert [(each.line, each.node.spelling) for each in map(merged.entries.get, "xyz")] == [
        (1, "1"),
        (4, "3"),
        (2, "2"),
    ]
    assert (line, text[merged.start :][:4]) == (4, "y: 3")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: hunter2\nb: 1\na: hunter2", "f:3: duplicate key 'a', first on line 1"),
        ('a: 1\nb: "hunter2', "f:2: not valid YAML"),
        ('a: "C:\\hunter2"', "f:1: .*write a backslash as"),
        ("a: hunter2: x", "f:1: not valid YAML"),
        ("a: @hunter2", "f:1: .*reserved character"),
        ("```yaml\na: hunter2\n```", "f:1: .*remove the ``` lines"),
        ("a:\u00a0hunter2\nb: 1", "f:2: .*no-break space"),
        ('{\n  // hunter2\n  "a": 1\n}', "f:3: .*start a comment with #"),
        ('// hunter2\n{\n  "a": 1\n}', "f:3: .*start a comment with #"),
        ("a: [hunter2,\n  b\nc: 1", "f:3: .*brackets from line 1 on"),
        ("a: *hunter2", "f:1: .*quote a value"),
        ("a: !hunter2", "f:1: .*quote a value"),
        ("a: !hunter2!x y", "f:1: not valid YAML"),
        ("a:\n\tb: hunter2", "f:2: indent with spaces"),
        ("a: 1\nb: hunter2\x07", "f:2: remove the control character"),
        ("a: {{ hunter2 }}", "f:1: .*template"),
        ("a: &a [*a]", "f:1: this alias has no anchor"),
        ("a: 1\n---\nb: hunter2", "more than one YAML document"),
        ("- " * 100 + "hunter2", "nested deeper"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "nested deeper"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "aliases expanded.*1 MiB",
        ),
    ],
    ids=lambda text: text[:20],
)
def test_an_error_gives_the_line_and_never_the_value(text, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load_yaml(text, "f")
    assert "hunter2" not in str(caught.value)
    assert caught.value.__cause__ is None


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-\ta\n-\tb:\tc\n  d: 1", ["a", {"b": "c", "d": 1}]),
        ("a:\n  \tb: 1", {"a": {"b": 1}}),
        ("- &db.x 1\n- &db_x 2\n- &é:1 3\n- [*db.x, *db_x, *é:1]", [1, 2, 3, [1, 2, 3]]),
        ("[::1, fe80::, :80]", ["::1", "fe80::", ":80"]),
        ("- a *.b, :c:]\n- 'a &b.c'\n- |\n  *.a [::1]\n", ["a *.b, :c:]", "a &b.c", "*.a [::1]\n"]),
        (r"""["\ud83d\ude00", "\\ud83d", '\ud83d'] # not JSON""", ["😀", r"\ud83d", r"\ud83d"]),
        ("a: |\n  \tb\n  c\n", {"a": "\tb\nc\n"}),
        ("- >\n  \tb c\n  d\n  e\n- >\n\n  \tb\n\n  c\n", ["\tb c\nd e\n", "\n\tb\n\nc\n"]),
        ("- >\n  \tb\n   c\n- >+\n  \tb\n\n", ["\tb\n c\n", "\tb\n\n"]),
        ("%OTHER directive\n---\n- 'a\n%b'\n- [c\n%d]", ["a %b", ["c %d"]]),
        ("a: b\u2028c", {"a": "b\u2028c"}),
    ],
)
def test_what_yaml_1_2_allows_and_libyaml_refuses_is_read(text, value, lenient):
    assert load_yaml(text, "f", lenient) == value


def test_lenient_reading_is_kubectls():
    assert load_yaml("a: 1\na: 007\nb: 12\n---\n[", "f", lenient=True) == {"a": "007", "b": 12}


def test_empty_documents_do_not_count():
    assert load_yaml("# nothing\n", "f") is None
    assert load_yaml("---\na: 1\n---\n", "f") == {"a": 1}
    assert load_yaml("---\n---\na: 1\n", "f") == {"a": 1}
