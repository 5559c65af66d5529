"""kuberc's policy on credential plugins, with a plugin that notes each run."""

import pytest

from forward.credentials.cache import Credentials
from forward.model.errors import ConfigError, CredentialsError
from forward.model.spec import ClusterSpec
from tests.support.credentials import Plugin, authorization, document

HEAD = "apiVersion: kubectl.config.k8s.io/v1beta1\nkind: Preference\n"
DENY = f"{HEAD}credentialPluginPolicy: DenyAll\n"
ALLOW = f"{HEAD}credentialPluginPolicy: Allowlist\ncredentialPluginAllowlist:\n"


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    plugin = Plugin(tmp_path)
    plugin.answers(token="issued")
    return plugin


@pytest.fixture
def kuberc(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("KUBERC", "KUBECTL_KUBERC"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / ".kube").mkdir()
    return tmp_path / ".kube/kuberc"


async def log_in(user):
    return authorization(await Credentials(ClusterSpec(document(user))).current())


@pytest.mark.parametrize("command", ["plugin", "{path}"])
@pytest.mark.parametrize(
    "text",
    [
        "",
        f"{HEAD}# credentialPluginPolicy: DenyAll\naliases: [not YAML",
        f"{HEAD}credentialPluginPolicy: AllowAll",
        ALLOW + "- name: other\n- name: plugin",
        ALLOW + "- command: {path}",
    ],
)
async def test_plugin_that_the_policy_allows_runs(plugin, kuberc, text, command):
    kuberc.write_text(text.format(path=plugin.path))
    assert await log_in(plugin.user(command=command.format(path=plugin.path))) == "Bearer issued"


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        (DENY, CredentialsError, "kuberc does not let the credential plugin .* run: .* DenyAll"),
        (f"---\nkind: Other\n---\n{DENY}", CredentialsError, "DenyAll"),
        ('{"kind": "Preference", "credentialPluginPolicy": "DenyAll"}', CredentialsError, "DenyAll"),
        ('{"aliases": [{"name": "#"}], "credentialPluginPolicy": "DenyAll"}', CredentialsError, "DenyAll"),
        (f"kind: Other  # has no credentialPluginPolicy\n---\n{DENY}", CredentialsError, "DenyAll"),
        (f"aliases: [{{name: credentialPluginPolicy}}]\n---\n{DENY}", CredentialsError, "DenyAll"),
        (ALLOW + "- command: /elsewhere/plugin", CredentialsError, "add it to credentialPluginAllowlist"),
        (ALLOW, ConfigError, "takes a credentialPluginAllowlist"),
        (ALLOW + "- comand: plugin", ConfigError, "takes a credentialPluginAllowlist"),
        (
            f"{HEAD}credentialPluginAllowlist: [{{name: other}}]",
            ConfigError,
            "takes a credentialPluginAllowlist",
        ),
        (f"{HEAD}credentialPluginPolicy: denyall", ConfigError, "one of AllowAll, DenyAll"),
        (f"kind: Other\n---\n{DENY}a: b: c", ConfigError, "kuberc:6"),
        ("credentialPluginPolicy:DenyAll", ConfigError, "is not a kuberc"),
    ],
)
async def test_plugin_does_not_run_against_the_policy_or_a_faulty_one(plugin, kuberc, text, error, words):
    kuberc.write_text(text)
    with pytest.raises(error, match=words):
        await log_in(plugin.user())
    assert not plugin.runs


async def test_policy_holds_for_an_auth_providers_command_and_spares_a_token(plugin, kuberc):
    kuberc.write_text(DENY.replace("\n", "\r\n"), encoding="utf-16")
    with pytest.raises(CredentialsError, match="DenyAll"):
        await log_in({"auth-provider": {"name": "gcp", "config": {"cmd-path": str(plugin.path)}}})
    assert await log_in({"token": "plain"}) == "Bearer plain"


async def test_plugins_own_path_does_not_swap_the_program_that_was_allowed(plugin, kuberc, tmp_path):
    (folder := tmp_path / "other").mkdir()
    other = Plugin(folder)
    kuberc.write_text(ALLOW + "- name: plugin")
    await log_in(plugin.user(command="plugin", env=[{"name": "PATH", "value": f"{folder}:/usr/bin:/bin"}]))
    assert (len(plugin.runs), other.runs) == (1, [])


async def test_variables_turn_it_off_or_name_another_file(plugin, kuberc, monkeypatch):
    kuberc.write_text(DENY)
    for name, value in [("KUBERC", "off"), ("KUBECTL_KUBERC", "false")]:
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert await log_in(plugin.user()) == "Bearer issued"
    monkeypatch.setenv("KUBERC", f"{kuberc}.absent")
    with pytest.raises(ConfigError, match=r"kuberc\.absent"):
        await log_in(plugin.user())
