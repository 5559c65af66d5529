"""Settings for every test."""

import os
import signal

import pytest
from hypothesis import HealthCheck, settings

# The same examples in every run, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    max_examples=50,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
# For `make fuzz`.
settings.register_profile(
    "long", settings.get_profile("quick"), derandomize=False, max_examples=2000, print_blob=True
)
settings.load_profile("quick")

pytest.register_assert_rewrite("tests.support")

os.environ["KUBERC"] = "off"  # the developer's own may forbid the tests' plugins

# `nohup` and `&` ignore these, and a child inherits that. It does not inherit a handler.
for _number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(_number) is signal.SIG_IGN:
        signal.signal(_number, lambda *_: None)


def _fail_if_skipped_in_ci(report):
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"CI runs every test, but this one was skipped: {report.longrepr}"
        vars(report).pop("wasxfail", None)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))


def pytest_addoption(parser):
    parser.addoption("--phase", choices=["ordinary", "disruptive"], help="run only one kind of test")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "restart" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.disruptive)
    if phase := config.getoption("phase"):
        kinds = {"ordinary": [], "disruptive": []}
        for item in items:
            kinds["disruptive" if item.get_closest_marker("disruptive") else "ordinary"].append(item)
        items[:] = kinds.pop(phase)
        config.hook.pytest_deselected(items=kinds.popitem()[1])
