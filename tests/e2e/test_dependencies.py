"""We declare what we import, and work with the oldest release of each that we allow."""

import ast
import sys
import sysconfig
import tomllib
from importlib.metadata import packages_distributions

import trustme
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.cluster import ROOT, outside, run, uv

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECLARED = [Requirement(each) for each in PROJECT["dependencies"] + PROJECT["optional-dependencies"]["httpx"]]
# Between them, these use every dependency. All other tests run on the newest releases.
SAMPLE = [
    "tests/unit/cli/test_arguments.py",
    "tests/unit/cli/test_surface.py",
    "tests/unit/config/test_config.py::test_a_version_1_file_keeps_its_meaning",
    "tests/unit/text/test_text.py",
    "tests/unit/manifests/test_splice.py::test_an_addition_follows_the_text_around_it",
    "tests/unit/credentials/test_official.py",
    "tests/unit/library/test_arguments.py",
    "tests/unit/library/test_httpx.py",
    "tests/unit/net/test_pump.py",
    "tests/e2e/test_library.py::test_each_style_requests_streams_and_forwards",
    "tests/e2e/test_request.py::test_command_gets_the_ports_and_stdout_and_gives_the_status",
    "tests/e2e/test_admin.py::test_the_metrics_count_what_happened",
    "tests/e2e/test_egress.py::test_a_prefix_behind_a_gateway_that_passes_only_websocket_upgrades",
    "tests/e2e/test_run.py::test_a_terminal_shows_a_live_table_and_cannot_stall_the_forwards",
]


def imported_packages():
    for path in (ROOT / "forward").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


def test_what_is_imported_is_what_is_declared():
    providers = packages_distributions()
    foreign = set(imported_packages()) - sys.stdlib_module_names - {"forward"}
    used = {canonicalize_name(name) for package in foreign for name in providers[package]}
    assert used == {canonicalize_name(each.name) for each in DECLARED}


def test_the_oldest_releases_that_are_allowed_work(spawn, tmp_path):
    folder = tmp_path / "oldest"
    pins = [str(each).replace(">=", "==") for each in DECLARED]
    uv("pip", "install", "--python", sys.executable, "--target", folder, *pins)
    env = {"PYTHONPATH": folder}  # ahead of the newest, also in the commands that the tests start
    probe = spawn(sys.executable, "-c", "import kubernetes; print(kubernetes.__version__)", env=env)
    assert (probe.wait(), probe.stdout) == (0, "18.20.0\n")
    flags = ("-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'tests'}")
    assert spawn(sys.executable, "-m", "pytest", *flags, *SAMPLE, env=env, cwd=ROOT).wait(240) == 0


def test_the_newest_python_still_has_the_private_call_that_explain_reads_certificates_with(tmp_path):
    """The standard library has no public one. All other tests run on one Python, the oldest in CI."""
    outside("micromamba", "create", "-y", "-q", "-p", tmp_path / "newest", "-c", "conda-forge", "python")
    program = (
        "import sys; from forward.explain.certificates import describe_certificate\n"
        "print(describe_certificate('it', sys.argv[1]).names)"
    )
    pem = trustme.CA().issue_cert("app.test").cert_chain_pems[0].bytes().decode()
    env = {"PYTHONPATH": f"{ROOT}:{sysconfig.get_path('purelib')}", "PYTHONDONTWRITEBYTECODE": "1"}
    assert run(tmp_path / "newest/bin/python", "-c", program, pem, env=env) == "['app.test']\n"
