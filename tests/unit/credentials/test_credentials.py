"""A kubeconfig, kubectl's flags and the pod's service account, read as kubectl reads them."""

import base64
import json
import os
import ssl
import subprocess
import sys
import tempfile

import pytest
import trio
import yaml
from hypothesis import given
from hypothesis import strategies as st

from forward.credentials import kubeconfig
from forward.credentials.cache import Credentials, context_names
from forward.credentials.profile import read_profile
from forward.model.errors import ConfigError
from forward.model.spec import ClusterSpec
from tests.support.credentials import Authority, authorization, document, inline, replace_file
from tests.support.environment import set_environment

AUTHORITY = Authority()
CA = inline(certificate_authority=AUTHORITY.pem)
CERTIFICATE, KEY = AUTHORITY.issue("alice")
TOKEN = {"token": "hunter2"}


@pytest.fixture(autouse=True)
def _home(monkeypatch, tmp_path):
    set_environment(monkeypatch, HOME=tmp_path)


@pytest.fixture
def pod(monkeypatch, tmp_path):
    folder = tmp_path / "serviceaccount"
    folder.mkdir()
    for name, text in {"token": "pod\n", "namespace": "own\n", "ca.crt": AUTHORITY.pem.decode()}.items():
        (folder / name).write_text(text)
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", str(folder))
    set_environment(monkeypatch, KUBERNETES_SERVICE_HOST="fd00::1", KUBERNETES_SERVICE_PORT=443)
    return folder


async def later(credentials, clock):
    """Ask again, once the files are due for another look."""
    clock.jump(2)
    return await credentials.current()


async def load(kubeconfig=None, **fields):
    return await Credentials(ClusterSpec(kubeconfig, **fields)).current()


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    return str(replace_file(path, content))


async def test_an_explicit_file_beats_the_variable_which_beats_the_home_folder(tmp_path, monkeypatch):
    write(tmp_path / ".kube/config", document(name="home"))
    assert (await load()).context == "home"
    credentials = Credentials(ClusterSpec())
    monkeypatch.setenv("KUBECONFIG", write(tmp_path / "a", document(name="variable")))
    assert (await credentials.current()).context == "variable"
    assert (await load(write(tmp_path / "b", document(name="given")))).context == "given"


async def test_the_first_file_wins_each_entry_whole_and_paths_start_at_its_folder(tmp_path, monkeypatch):
    users = {"current-context": "", "users": document({"tokenFile": "token"})["users"]}
    files = [
        str(tmp_path / "missing"),
        write(tmp_path / "empty", ""),
        write(tmp_path / "users/config", users),
        write(tmp_path / "clusters/config", document({"as": "other"}, **{"certificate-authority": "ca"})),
        write(tmp_path / "last", document(name="two")),
    ]
    write(tmp_path / "users/token", " abc\n")
    write(tmp_path / "clusters/ca", AUTHORITY.pem.decode())
    monkeypatch.setenv("KUBECONFIG", ":".join([*files, ""]))
    access = await load()
    assert (access.context, access.headers) == ("one", ((b"Authorization", b"Bearer abc"),))
    assert await AUTHORITY.identify(access) is None
    assert context_names(ClusterSpec()) == ["one", "two"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
async def test_files_saved_on_windows_give_the_same_result(tmp_path, encoding):
    user = {"tokenFile": "token", "client-certificate": "crt", "client-key": "key"}
    files = {"config": "---\n" + yaml.safe_dump(document(user, **CA)), "token": "abc\n"}
    for name, text in (files | {"crt": CERTIFICATE.decode(), "key": KEY.decode()}).items():
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
    access = await load(str(tmp_path / "config"))
    assert (authorization(access), await AUTHORITY.identify(access)) == ("Bearer abc", "alice")


async def test_a_kubeconfig_from_a_pipe_is_read_once(mock_clock, caplog):
    reader, writer = os.pipe()
    os.write(writer, json.dumps(document(TOKEN)).encode())
    os.close(writer)
    with os.fdopen(reader):
        credentials = Credentials(ClusterSpec(f"/dev/fd/{reader}"))
        assert await credentials.current() is await later(credentials, mock_clock)
    assert not caplog.records


@pytest.mark.parametrize(
    ("cluster", "expected"),
    [
        ({"server": "https://rancher.test/k8s/c 1/"}, ("rancher.test", 443, "/k8s/c%201", True)),
        ({"server": "https://[fd00::1]:6443"}, ("fd00::1", 6443, "", True)),
        ({"server": "localhost:8001"}, ("localhost", 8001, "", False)),
        ({"server": "API.test:6443", **CA}, ("api.test", 6443, "", True)),
    ],
)
async def test_server_urls(cluster, expected):
    access = await load(document(**cluster))
    assert (access.host, access.port, access.prefix, bool(access.tls)) == expected


async def test_every_impersonation_field_is_sent_even_where_credentials_are_not():
    user = {"as": "zoë", "as-uid": 7, "as-groups": ["a", "b"], "as-user-extra": {"x.io/k%": ["1", "2"]}}
    expected = (
        (b"Impersonate-User", "zoë".encode()),
        (b"Impersonate-Uid", b"7"),
        (b"Impersonate-Group", b"a"),
        (b"Impersonate-Group", b"b"),
        (b"Impersonate-Extra-x.io%2Fk%25", b"1"),
        (b"Impersonate-Extra-x.io%2Fk%25", b"2"),
    )
    assert (await load(document(user | TOKEN))).headers == ((b"Authorization", b"Bearer hunter2"), *expected)
    assert (await load(document(user | TOKEN, server="http://one.test"))).headers == expected


@pytest.mark.parametrize("memfd", [True, False])
async def test_inline_keys_need_no_writable_folder(monkeypatch, memfd):
    monkeypatch.setattr(tempfile, "tempdir", "/nowhere")
    if not memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    before = len(os.listdir("/dev/fd"))
    access = await load(document(inline(client_certificate=CERTIFICATE, client_key=KEY), **CA), trusted=False)
    assert await AUTHORITY.identify(access) == "alice"
    assert len(os.listdir("/dev/fd")) == before


async def test_flags_beat_the_file(tmp_path):
    config = document(
        {"tokenFile": "missing", "as": "file", "as-groups": ["file"]},
        namespace="file",
        **{"tls-server-name": "file", "proxy-url": "socks5://me:hunter2@p", **CA},
    )
    flags = {"token": "hunter2", "as_user": "flag", "namespace": "flag", "insecure_skip_tls_verify": True}
    access = await load(config, server="https://flag.test", **flags)
    assert (access.host, access.server_name, access.namespace) == ("flag.test", None, "flag")
    assert [value for _, value in access.headers] == [b"Bearer hunter2", b"flag", b"file"]
    assert (access.tls.verify_mode, access.proxy_url) == (ssl.CERT_NONE, "socks5://me:hunter2@p")
    assert "hunter2" not in repr(access)

    certificate, key = AUTHORITY.issue("bob")
    access = await load(
        document(
            inline(client_certificate=CERTIFICATE, client_key=KEY), **{"insecure-skip-tls-verify": True}
        ),
        certificate_authority=write(tmp_path / "ca", AUTHORITY.pem.decode()),
        client_certificate=write(tmp_path / "crt", certificate.decode()),
        client_key=write(tmp_path / "key", key.decode()),
        username="me",
        password="pw",
    )
    assert (await AUTHORITY.identify(access), access.tls.verify_mode) == ("bob", ssl.CERT_REQUIRED)
    assert authorization(access) == "Basic bWU6cHc="


async def test_cluster_and_user_flags_pick_entries(tmp_path, monkeypatch):
    files = [write(tmp_path / name, document({"token": name}, name)) for name in ("one", "two", "three")]
    monkeypatch.setenv("KUBECONFIG", ":".join(files))
    access = await load(cluster="two", user="three")
    assert (access.context, access.host, authorization(access)) == ("one", "two.test", "Bearer three")


async def test_server_and_token_need_no_kubeconfig():
    access = await load(server="https://a.test:6443", token="abc")
    assert (access.port, access.namespace, authorization(access)) == (6443, "default", "Bearer abc")
    assert (access.tls.verify_mode, access.tls.check_hostname) == (ssl.CERT_REQUIRED, True)


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (None, {}, r"found no kubeconfig .*/.kube/config; .*--kubeconfig"),
        ("/no/such", {}, "cannot read /no/such: no such file"),
        ("users:\n- token: hunter2", {}, "a file's path or a parsed dict"),
        (document(), {"context": "ones"}, "no context 'ones' .*did you mean one"),
        (document(), {"user": "x"}, "no user 'x' .*there are: one"),
        (document() | {"current-context": ""}, {}, "no current-context; choose one of one"),
        (document() | {"users": None}, {}, "no user 'one'"),
        (document() | {"users": TOKEN}, {}, "users must be a list"),
        (document(server=""), {}, "cluster 'one' .*no server"),
        (document(server="ftp://me:hunter2@a"), {}, "not a URL"),
        (document(**{"proxy-url": "ftp://me:hunter2@a"}), {}, "proxy-url is not a proxy's URL"),
        (document(**CA, **{"insecure-skip-tls-verify": "yes"}), {}, "both set"),
        (document(**CA, **{"certificate-authority": "ca"}), {}, "both set"),
        (document(**{"certificate-authority-data": "hunter2"}), {}, "not base64"),
        (document(**inline(certificate_authority=b"hunter2")), {}, "holds no PEM"),
        (document(inline(client_certificate=CERTIFICATE)), {}, "needs its key"),
        (document(inline(client_certificate=CERTIFICATE, client_key=b"hunter2")), {}, "not valid PEM"),
        (document(inline(client_certificate=AUTHORITY.pem, client_key=KEY)), {}, "does not belong"),
        (document({"client-certificate": "-----BEGIN hunter2"}), {}, "path, not its content"),
        (document({"tokenFile": "/dev/null"}), {}, "is empty"),
        (document({"token": "hunter2\r\nX: y"}), {}, "line break"),
        (document({"token": ["hunter2"]}), {}, "user 'one' .*token must be text"),
        (document(TOKEN | {"username": "me"}), {}, "both set"),
        (document(TOKEN), {"as_groups": ("a",)}, "name a user too"),
        (document(TOKEN), {"as_user": " "}, "blank"),
        (document({"auth-provider": {"name": "azure"}}), {}, "use its exec plugin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_mistake_is_named_and_no_secret_shown(config, flags, message):
    with pytest.raises(ConfigError, match=message) as caught:
        await load(config, **flags)
    assert "hunter2" not in str(caught.value)


async def test_an_encrypted_key_is_an_error_rather_than_a_prompt():
    encrypt = ["openssl", "pkey", "-aes128", "-passout", "pass:secret"]
    key = (await trio.run_process(encrypt, stdin=KEY, capture_stdout=True)).stdout
    with pytest.raises(ConfigError, match="encrypted"):
        await load(document(inline(client_certificate=CERTIFICATE, client_key=key)))


_KEYS = [
    "token",
    "username",
    "as",
    "as-groups",
    "as-user-extra",
    "client-certificate-data",
    "server",
    "proxy-url",
]
_fields = st.dictionaries(
    st.sampled_from(_KEYS),
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.text(),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
        max_leaves=3,
    ),
    max_size=3,
)


@given(_fields, _fields)
def test_any_entry_gives_clean_headers_or_a_config_error(user, cluster):
    source = kubeconfig.Kubeconfig(ClusterSpec(document(user, **cluster), trusted=False))
    try:
        access = read_profile(source.select(), source.files).access
    except ConfigError as error:
        assert "'one'" in str(error)
    else:
        assert not {*b"\r\n\0"} & {*b"".join(name + value for name, value in access.headers)}


@pytest.mark.parametrize(
    "key", ["exec", "auth-provider", "tokenFile", "client-certificate", "client-key", "certificate-authority"]
)
async def test_an_untrusted_kubeconfig_runs_nothing_and_reads_nothing(key):
    config = document(**{key: "x"}) if key == "certificate-authority" else document({key: "x"})
    with pytest.raises(ConfigError, match=rf"untrusted kubeconfig may not .*\({key}\)"):
        await load(config, trusted=False)


async def test_the_pods_token_goes_only_to_its_own_cluster(pod, tmp_path, monkeypatch):
    assert (await load(server="https://a.test")).headers == ()
    assert (await load(document(), trusted=False)).headers == ()
    monkeypatch.setenv("KUBECONFIG", write(tmp_path / "config", document(TOKEN)))
    for config in (None, {}, write(tmp_path / "empty", "")):
        with pytest.raises(ConfigError):
            await load(config, trusted=False)


async def test_the_service_account_is_used_and_reread(pod, mock_clock, monkeypatch):
    credentials = Credentials(ClusterSpec(as_user="bob"))
    first = await credentials.current()
    assert (first.host, first.port, first.namespace) == ("fd00::1", 443, "own")
    assert [value for _, value in first.headers] == [b"Bearer pod", b"bob"]
    assert await AUTHORITY.identify(first) is None
    replace_file(pod / "token", "next")
    second = await later(credentials, mock_clock)
    assert (authorization(second), second.tls) == ("Bearer next", first.tls)
    (pod / "token").unlink()
    assert await later(credentials, mock_clock) is second
    with pytest.raises(ConfigError, match="automountServiceAccountToken"):
        await load()
    monkeypatch.setenv("POD_NAMESPACE", "variable")
    assert (await load(token="flag")).namespace == "variable"


async def test_in_a_pod_a_context_with_no_namespace_means_the_pods_own(pod, tmp_path, monkeypatch):
    bare = write(tmp_path / "bare", document(TOKEN))
    assert (await load(bare)).namespace == (await load(server="https://a.test")).namespace == "own"
    assert (
        await load(write(tmp_path / "named", document(TOKEN, namespace="default")))
    ).namespace == "default"
    assert (await load(bare, namespace="flag")).namespace == "flag"
    # Another cluster's, from a Secret or a config's `clusters`.
    assert (await load(document(TOKEN))).namespace == (await load(bare, trusted=False)).namespace == "default"
    monkeypatch.setenv("POD_NAMESPACE", "variable")
    assert (await load(bare)).namespace == "variable"
    (pod / "token").unlink()
    assert (await load(bare)).namespace == "default"


async def test_a_pod_knows_its_node_in_its_own_cluster_only(pod, tmp_path):
    async def node(*spec, **fields):
        credentials = Credentials(ClusterSpec(*spec, **fields))
        await credentials.current()
        return credentials.node

    def put_token(claims):
        payload = base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=")
        (pod / "token").write_text(f"header.{payload}.signature")

    assert await node() is None
    for claims in ({"kubernetes.io": {"pod": {"name": "a"}}}, [], {"kubernetes.io": None}):
        put_token(claims)
        assert await node() is None
    put_token({"kubernetes.io": {"node": {"name": "here"}}})
    assert await node() == await node(server="https://kubernetes.default.svc", token="other") == "here"
    assert await node(document(TOKEN)) is await node(server="https://[fd00::1]:6443") is None


async def test_the_flag_for_extra_fields_gives_a_header_for_each_value():
    access = await load(document(), as_user="bob", as_user_extra=("scope=a=1", "scope=b"))
    assert access.headers[1:] == ((b"Impersonate-Extra-scope", b"a=1"), (b"Impersonate-Extra-scope", b"b"))
    with pytest.raises(ConfigError, match="KEY=VALUE"):
        await load(document(), as_user="bob", as_user_extra=("scope",))


async def test_a_token_file_beats_the_token_and_its_last_good_value_is_kept(tmp_path, mock_clock):
    path = tmp_path / "token"
    credentials = Credentials(ClusterSpec(document({"token": "inline", "tokenFile": str(path)})))
    assert authorization(await credentials.current()) == "Bearer inline"
    replace_file(path, "file\n")
    assert authorization(await later(credentials, mock_clock)) == "Bearer file"
    replace_file(path, "")
    assert authorization(await later(credentials, mock_clock)) == "Bearer file"


async def test_a_401_rereads_the_files_at_once(tmp_path, mock_clock):
    credentials = Credentials(ClusterSpec(write(tmp_path / "config", document({"token": "old"}))))
    old = await credentials.current()
    write(tmp_path / "config", document({"token": "new"}))
    assert await credentials.current() is old
    credentials.rejected(old)
    assert authorization(await credentials.current()) == "Bearer new"


async def test_certificate_files_rotate_even_one_at_a_time(tmp_path, mock_clock):
    user = {
        "client-certificate": write(tmp_path / "crt", CERTIFICATE.decode()),
        "client-key": write(tmp_path / "key", KEY.decode()),
    }
    credentials = Credentials(ClusterSpec(document(user, **CA)))
    first = await credentials.current()
    certificate, key = AUTHORITY.issue("bob")
    write(tmp_path / "crt", certificate.decode())
    assert await later(credentials, mock_clock) is first
    write(tmp_path / "key", key.decode())
    assert await AUTHORITY.identify(await later(credentials, mock_clock)) == "bob"


@pytest.mark.parametrize("broken", ["", "users: [", "current-context: one"])
async def test_a_broken_kubeconfig_keeps_the_last_good_one_and_warns_once(
    pod, tmp_path, mock_clock, caplog, broken
):
    credentials = Credentials(ClusterSpec(write(tmp_path / "config", document(TOKEN))))
    first = await credentials.current()
    write(tmp_path / "config", broken)
    assert await later(credentials, mock_clock) is await later(credentials, mock_clock) is first
    assert len(caplog.records) == 1
    write(tmp_path / "config", document({"token": "new"}, server="https://moved.test"))
    access = await later(credentials, mock_clock)
    assert (access.host, authorization(access)) == ("moved.test", "Bearer new")


async def test_a_kubeconfig_that_appears_later_is_found(tmp_path, mock_clock):
    credentials = Credentials(ClusterSpec(str(tmp_path / "config")))
    with pytest.raises(ConfigError):
        await credentials.current()
    write(tmp_path / "config", document())
    assert (await later(credentials, mock_clock)).context == "one"


async def test_switching_context_or_namespace_elsewhere_does_not_move_the_traffic(tmp_path, mock_clock):
    credentials = Credentials(ClusterSpec(write(tmp_path / "config", document(namespace="dev"))))
    first = await credentials.current()
    own, prod = document(namespace="other"), document(name="prod")
    both = prod | {key: own[key] + prod[key] for key in ("contexts", "clusters", "users")}
    for config in (both, prod):
        write(tmp_path / "config", config)
        assert await later(credentials, mock_clock) is first
    write(tmp_path / "config", document(TOKEN, name="renamed", server="https://one.test"))
    assert authorization(await later(credentials, mock_clock)) == "Bearer hunter2"


def test_a_kubeconfig_is_read_without_the_official_client(tmp_path):
    program = (
        "import sys, trio; from forward.credentials.cache import *\n"
        "print(trio.run(Credentials(ClusterSpec(sys.argv[1])).current).host, 'kubernetes' in sys.modules)"
    )
    argv = [sys.executable, "-c", program, write(tmp_path / "config", document(TOKEN, **CA))]
    assert subprocess.check_output(argv, text=True) == "one.test False\n"


async def test_a_kubeconfig_may_have_up_to_64_mib(tmp_path):
    merged = document(TOKEN, **CA)
    merged["clusters"] += [{"name": f"other-{n}", "cluster": {"server": "x", **CA}} for n in range(3000)]
    path = tmp_path / "config"
    write(path, json.dumps(merged))
    assert path.stat().st_size > 2 * 2**20
    assert authorization(await load(path)) == "Bearer hunter2"
    os.truncate(path, 64 * 2**20 + 1)
    with pytest.raises(ConfigError, match="larger than the limit of 64 MiB"):
        await load(path)


@pytest.mark.parametrize(
    ("paste", "hint"),
    [
        (lambda text: f"```yaml\n{text}```\n", "remove the ``` lines"),
        (lambda text: text.replace("token: ", "token:\xa0"), r"line \d+ of .*config, replace the no-break"),
        (lambda text: text.replace("server: ", "server:\xa0"), "replace the no-break space"),
        (lambda text: text.replace("\n  ", "\n\xa0\xa0"), "replace the no-break space"),
        (lambda text: text.replace(" ", "\xa0"), "replace the no-break space"),
    ],
)
async def test_a_pasted_kubeconfig_gets_the_hint_that_a_config_gets(tmp_path, paste, hint):
    with pytest.raises(ConfigError, match=hint) as caught:
        await load(write(tmp_path / "config", paste(yaml.safe_dump(document(TOKEN, **CA)))))
    assert "hunter2" not in str(caught.value)
