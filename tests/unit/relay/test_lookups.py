"""The relay's name lookups, against a stub in place of the system's resolver."""

import socket
import threading
from ipaddress import ip_address

import pytest
import trio
import trio.testing

from forward.concurrency.nurseries import open_background
from forward.model.errors import NotFound, Overloaded
from forward.relay import lookups
from forward.relay.lookups import Lookups

ADDRESS = "192.0.2.1"


class StubResolver:
    """Answers the names in `known`. Those that start with `slow` hang until it gives up."""

    def __init__(self):
        self.known, self.asked, self.error = {"db"}, [], socket.EAI_NONAME
        self.gives_up = threading.Event()

    def __call__(self, name, *_, **__):
        self.asked.append(name := name.decode())
        if name.startswith("slow"):
            self.gives_up.wait()
        if name not in self.known:
            raise socket.gaierror(self.error, "No answer")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (ADDRESS, 0))]


@pytest.fixture
def resolver(monkeypatch, tmp_path):
    hosts = tmp_path / "hosts"
    hosts.write_text(f"{ADDRESS}\tother Alias.example.internal # not db.example.internal\n")
    monkeypatch.setattr(lookups, "HOSTS_FILE", hosts)
    monkeypatch.setattr(lookups, "getaddrinfo", stub := StubResolver())
    yield stub
    stub.gives_up.set()


@pytest.mark.parametrize(
    "asked",
    [
        ["db.example.internal."],
        ["db.data.svc.cluster.local."],
        ["db-0.db.data.", "db-0.db.data"],
        ["db.data"],
        ["db.data.svc"],
        ["alias.example.internal"],
    ],
)
async def test_a_name_that_looks_complete_is_tried_as_absolute_first(resolver, asked):
    resolver.known = {asked[-1]}
    assert await Lookups().find(trio.Semaphore(1), asked[0].removesuffix(".")) == [ip_address(ADDRESS)]
    assert resolver.asked == asked


async def test_an_outage_of_dns_does_not_hand_a_name_to_the_search_domains(resolver):
    resolver.known, resolver.error = {"db.example.internal"}, socket.EAI_AGAIN
    with pytest.raises(NotFound, match="cannot look that name up: no answer"):
        await Lookups().find(trio.Semaphore(1), "db.example.internal")


async def test_one_unanswered_name_takes_one_place_however_many_connections_want_it(resolver):
    shared, places = Lookups(), trio.Semaphore(2)
    async with open_background() as nursery:
        for _ in range(45):
            nursery.start_soon(shared.find, places, "slow")
        await trio.testing.wait_all_tasks_blocked()
        with trio.fail_after(30):
            assert await shared.find(places, "db")
    assert resolver.asked.count("slow") <= 1


async def test_abandoned_lookups_keep_their_places_until_the_resolver_gives_up(resolver, monkeypatch):
    monkeypatch.setattr(lookups, "MAX_LOOKUPS", 3)
    shared, first, second = Lookups(), trio.Semaphore(2), trio.Semaphore(2)

    async def abandon(places, names):
        async with open_background() as nursery:
            for name in names:
                nursery.start_soon(shared.find, places, name)
            await trio.testing.wait_all_tasks_blocked()

    with trio.fail_after(30):
        await abandon(first, [f"slow-{number}" for number in range(45)])
        assert first.value == 0
        assert await shared.find(second, "db")
        await abandon(second, ["slow"])
        with pytest.raises(Overloaded, match="3 name lookups"):
            await shared.find(second, "db")
        assert second.value == 1
        resolver.gives_up.set()
        assert await shared.find(first, "db")
