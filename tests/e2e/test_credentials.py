"""Credentials and rights, as the real apiserver judges them."""

import json
import os
import pty
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
import trio
import trustme
import yaml
from kubernetes.config import new_client_from_config

from forward import Target, connect
from forward.credentials.cache import Credentials
from forward.kube.client import ApiClient
from forward.model.spec import ClusterSpec
from tests.support import cluster
from tests.support.clients import fetch
from tests.support.credentials import Plugin, inline, replace_file
from tests.support.process import FORWARD
from tests.support.waiting import wait_until

KUBECTL_RIGHTS = {"services": "get", "pods": "get list", "pods/portforward": "create"}
# Over the apiserver's proxy, unlike in an open tunnel, the credentials are judged at every request.
EACH_REQUEST = ("http", "--transport", "proxy", "svc/web", ":80")
# The plugin works this out as it runs, so a slow start does not use up the time.
SOON = "$(date -u -d '+5 seconds' +%FT%T.%3NZ)"


def admin():
    return {
        "client-certificate": str(cluster.state("admin.crt")),
        "client-key": str(cluster.state("admin.key")),
    }


def issue(name, group="system:masters", lasts=3600):
    ca = trustme.CA.from_pem(cluster.state("ca.crt").read_bytes(), cluster.state("ca.key").read_bytes())
    end = datetime.now(UTC) + timedelta(seconds=lasts)
    leaf = ca.issue_cert(name, common_name=name, organization_name=group, not_after=end)
    return leaf.cert_chain_pems[0].bytes(), leaf.private_key_pem.bytes()


def as_status(certificate, key):
    return {"clientCertificateData": certificate.decode(), "clientKeyData": key.decode()}


def token_of(path):
    return json.loads(path.read_text())["users"][0]["user"]["token"]


def served(process):
    response = fetch(process.port)
    return response.status == 200 and response.text.startswith("web-")


def crowd_is_served(process):
    with ThreadPoolExecutor(10) as pool:
        return all(pool.map(served, [process] * 10))


def complaint(process):
    """What it says of a missing right: at its start, or else at its first connection."""
    wait_until(lambda: process.ports or process.status is not None, what="a port or an exit")
    if process.ports:
        with pytest.raises(ConnectionError):
            fetch(process.port)
    return process.wait_for_log(".*forbidden.*")[0]


async def reaches_web(**options):
    async with connect(**options) as connection, connection.forward_tcp(Target.service("web")) as local:
        return await trio.to_thread.run_sync(served, local)


@pytest.fixture
def save(tmp_path):
    def save(user, **entry):
        return replace_file(tmp_path / "kubeconfig", cluster.kubeconfig(user, **entry))

    return save


@pytest.fixture
def plugin(tmp_path):
    return Plugin(tmp_path)


async def test_the_apiserver_sees_every_impersonated_field(save, nursery):
    user = {"as": "zoe", "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": {"x.io/team": ["1", "2"]}}
    with closing(ApiClient(Credentials(ClusterSpec(str(save(admin() | user)))), nursery)) as api:
        review = await api.call("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", body=b"{}")
    assert review["status"]["userInfo"] == {
        "username": "zoe",
        "uid": "7",
        "groups": ["a", "b", "system:authenticated"],
        "extra": {"x.io/team": ["1", "2"]},
    }


def test_impersonation_holds_for_lookups_and_for_tunnels(forward, account):
    def impersonating(rights):
        return f"--as=system:serviceaccount:default:{account(rights).name}"

    assert served(forward("tcp", impersonating(KUBECTL_RIGHTS), "svc/web", ":80"))
    refused = forward.run("tcp", "--as=nobody", "svc/web", ":80")
    assert (refused.status, '"nobody" cannot' in refused.stderr) == (1, True)
    no_tunnel = impersonating({"services": "get", "pods": "get list"})
    assert "pods/portforward" in complaint(forward.start("tcp", no_tunnel, "svc/web", ":80"))


@pytest.mark.parametrize("command", ["tcp", "http"])
def test_the_rights_that_suffice_for_kubectl_suffice(forward, spawn, account, command):
    path = account(KUBECTL_RIGHTS)
    assert served(spawn("kubectl", "--kubeconfig", path, "port-forward", "svc/web", ":80").wait_for_ports())
    assert served(forward(command, "--kubeconfig", path, "svc/web", ":80"))


@pytest.mark.parametrize(
    ("resource", "left", "verb"),
    [("services", "update", "get"), ("pods", "get", "list"), ("pods/portforward", "update", "create")],
)
def test_a_403_names_the_missing_verb_and_resource(forward, account, resource, left, verb):
    path = account(KUBECTL_RIGHTS | {resource: left})
    process = forward.start("tcp", "--kubeconfig", path, "svc/web", ":80")
    assert f'cannot {verb} resource "{resource}"' in complaint(process)


def test_server_and_token_work_without_a_kubeconfig(forward, account):
    flags = ["--server", "https://127.0.0.1:6443", "--certificate-authority", cluster.state("ca.crt")]
    env = {"KUBECONFIG": "/dev/null"}
    assert served(
        forward("tcp", *flags, "--token", token_of(account(KUBECTL_RIGHTS)), "svc/web", ":80", env=env)
    )
    refused = forward.run("tcp", *flags, "--token", "hunter2", "-v", "svc/web", ":80", env=env)
    assert (refused.status, "401" in refused.stderr, "hunter2" in refused.stderr) == (1, True, False)


def test_a_failed_plugin_is_an_error_that_shows_its_message(forward, save, plugin):
    plugin.does("echo 'SSO session expired, run login' >&2; exit 1")
    process = forward.run("tcp", "--kubeconfig", save(plugin.user()), "svc/web", ":80")
    assert (process.status, process.stdout, len(plugin.runs)) == (1, "", 1)
    assert process.stderr.count("SSO session expired, run login") == 1


def test_a_token_renews_once_for_all_and_outlives_a_failing_plugin(forward, save, plugin, account):
    token = token_of(account({"services/proxy": "get", "services": "get"}))
    plugin.answers(token=token, expirationTimestamp=SOON)
    process = forward(*EACH_REQUEST, "--kubeconfig", save(plugin.user()))
    assert served(process)
    plugin.does("echo 'the vault is sealed' >&2; exit 1")
    wait_until(lambda: not served(process), what="the token's expiry")
    process.wait_for_log("the vault is sealed")
    runs = len(plugin.runs)
    plugin.answers(token=token, lasts=3600, first="sleep 0.3")
    wait_until(lambda: crowd_is_served(process), what="a new token")
    assert len(plugin.runs) == runs + 1


@pytest.mark.parametrize("arguments", [("tcp", "svc/web", ":80"), EACH_REQUEST], ids=["tcp", "proxy"])
def test_a_401_renews_the_token_and_no_client_notices(forward, save, plugin, account, tmp_path, arguments):
    plugin.answers(
        token="$token",
        first=f"token=revoked; [ -e {tmp_path}/ran ] && "
        f"token={token_of(account(KUBECTL_RIGHTS | {'services/proxy': 'get'}))}; touch {tmp_path}/ran",
    )
    process = forward(*arguments, "--kubeconfig", save(plugin.user()))
    assert crowd_is_served(process)
    assert len(plugin.runs) == 2


@pytest.mark.parametrize("announced", [True, False], ids=["at its expiry", "after a 401"])
def test_a_plugins_client_certificate_renews_and_no_request_fails(forward, save, plugin, announced):
    if announced:
        plugin.answers(**as_status(*issue("short")), expirationTimestamp=SOON)
    else:
        plugin.answers(**as_status(*issue("short", lasts=7)))
    process = forward(*EACH_REQUEST, "--kubeconfig", save(plugin.user()))
    assert served(process)
    # The next one has no rights, so a 403 that names it proves that no old connection is still in use.
    plugin.answers(**as_status(*issue("renewed", group="nobody")))
    refusal = wait_until(lambda: (answer := fetch(process.port)).status != 200 and answer, what="a renewal")
    assert "renewed" in refusal.text
    assert len(plugin.runs) == 2


def test_replaced_certificate_files_are_picked_up(forward, save, tmp_path):
    def install(*pems):
        for name, pem in zip(("crt", "key"), pems, strict=True):
            replace_file(tmp_path / name, pem.decode())

    install(*issue("first"))
    process = forward(*EACH_REQUEST, "--kubeconfig", save({"client-certificate": "crt", "client-key": "key"}))
    assert served(process)
    install(*issue("second", group="nobody"))
    wait_until(lambda: "second" in fetch(process.port).text, 10, what="the new certificate")


def test_a_replaced_kubeconfig_and_token_file_are_picked_up(forward, save, account, tmp_path):
    certificate, key = issue("first")
    path = save(inline(client_certificate=certificate, client_key=key))
    process = forward(*EACH_REQUEST, "--kubeconfig", path)
    assert served(process)

    powerless = account({"pods": "get"})
    replace_file(tmp_path / "token", token_of(powerless) + "\n")
    save({"tokenFile": "token"})
    wait_until(lambda: powerless.name in fetch(process.port).text, 10, what="the new kubeconfig")

    replace_file(tmp_path / "token", token_of(account({"services/proxy": "get", "services": "get"})))
    wait_until(lambda: served(process), 10, what="the new token")

    replace_file(path, "users: [")
    process.wait_for(lambda: served(process) and "last good" in process.stderr, "a warning")
    assert served(process)


def test_the_service_account_is_used_and_its_token_reread(spawn, account, tmp_path):
    replace_file(tmp_path / "token", token_of(account({"services/proxy": "get", "services": "get"})))
    replace_file(tmp_path / "ca.crt", cluster.state("ca.crt").read_text())
    # What the kubelet gives a pod, in a mount namespace of the test's own.
    folder = "/var/run/secrets/kubernetes.io/serviceaccount"
    mount = f"mount -t tmpfs none /var/run && mkdir -p {folder} && mount -o bind,ro {tmp_path} {folder}"
    env = {"KUBECONFIG": None, "HOME": tmp_path, "KUBERNETES_SERVICE_PORT": cluster.APISERVER_PORT}
    env["KUBERNETES_SERVICE_HOST"] = cluster.NODE_IP
    process = spawn(
        "unshare", "--mount", "sh", "-c", f'{mount} && exec "$@"', "-", FORWARD, *EACH_REQUEST, env=env
    )
    assert served(process.wait_for_ports())
    powerless = account({"pods": "get"})
    replace_file(tmp_path / "token", token_of(powerless))
    wait_until(lambda: powerless.name in fetch(process.port).text, 10, what="the new token")


async def test_a_parsed_kubeconfig_with_inline_keys_needs_no_trust():
    certificate, key = issue("from-a-secret")
    ca = {"certificate-authority": None, **inline(certificate_authority=cluster.state("ca.crt").read_bytes())}
    config = cluster.kubeconfig(inline(client_certificate=certificate, client_key=key), **ca)
    assert await reaches_web(kubeconfig=config)


async def test_the_official_clients_configuration_works():
    with new_client_from_config(str(cluster.state("kubeconfig"))) as client:
        assert await reaches_web(configuration=client)
        assert await reaches_web(configuration=client.configuration)


def test_kubeconfig_cut_off_before_or_inside_its_token_costs_no_request(forward, account, tmp_path):
    token = token_of(account({"services/proxy": "get", **KUBECTL_RIGHTS}, namespace="default"))
    whole = cluster.kubeconfig({"token": token})
    users = whole.pop("users")
    text = yaml.safe_dump(whole) + yaml.safe_dump({"users": users})
    path = replace_file(tmp_path / "config", text)
    process = forward(*EACH_REQUEST, "--kubeconfig", path)
    assert served(process)
    for count, cut in enumerate([text.index("token:"), text.index(token) + 100], start=1):
        replace_file(path, text[:cut])

        def has_noticed(count=count):
            assert crowd_is_served(process)
            return process.stderr.count("keeping the last good credentials") == count

        wait_until(has_noticed, what="the warning")
        assert crowd_is_served(process)


def test_a_login_prompts_on_the_terminal_while_stdio_carries_a_pipe(tmp_path):
    plugin = Plugin(tmp_path)
    prompt = 'echo MFA > /dev/tty; read code < /dev/tty; [ "$code" = 123456 ] || exit 1'
    plugin.answers(first=prompt, **as_status(*issue("mfa")))
    path = replace_file(
        tmp_path / "config", cluster.kubeconfig(plugin.user(), **{"tls-server-name": "localhost."})
    )
    keyboard, terminal = pty.openpty()
    argv = ["setsid", "--wait", "sh", "-c", f'exec 3<>{os.ttyname(terminal)}; exec "$@"', "sh", FORWARD]
    argv += ["stdio", "--kubeconfig", path, "svc/web", "80"]
    with open(keyboard, "r+b", buffering=0) as keys, open(terminal), ThreadPoolExecutor() as pool:
        pool.submit(lambda: keys.readline() and keys.write(b"123456\n"))
        answer = subprocess.check_output(argv, input=b"GET / HTTP/1.0\r\n\r\n", timeout=60)
    assert b"\r\n\r\nweb-" in answer
