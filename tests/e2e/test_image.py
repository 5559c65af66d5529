import json
import sys
import tarfile
import tomllib

import yaml

from tests.support.cluster import ROOT, outside
from tests.support.image import image

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_the_image_runs_forward_as_a_numeric_user_with_no_proxy_baked_in():
    with tarfile.open(image().archive) as archive:
        [manifest] = json.load(archive.extractfile("manifest.json"))
        config = json.load(archive.extractfile(manifest["Config"]))["config"]
    assert config["Entrypoint"] == ["forward"]
    assert config["Cmd"] == ["run", "-f", "/etc/forward/forward.yaml"]
    assert config["User"] == "65532:65532"
    assert config["Labels"]["org.opencontainers.image.version"] == VERSION
    assert [each.partition("=")[0] for each in config["Env"]] == ["PATH", "PYTHONUNBUFFERED"]


def test_make_dist_makes_a_wheel_an_sdist_and_charts_of_one_version(tmp_path):
    outside("make", "-C", ROOT, "dist", f"DIST={tmp_path}", f"VENV={sys.prefix}")
    chart = f"forward-{VERSION}.tgz"
    expected = {f"kube_forward-{VERSION}-py3-none-any.whl", f"kube_forward-{VERSION}.tar.gz", chart}
    assert {path.name for path in tmp_path.iterdir()} == expected | {f"forward-relay-{VERSION}.tgz"}
    with tarfile.open(tmp_path / chart) as archive:
        assert yaml.safe_load(archive.extractfile("forward/Chart.yaml"))["appVersion"] == VERSION
        assert "forward/files/request.py" in archive.getnames()
