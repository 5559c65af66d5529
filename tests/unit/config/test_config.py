import contextlib
import cProfile
import json
import re
from pathlib import Path

import pytest
import trustme
import yaml
from hypothesis import given
from hypothesis import strategies as st

from forward.config.load import parse_config
from forward.daemon.source import Source
from forward.forwarders.registry import make_forwarder, needs_of
from forward.model.config import Config, IngressSpec
from forward.model.errors import ConfigError
from forward.model.spec import ClusterSpec, ForwardSpec, Listen, Route, Shutdown, Timeouts
from forward.model.target import Target
from forward.model.tls import Tls

FROZEN = (Path(__file__).parents[1] / "data/config-v1.yaml").read_text()
CA = trustme.CA().cert_pem.bytes().decode()
FOLDER = Path("/etc/forward")


def parse(text, check=None):
    return parse_config(
        text, "f.yaml", FOLDER, check, needs_of=needs_of, read_ca=lambda _: CA, check_file=lambda _: None
    )


def error_of(text, check=None):
    with pytest.raises(ConfigError) as caught:
        parse(text, check)
    return str(caught.value)


def load_config(path):
    return Source(str(path)).load()


def one(keys):
    return f"forwards:\n  - name: a\n    listen: 80\n    {keys}\n"


def test_a_version_1_file_keeps_its_meaning(tmp_path):
    (tmp_path / "forward.yaml").write_text(FROZEN)
    (tmp_path / "ca.crt").write_text(CA)
    api = Target(
        "service", "api", port=443, scheme="https", tls=Tls(None, "api.x", ca_file=tmp_path / "ca.crt")
    )
    shop = Target("service", "shop", port=80)
    assert load_config(tmp_path / "forward.yaml") == Config(
        admin=Listen(9091, ("0.0.0.0",)),
        shutdown=Shutdown(2, 90),
        clusters={
            "prod": ClusterSpec("/etc/prod/value", "admin", trusted=False),
            "staging": ClusterSpec(f"{tmp_path}/staging.yaml", trusted=True),
            "laptop": ClusterSpec(None, "kind", trusted=True),
        },
        forwards=(
            ForwardSpec(
                "db",
                listen=Listen(5432, ("localhost",)),
                target=Target(
                    "service", selector="app=postgres", namespace="data", port="postgres", cluster="prod"
                ),
                required=True,
                max_connections=64,
                timeouts=Timeouts(5, 3600, 0.5),
                folder=tmp_path,
            ),
            ForwardSpec(
                "cache",
                listen=Listen(path=f"{tmp_path}/run/cache.sock"),
                protocol="tcp",
                target=Target("statefulset", selector="app=redis,tier=1", transport="portforward"),
                required=False,
                max_connections=1024,
                timeouts=Timeouts(30, 0, 15),
                folder=tmp_path,
            ),
            ForwardSpec(
                "web",
                listen=Listen(8080, ("0.0.0.0",)),
                protocol="http",
                target=Target("service", "web", port=80),
                routes=(
                    Route(target=api, path="/api", strip_prefix=True),
                    Route(target=Target("url", "docs.example.com", port=80), host="docs.internal"),
                    Route(target=shop, host="shop.example.com", external_url="https://shop.example.com"),
                ),
                options={"accessLog": True, "forwardedHeaders": False},
                folder=tmp_path,
            ),
            ForwardSpec(
                "any",
                listen=Listen(8001),
                protocol="gateway",
                options={
                    "allowNamespaces": ["default"],
                    "allowClusters": ["prod"],
                    "allowNodes": False,
                    "tokenFile": None,
                },
                folder=tmp_path,
            ),
        ),
        ingress=IngressSpec(
            name="web",
            namespace="edge",
            service="web-forward",
            class_name="traefik",
            secret_name="shop-tls",
            annotations={"example.com/team": "shop"},
        ),
    )


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "document marker": lambda text: f"---\n{text}".encode(),
    "json": lambda text: json.dumps(yaml.safe_load(text), indent="\t").encode(),
    "block style": lambda text: yaml.safe_dump(yaml.safe_load(text)).encode(),
    "quoted numbers": lambda text: re.sub(r": (\d+)(?=[,}\n])", r': "\1"', text).encode(),
    "yes": lambda text: text.replace("required: true", "required: yes").encode(),
    "Service": lambda text: text.replace("kind: service", "kind: Service").encode(),
    "svc": lambda text: text.replace("kind: service", "kind: svc").encode(),
    "TCP": lambda text: (
        text.replace("5432\n", "5432\n    protocol: TCP\n").replace(": http\n", ": HTTP\n").encode()
    ),
    "merge key": lambda text: text.replace("{name: web, port: 80,", "{<<: *shop, name: web,").encode(),
    "empty keys": lambda text: text.replace("5432\n", "5432\n    routes:\n    options:\n").encode(),
    "trailing slash": lambda text: (
        text.replace("/api,", "/api/,").replace('shop.example.com"', 'Shop.example.com/"').encode()
    ),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_means_the_same_however_it_is_saved(tmp_path, way):
    path = tmp_path / "forward.yaml"
    (tmp_path / "ca.crt").write_bytes(f"# Issuer: Tést\n{CA}".replace("\n", "\r\n").encode("utf-8-sig"))
    path.write_text(FROZEN)
    expected = load_config(path)
    assert SAVED_AS[way](FROZEN) != FROZEN.encode()
    path.write_bytes(SAVED_AS[way](FROZEN))
    assert load_config(path) == expected


def test_labels_that_look_like_numbers_stay_as_written():
    [forward] = parse(one("target: {selector: {v: 1.10, id: 007, e: 1e3, live: true}}")).forwards
    assert forward.target.selector == "v=1.10,id=007,e=1e3,live=true"


def test_options_are_plain_values():
    [forward] = parse(one("options: {ratio: 1.50, deep: {list: [1]}}")).forwards
    assert forward.options == {"ratio": 1.5, "deep": {"list": [1]}}
    assert (type(forward.options["deep"]), type(forward.options["deep"]["list"])) == (dict, list)


def test_the_folder_is_the_symlinks_own_so_a_configmap_swap_changes_no_forward(tmp_path):
    (tmp_path / "..1").mkdir()
    (tmp_path / "..1/forward.yaml").write_text(one("target: {name: a}"))
    (tmp_path / "forward.yaml").symlink_to("..1/forward.yaml")
    assert load_config(tmp_path / "forward.yaml").forwards[0].folder == tmp_path


def test_a_path_may_start_at_home(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    config = parse("forwards: []\nclusters: {a: {kubeconfig: ~/a.yaml}, b: {context: b, trusted: false}}")
    assert config.clusters["a"].kubeconfig == "/home/me/a.yaml"
    assert not config.clusters["b"].trusted


def test_an_external_url_takes_the_routes_path():
    text = one(
        "protocol: http\n    routes: [{externalUrl: 'https://a.example', path: /x y, target: {name: a}}]"
    )
    [route] = parse(text).forwards[0].routes
    assert (route.host, route.path, route.external_url) == ("a.example", "/x%20y", "https://a.example/x%20y")


def routes(*keys):
    return one(
        "protocol: http\n    routes:" + "".join(f"\n      - {{{each}, target: {{name: a}}}}" for each in keys)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "1: forwards: this key is required"),
        ("- a", "1: this takes a map, with keys from: version, forwards"),
        ("forwards: []\nversion: 2", "2: version: this release reads version 1 only"),
        ("\nforward: []", "2: forward: unknown key; did you mean forwards?"),
        ("forwards: []\n1: 2", "2: 1: unknown key; use one of version, forwards"),
        ('forwards: []\n"\\e[2J": 1', "2: '\\x1b[2J': unknown key"),
        ("forwards:\n  name: a", "1: forwards: this takes a list"),
        ("forwards:\n  - name: a", "2: forwards[0].listen: this key is required"),
        ("forwards:\n  - {name: a b, listen: 1}", "2: forwards[0].name: 'a b' is not valid"),
        ("forwards:\n  - {name: a, listen: true}", "2: forwards[0].listen: cannot listen on 'true'"),
        ("forwards: []\nclusters:\n  a b: {}", "3: clusters.'a b': 'a b' is not valid"),
        (one("listen: 81"), "4: duplicate key 'listen', first on line 3"),
        (
            one("max_connections: 1"),
            "4: forwards[0].max_connections: unknown key; did you mean maxConnections?",
        ),
        (one("maxConnections: 0"), "4: forwards[0].maxConnections: write a whole number"),
        (one("required: 2"), "4: forwards[0].required: write true or false"),
        (one("timeouts: {idle: soon}"), "4: forwards[0].timeouts.idle: 'soon' is not a duration"),
        (one("target: svc/a"), "4: forwards[0].target: this takes a map, with keys from: kind, name"),
        (
            one("target:\n      name: a\n      prot:"),
            "6: forwards[0].target.prot: unknown key; did you mean port?",
        ),
        (one("target: {name: a, port: 70000}"), "4: forwards[0].target.port: 70000 is not a port"),
        (
            one("target: {name: a, kind: servce}"),
            "4: forwards[0].target.kind: cannot forward to the kind 'servce'; did",
        ),
        (
            one("target: {name: a, transport: ssh}"),
            "4: forwards[0].target.transport: write 'auto', 'portforward'",
        ),
        (
            one("target: {name: a, selector: a=b}"),
            "4: forwards[0].target: a service target takes either a name or",
        ),
        (one("target: {selector: 'a b'}"), "4: forwards[0].target.selector: 'a b' is not a label selector"),
        (
            one("target: {url: 'http://a', port: 1}"),
            "4: forwards[0].target.port: this does not go with a url",
        ),
        (
            one("target: {name: a, cluster: prd}") + "clusters: {prod: {}}",
            "4: forwards[0].target.cluster: there is no cluster 'prd'; did you mean prod?",
        ),
        (
            one("protocol: gateway\n    options: {allowClusters: [x]}"),
            "5: forwards[0].options.allowClusters[0]: there is no cluster 'x'; add it under clusters",
        ),
        (
            one("") + "  - {name: a, listen: 81}",
            "5: forwards[1].name: the name a is taken by forwards[0].name on line 2",
        ),
        (
            one("protocol: gateway\n    target: {name: a}"),
            "5: forwards[0].target: a gateway forward takes its target from each request; drop the target",
        ),
        (
            one("protocol: gateway\n    routes: [{target: {name: a}}]"),
            "5: forwards[0].routes: routes need `protocol: http`",
        ),
        (one("routes: [{target: {name: a}}]"), "4: forwards[0].routes: routes need `protocol: http`"),
        (one("target: {name: a, scheme: https, tls: {}}"), "4: forwards[0].target.tls: a tcp forward passes"),
        (
            one("protocol: http\n    target: {name: a, scheme: https, tls: {}, transport: proxy}"),
            "5: forwards[0].target.tls: the apiserver's /proxy verifies no backend",
        ),
        (routes("path: api"), "6: forwards[0].routes[0].path: write a plain prefix"),
        (routes("path: /api/*"), "6: forwards[0].routes[0].path: write a plain prefix"),
        (routes("host: 'a:80'"), "6: forwards[0].routes[0].host: 'a:80' is not a host"),
        (
            routes("path: /a", "path: /a/"),
            "7: forwards[0].routes[1]: the route /a is taken by forwards[0].routes[0]",
        ),
        (routes("externalUrl: a.example"), "6: forwards[0].routes[0].externalUrl: write it like https://"),
        (
            routes("externalUrl: 'http://10.0.0.1'"),
            "6: forwards[0].routes[0].externalUrl: an Ingress needs a DNS name",
        ),
        (routes("externalUrl: 'http://a', host: b"), "6: forwards[0].routes[0].host: this differs"),
        (routes("externalUrl: 'http://a/x', path: /y"), "6: forwards[0].routes[0].path: this differs"),
        (
            routes("externalUrl: 'http://a'").replace("80", "0") + "ingress: {name: a, service: a}",
            "6: forwards[0].routes[0].externalUrl: an Ingress needs the forward to listen on a fixed",
        ),
    ],
)
def test_an_error_gives_file_line_key_and_cure(text, message):
    assert error_of(text).startswith(f"f.yaml:{message}")


@pytest.mark.parametrize(
    "keys",
    ["token: hunter2", "target: {url: 'https://me:hunter2@a'}", "options: hunter2", "required: hunter2"],
)
def test_an_error_does_not_repeat_what_may_be_a_secret(keys):
    assert "hunter2" not in error_of(one(keys))


@pytest.mark.parametrize(
    "content", [None, "", "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----"]
)
def test_a_missing_or_broken_ca_file_is_an_error_at_its_key(tmp_path, content):
    if content is not None:
        (tmp_path / "ca.crt").write_text(content)
    text = one("target: {name: a, scheme: https, tls: {caFile: ca.crt}}\n    protocol: http")
    with pytest.raises(ConfigError, match=r"f.yaml:4: forwards\[0\].target.tls.caFile: .*ca.crt"):
        parse_config(text, "f.yaml", tmp_path)


@pytest.mark.parametrize(
    ("first", "second", "clash"),
    [
        ("80", "80", True),
        ("80", "127.0.0.1:80", True),
        ("80", "[::1]:80", True),
        ("0.0.0.0:80", "80", True),
        ("10.0.0.1:80", "0.0.0.0:80", True),
        ("[::]:80", "80", True),
        ("unix:a", "unix:/etc/forward/b/../a", True),
        ("80", "81", False),
        ("0", "0", False),
        ("80", "127.0.0.2:80", False),
        ("0.0.0.0:80", "[::]:80", False),
        ("unix:a", "unix:b", False),
    ],
)
def test_listeners_may_not_overlap(first, second, clash):
    for text in (
        f"forwards:\n- {{name: a, listen: '{first}'}}\n- {{name: b, listen: '{second}'}}",
        f"forwards:\n- {{name: a, listen: '{first}'}}\nadmin: {{listen: '{second}'}}",
    ):
        if clash:
            assert re.search(r"listen: .* is taken by \S+listen on line [23]", error_of(text))
        else:
            assert parse(text).forwards


@pytest.mark.parametrize(
    ("problem", "key", "place"),
    [
        ("it needs a target, whatever its size", None, "5: forwards[1]"),
        ("there is no protocol 'ftp'", "protocol", "7: forwards[1].protocol"),
        ("unknown option 'colour'; use size", "options.colour", "10: forwards[1].options.colour"),
    ],
)
def test_a_forwarders_complaint_is_placed_in_the_file(problem, key, place):
    def check(forward):
        if forward.name == "b":
            raise ConfigError(problem, key=key)

    second = "  - name: b\n    listen: 81\n    protocol: ftp\n    options:\n      size: 1\n      colour: red"
    assert error_of(one("") + second, check) == f"f.yaml:{place}: {problem}"


@pytest.mark.parametrize(
    ("keys", "place"),
    [
        ("protocol: ftp", "protocol"),
        ("protocol: gateway\n    options: {colour: red}", "options.colour"),
        ("protocol: gateway\n    options: {allowNodes: maybe}", "options.allowNodes"),
        ("protocol: gateway\n    options: {allowNamespaces: a}", "options.allowNamespaces"),
        ("protocol: gateway\n    options: {transport: direct}", "options.transport"),
    ],
)
def test_the_built_in_forwarders_name_the_key_that_is_wrong(keys, place):
    assert f" forwards[0].{place}: " in error_of(one(keys), make_forwarder)


def test_only_a_broken_ca_file_is_watched_for_a_reload(tmp_path):
    text = one("target: {name: a, scheme: https, tls: {caFile: ca.crt}}\n    protocol: http")
    (tmp_path / "forward.yaml").write_text(text)
    (tmp_path / "ca.crt").write_text("junk")
    source = Source(str(tmp_path / "forward.yaml"))
    with pytest.raises(ConfigError):
        source.load()
    (tmp_path / "ca.crt").write_text(CA)
    assert source.look() != source.loaded
    source.load()
    (tmp_path / "ca.crt").write_text(CA * 2)
    assert source.look() == source.loaded


def test_aliases_that_expand_past_the_limit_are_refused():
    levels = [f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, 12)]
    assert "1 MiB" in error_of("\n".join(["x-0: &a0 lol", *levels, "forwards: []"]))


def calls_to_read(text):
    with cProfile.Profile() as profile, contextlib.suppress(ConfigError):
        parse(text)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(
    ("head", "item"),
    [
        ("x-a: &a {}\nforwards: []\n", "<<: *a\n"),
        ("forwards:\n", "- {{name: f{0}, listen: 'host{0}:80'}}\n"),
    ],
    ids=["merge keys", "forwards on one port"],
)
def test_twice_as_many_items_take_twice_the_work(head, item):
    few, many = (calls_to_read(head + "".join(map(item.format, range(count)))) for count in (300, 600))
    assert 1.8 * few < many < 2.2 * few


def test_brackets_past_the_depth_limit_are_not_read_even_after_a_tab():
    assert calls_to_read("a:\t" + "[\n" * 2000) < 1.1 * calls_to_read("a:\t" + "[\n" * 1000)


def test_an_alias_of_a_label_keeps_its_spelling():
    [forward] = parse("x-v: &v 1.10\n" + one("target: {selector: {v: *v}}")).forwards
    assert forward.target.selector == "v=1.10"


def paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths(value[key], (*path, key))


ANY_VALUE = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)


@given(st.lists(st.tuples(st.sampled_from([*paths(yaml.safe_load(FROZEN))][1:]), ANY_VALUE), max_size=5))
def test_any_value_at_any_key_gives_a_config_or_one_printable_line_with_a_place(changes):
    for path, value in changes:
        parent = document = yaml.safe_load(FROZEN)
        for key in path[:-1]:
            parent = parent[key]
        parent[path[-1]] = value
        try:
            assert isinstance(parse(json.dumps(document, indent=1)), Config)
        except ConfigError as error:
            assert re.match(r"f\.yaml:\d+: ", str(error))
            assert str(error).isprintable()


def test_any_misspelt_key_is_pointed_at_and_corrected():
    users_own = re.compile(r"#|x-shop|.*(options|annotations|selector): \{|  (prod|staging|laptop):")
    lines, tried = FROZEN.split("\n"), set()
    for number, line in enumerate(lines):
        for key in [] if users_own.match(line) else re.finditer(r"\b[a-z]\w{3,}(?=:( |$))", line):
            misspelt = line[: key.start() + 2] + line[key.start() + 1 :]
            message = error_of("\n".join([*lines[:number], misspelt, *lines[number + 1 :]]))
            assert message.startswith(f"f.yaml:{number + 1}: ")
            assert message.endswith(f"unknown key; did you mean {key[0]}?")
            tried.add(key[0])
    assert len(tried) > 30
