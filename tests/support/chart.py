"""The chart: rendered with no cluster, or installed in the project's own."""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support.cluster import ROOT, run

CHART = ROOT / "charts/forward"
_TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "forward-cluster/bin")
HELM = shutil.which("helm") or shutil.which("helm", path=_TOOLS)

needs_helm = pytest.mark.skipif(not HELM, reason="helm is not installed")


def helm(*arguments, values=None, **options):
    if values is None:
        return run(HELM, *arguments, **options)
    return run(HELM, *arguments, "--values", "-", input=json.dumps(values), **options)


def render(values, chart=CHART):
    """The objects of a release `x` in the namespace `home`."""
    values = {"image": {"repository": "image", "tag": "1"}, **values} if chart == CHART else values
    return load_objects(helm("template", "x", chart, "--namespace", "home", values=values))


def load_objects(text):
    return [each for each in yaml.safe_load_all(text) if each]


def of_kind(objects, kind):
    return [each for each in objects if each["kind"] == kind]


def only(objects, kind):
    [found] = of_kind(objects, kind)
    return found


def example_chart(folder):
    """A copy of the example parent chart, with its dependency built as its users would."""
    example = shutil.copytree(CHART, folder / "forward") / "examples/app"
    helm("dependency", "build", "--skip-refresh", example)
    return example
