"""Run pytest twice: ordinary tests side by side, as they mostly wait; then the disruptive ones alone."""

import subprocess
import sys

from pytest import ExitCode

from tests.support.cluster import in_cluster


def main(arguments):
    pytest = [sys.executable, "-m", "pytest", "--durations=10"]
    if not in_cluster():
        print("There is no cluster, so only the unit tests run.", flush=True)
        return subprocess.call([*pytest, "-o", "testpaths=tests/unit", *arguments])
    statuses = [
        subprocess.call([*pytest, "--phase=ordinary", "-n4", "--dist=worksteal", *arguments]),
        subprocess.call([*pytest, "--phase=disruptive", *arguments, "-n0"]),
    ]
    ran = [status for status in statuses if status != ExitCode.NO_TESTS_COLLECTED]
    return max(ran, key=abs, default=ExitCode.NO_TESTS_COLLECTED)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
