"""The model, its schemas and its reference say the same."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from forward.config.load import parse_config
from forward.forwarders.registry import make_forwarder, needs_of
from forward.model.errors import ConfigError
from tests.schemas import ROOT, generated

PAGE = (ROOT / "docs/config.md").read_text()
EXAMPLES = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
FROZEN = [path.read_text() for path in sorted((Path(__file__).parents[1] / "data").glob("config-v1*.yaml"))]
SCHEMA = json.loads((ROOT / "docs/forward.schema.json").read_text())


def parse(text):
    return parse_config(
        text,
        "forward.yaml",
        Path(),
        make_forwarder,
        needs_of=needs_of,
        read_ca=lambda _: "ca",
        check_file=lambda _: None,
    )


def test_the_schemas_are_current():
    for path, text in generated().items():
        assert path.read_text() == text, "run: python -m tests.schemas"


@pytest.mark.parametrize("text", [*EXAMPLES, *FROZEN], ids=lambda text: text[:8])
def test_an_example_passes_the_loader_and_the_schema(text):
    assert parse(text).forwards
    jsonschema.validate(yaml.safe_load(text), SCHEMA)


def test_a_misspelt_key_gives_the_error_that_the_page_shows_and_fails_the_schema():
    misspelt = EXAMPLES[0].replace("namespace:", "prot:")
    with pytest.raises(ConfigError) as caught:
        parse(misspelt)
    assert f"\n{caught.value}\n" in PAGE
    with pytest.raises(jsonschema.ValidationError, match="prot"):
        jsonschema.validate(yaml.safe_load(misspelt), SCHEMA)


def test_every_key_is_in_the_reference_and_in_a_frozen_file():
    keys = {key for section in (SCHEMA, *SCHEMA["$defs"].values()) for key in section["properties"]}
    described = {key for cell in re.findall(r"^\| (`.*?) \|", PAGE, re.M) for key in re.findall(r"\w+", cell)}
    assert keys <= described
    assert keys <= set(re.findall(r"(\w+):", "".join(FROZEN)))
