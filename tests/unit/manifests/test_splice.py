"""An edit to a document changes what was edited, and all else reads as before."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from forward.manifests.documents import Document, join_documents, split_documents
from forward.manifests.splice import splice
from forward.manifests.tree import Reader
from forward.model.errors import ConfigError

KEYS = st.sampled_from("abcde")
TEXTS = st.text("a: #-\n\t'\"0,[é😀", max_size=6) | st.sampled_from(["on", "1:30", "010", "~", "a\n\nb\n"])
SCALARS = st.none() | st.booleans() | st.integers(2, 9) | TEXTS
VALUES = st.recursive(
    SCALARS, lambda some: st.lists(some, max_size=3) | st.dictionaries(KEYS, some, max_size=3), max_leaves=8
)
MAPS = st.dictionaries(KEYS, VALUES, min_size=1)


class IndentedLists(yaml.SafeDumper):
    def increase_indent(self, flow=False, indentless=False):
        return super().increase_indent(flow, False)


def collections_in(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from collections_in(item)


@st.composite
def yaml_texts(draw):
    """In any mix of styles, with anchors, merges and comments."""
    value = {"first": draw(MAPS), "second": draw(VALUES)}
    shared = st.sampled_from(list(collections_in(value))[1:])
    value["third"] = draw(st.lists(shared, max_size=2))
    value["fourth"] = {"MERGE": value["first"], **draw(MAPS)}
    dumper = draw(st.sampled_from([yaml.SafeDumper, IndentedLists]))
    tree = dumper(None, sort_keys=False).represent_data(value)

    def restyle(node):
        if isinstance(node, yaml.ScalarNode):
            node.style = draw(st.sampled_from([None, '"', "|", ">"])) if "\n" in node.value else None
            return
        node.flow_style = draw(st.sampled_from([False, False, True]))
        for child in node.value:
            restyle(child[1] if isinstance(child, tuple) else child)

    restyle(tree)
    layout = {"indent": draw(st.integers(2, 4)), "width": draw(st.sampled_from([20, 200]))}
    text = yaml.serialize(tree, Dumper=dumper, allow_unicode=True, **layout).replace("MERGE", "<<")
    return text.replace("\nthird:", "\n# kept\nthird:").replace("null\n", "null # kept?\n")


def edit(data, *twins):
    """Make the same few changes to values that are equal."""
    for _ in range(data.draw(st.integers(1, 4))):
        index = data.draw(st.integers(0, len(list(collections_in(twins[0]))) - 1))
        targets = [list(collections_in(twin))[index] for twin in twins]
        is_map = isinstance(targets[0], dict)
        key = data.draw(KEYS if is_map else st.integers(0, len(targets[0])))
        new = data.draw(st.just(...) | VALUES)
        for target in targets:
            if new is not ... and is_map:
                target[key] = json.loads(json.dumps(new))
            elif new is not ...:
                target.insert(key, json.loads(json.dumps(new)))
            elif is_map:
                target.pop(key, None)
            else:
                del target[key : key + 1]


@settings(max_examples=settings.default.max_examples * 4)
@given(yaml_texts(), st.data())
def test_edited_yaml_reads_as_the_edited_value(text, data):
    root, expected = Reader().tree(text), json.loads(json.dumps(yaml.safe_load(text)))
    assert splice(text, root) == text
    edit(data, root.draft, expected)
    result = splice(text, root)
    assert yaml.safe_load(result) == expected
    assert result.count("# kept\n") == text.count("# kept\n")


@given(MAPS, st.sampled_from([None, 2, "\t"]), st.data())
def test_edited_json_is_json_and_reads_as_the_edited_value(value, indent, data):
    text = json.dumps({"first": value}, indent=indent) + "\n"
    root, expected = Reader(is_json=True).tree(text), json.loads(text)
    edit(data, root.draft, expected)
    assert json.loads(splice(text, root)) == expected


@given(yaml_texts().filter(lambda text: "*" not in text.replace("<<: *", "")), st.data())
def test_an_addition_only_adds_text(text, data):
    root = Reader().tree(text)
    target = data.draw(st.sampled_from([root.draft, root.draft["fourth"]]))
    target["new"] = data.draw(VALUES)
    result = iter(splice(text, root))
    assert all(character in result for character in text)


@given(st.text("a:-? \n\t[]{},&*!|>#'\"<%.\\", max_size=30))
def test_any_text_is_edited_rightly_or_refused_with_its_line(text):
    try:
        documents = split_documents(f"key:{text}", "file")
    except ConfigError as error:
        assert str(error).split(":")[1].isdigit()
        return
    for document in documents:
        for each in list(collections_in(document.value)):
            each.update(new=1) if isinstance(each, dict) else each.insert(0, 1)
    again = split_documents(join_documents(documents, as_list=False), "file")
    assert [each.value for each in again] == [each.value for each in documents]


@given(st.text() | TEXTS.map("{}\n".format) | st.sampled_from(["on", "1:30", "010", "1_0", "~", "\x85"]))
def test_any_text_is_written_so_that_a_yaml_1_1_reader_gets_it_back(text):
    assert yaml.safe_load(join_documents([{"key": text}], as_list=False)) == {"key": text}


def added(text, *way):
    document = Document("", text, Reader())
    target = document.value
    for key in way:
        target = target[key]
    target.insert(0, {"new": [1]}) if isinstance(target, list) else target.update(new=[1])
    return document.text()


@pytest.mark.parametrize(
    ("text", "way", "expected"),
    [
        ("a:\n    b: 1 # one\n\n# two\n", "a", "a:\n    b: 1 # one\n    new:\n    - 1\n\n# two\n"),
        ("a:\n  # one\n  - b\n", "a", "a:\n  - new:\n      - 1\n  # one\n  - b\n"),
        ("a: [] # none\n", "a", "a: # none\n- new:\n  - 1\n"),
        ("a:\n- - b\n# kept\n", ("a", 0), "a:\n- - new:\n    - 1\n  - b\n# kept\n"),
        ("a: {b: 1,}\n", "a", 'a: {b: 1, "new": [1],}\n'),
        ("a: 1\na: {b: 1}\n", "a", 'a: 1\na: {b: 1, "new": [1]}\n'),
        (
            "a: &x {m: 0440, t: 2024-01-02T03:04:05.120Z, w: yes, s: 'no'}\nb: *x\n",
            "b",
            "a: &x {m: 0440, t: 2024-01-02T03:04:05.120Z, w: yes, s: 'no'}\n"
            'b:\n  m: 0440\n  t: 2024-01-02T03:04:05.120Z\n  w: yes\n  s: "no"\n  new:\n  - 1\n',
        ),
        # To kubectl a merge overrides the keys before it.
        ("a: [1]\n<<: {a: [2]}\n", "a", "a: [1]\n<<: {a: [2]}\na:\n- new:\n  - 1\n- 2\n"),
        ("? a\n: []\n", "a", "a:\n- new:\n  - 1\n"),
    ],
)
def test_an_addition_follows_the_text_around_it(text, way, expected):
    assert added(text, *way) == expected
