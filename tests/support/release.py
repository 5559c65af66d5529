"""A release `x` of the chart in the project's cluster. Import `release_fixture` to have it as `release`."""

import contextlib
import http.client
import socket

import pytest

from tests.support.chart import CHART, helm
from tests.support.image import image, restrict
from tests.support.waiting import wait_until


class Release:
    def __init__(self, namespace):
        self.namespace = namespace

    def helm(self, verb, *arguments, **options):
        return helm(verb, "x", *arguments, "--namespace", self.namespace.name, **options)

    def apply(self, values):
        self.helm("upgrade", CHART, "--install", "--wait", "--timeout=90s", values=image().values | values)
        self.address = self.namespace.get("service", "x-forward")["spec"]["clusterIP"]

    @property
    def pods(self):
        return self.namespace.get("pods", "-l", "app.kubernetes.io/instance=x")["items"]

    @property
    def log(self):
        return self.namespace("logs", "-l", "app.kubernetes.io/instance=x", "--tail=-1", check=False)

    def get(self, port, path="/", **headers):
        with contextlib.closing(http.client.HTTPConnection(self.address, port, timeout=20)) as connection:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode().strip()

    def wait_until_served(self, port):
        """kube-proxy learns of a ready pod a moment after Helm does."""
        wait_until(lambda: socket.create_connection((self.address, port), 1).close() is None, ignore=OSError)


@pytest.fixture(name="release")
def release_fixture(namespace):
    restrict(namespace)
    release = Release(namespace)
    yield release
    print(release.log)
    release.helm("uninstall", "--ignore-not-found")  # its Roles are in other namespaces
