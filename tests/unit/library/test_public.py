"""What the library promises: its names, signatures and types, and a light import."""

import dataclasses
import inspect
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import get_args

import forward
from forward.calls.call import Options, prepare
from forward.model.plan import TRANSPORTS
from forward.model.target import Transport

ROOT = Path(__file__).parents[3]
DATA = Path(__file__).parents[1] / "data"


def signature(function):
    """Names, kinds and defaults. mypy holds the types, below."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def describe(name, value):
    if inspect.isroutine(value):
        yield f"{'async ' * inspect.iscoroutinefunction(value)}{name}{signature(value)}"
        return
    if issubclass(value, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
        return
    is_made_by_users = dataclasses.is_dataclass(value) or name.startswith("httpx.")
    yield name + (signature(value) if is_made_by_users else "")
    ours = [base for base in value.__mro__ if base.__module__.startswith("forward.")]
    for member in sorted({key for base in ours for key in vars(base) if not key.startswith("_")}):
        if inspect.isroutine(attribute := getattr(value, member)):
            yield from describe(f"{name}.{member}", attribute)
        elif isinstance(attribute, property):
            yield f"{name}.{member}"


def public_lines():
    for module in (forward, forward.sync, forward.aio, forward.httpx):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}".removeprefix("forward."), getattr(module, name))
    defaults = inspect.signature(prepare).parameters
    yield "request options: " + ", ".join(f"{key}={defaults[key].default}" for key in Options.__annotations__)


def promises(lines):
    """Each name, and each of its arguments with its default and, unless it is keyword-only, its position."""
    for line in lines:
        if line.startswith("request options: "):
            yield from (f"request option {each}" for each in line.split(": ")[1].split(", "))
            continue
        name, _, rest = line.partition("(")
        yield name
        is_keyword_only = False
        for position, argument in enumerate(filter(None, rest[:-1].split(", "))):
            is_keyword_only |= argument.startswith("*")
            if argument != "*":
                yield f"{name}({argument})" if is_keyword_only else f"{name}({argument}) at {position}"


def test_every_signature_that_the_manual_shows_still_takes_what_it_took():
    """public.txt holds only what the user docs show. Any other name may change freely."""
    now = set(promises(public_lines()))
    shown = set(promises((DATA / "public.txt").read_text().splitlines()))
    assert sorted(shown - now) == []
    # No program calls these two classes itself, so their required fields are not promised.
    called = shown - {"ForwardSpec", "Target"}
    required = [match for each in now - shown if (match := re.fullmatch(r"(.*)\(\w+\)( at \d+)?", each))]
    assert [match[0] for match in required if match[1] in called] == []


def test_three_styles_have_the_same_methods():
    lines = [line.removeprefix("async ") for line in public_lines()]
    shared = r"(?:connect|Cluster(?!\.a?close)|Resource|StreamResponse)\b.*"
    trio, sync, aio = (
        sorted(match[1] for line in lines if (match := re.fullmatch(f"{prefix}({shared})", line)))
        for prefix in ("", r"sync\.", r"aio\.")
    )
    assert len(trio) > 15
    assert trio == sync == aio


def test_version_and_the_transports_type_match_their_sources():
    assert forward.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert get_args(Transport) == ("auto", *TRANSPORTS)


def test_repr_shows_only_what_was_set_and_no_key():
    tls = forward.Tls(cert="-----BEGIN secret", verify=False)
    assert repr(forward.Target.service("web", port=80, scheme="https", tls=tls)) == (
        "Target(kind='service', name='web', port=80, scheme='https', tls=Tls(cert=..., verify=False))"
    )


def test_import_loads_only_what_is_used_and_sets_up_no_logging():
    program = """if True:
        import logging, sys, forward

        def loaded():
            print(*sorted({"trio", "asyncio", "httpx", "kubernetes", "pydantic", "click"} & set(sys.modules)))

        loaded()
        forward.connect, forward.sync.connect, loaded()
        forward.aio.connect, loaded()
        assert not logging.root.handlers and not hasattr(forward, "conect")
    """
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (output.stdout.splitlines(), output.stderr) == (["", "trio", "asyncio trio"], "")


PROGRAM = """
from collections.abc import AsyncIterator, Iterator
from typing import Any, assert_type

import httpx

import forward


async def use(chunks: AsyncIterator[bytes]) -> None:
    web = forward.Target.service("web", port=80)
    assert_type(forward.Tls(b"", cert=b"", key=b"").ca, str | None)
    async with forward.STYLE.connect(kubeconfig={}, trusted=False) as cluster:
        response = await cluster.request("PUT", web, content=chunks, params={"a": [1]}, timeout=None)
        assert_type(response, forward.Response)
        assert_type(response.headers["a"], str)
        async with cluster.stream("POST", web, "/", json={"a": 1}, headers={"a": "b"}) as streamed:
            async for chunk in streamed:
                assert_type(chunk, bytes)
        async with await cluster.open_stream(web) as stream, cluster.forward_tcp(web) as local:
            await stream.send_all(await stream.receive_some())
            assert_type(local.port, int)
            assert_type(local.last_error, forward.ForwardError | None)
        assert_type(await cluster.api("pods").list(label_selector={"a": "b"}), list[dict[str, Any]])
        async with cluster.api("pods").watch() as events:
            async for event in events:
                assert_type(event, forward.Event)
        httpx.AsyncClient(transport=forward.httpx.AsyncTransport(cluster))
        kept = await cluster.forward_tcp(web)  # KEPT
        await kept.aclose()  # KEPT
        # Strict mode reports an ignore that is not needed, so these must be errors.
        await cluster.request("GET", web, timout=1)  # type: ignore[call-arg]
        forward.httpx.AsyncTransport(cluster, transport="realy")  # type: ignore[arg-type]
        forward.Target.service("web", transport="realy")  # type: ignore[arg-type]
        forward.Target("service", "web", transport="realy")  # type: ignore[arg-type]
        forward.Target("service", "web", scheme="htps")  # type: ignore[arg-type]
        forward.Target("service", "web", balance="on")  # type: ignore[arg-type]
        forward.Target.parse("svc/web", scheme="htps")  # type: ignore[arg-type]
        forward.Target.parse("svc/web", balance="on")  # type: ignore[arg-type]
        forward.conect()  # type: ignore[attr-defined]
"""


def test_programs_in_all_three_styles_and_the_examples_pass_strict_mypy(tmp_path):
    blocking = re.sub(r"async |await |Async(?=Iterator\[|Client|Transport)", "", PROGRAM).replace(
        "aclose", "close"
    )
    (tmp_path / "under_trio.py").write_text(re.sub(r"STYLE\.|.*# KEPT", "", PROGRAM))
    (tmp_path / "under_asyncio.py").write_text(PROGRAM.replace("STYLE", "aio"))
    (tmp_path / "blocking.py").write_text(blocking.replace("STYLE", "sync"))
    for example in filter(Path.is_file, (ROOT / "docs/examples").iterdir()):
        shutil.copy(example, tmp_path / f"{example.stem.replace('-', '_')}.py")
    # From the root, mypy has `make lint`'s cache, and finds the package however it is installed.
    command = [sys.executable, "-m", "mypy", "--strict", *tmp_path.glob("*.py")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
