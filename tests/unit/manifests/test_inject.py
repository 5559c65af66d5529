import difflib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import kubernetes_validate
import pytest
import trustme
import yaml

from forward.cli.inject import inject as command
from forward.config.load import parse_config
from forward.manifests import tree
from forward.model.errors import ConfigError
from forward.model.spec import Listen
from tests.support.chart import load_objects, of_kind, only
from tests.support.inject import CONFIG, json_stream, pod, pod_spec, with_config

REMOTE = """
clusters: {prod: {kubeconfig: /etc/prod/value}}
forwards: [{name: db, listen: 5432, target: {name: db, cluster: prod}}]
"""
APP = """\
# The shop.
apiVersion: v1
kind:   Service   # spaced oddly
metadata: { name: shop }
spec: {ports: [{port: 80}]}
--- # its pods
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop  # keep me
spec:
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels: {app: shop}
    spec:
      initContainers:
        - name: migrate
          image: 'shop:1'
      # The app itself.
      containers:
        - name: shop
          image: "shop:1"
          stdin: yes
          ports:
            - containerPort: 8080
          args:
            - |
              one

              two
          volumeMounts:
            - {name: keys, mountPath: /keys}
      volumes:
        - name: keys
          secret: {secretName: keys, defaultMode: 0440}
# The end.
---
apiVersion: batch.example/v1
kind: Job
metadata: {name: foreign}
"""


def test_lines_are_only_added_so_comments_and_other_documents_stay(inject):
    output = inject(APP)
    changes = difflib.SequenceMatcher(None, APP.splitlines(), output.splitlines(), autojunk=False)
    assert {tag for tag, *_ in changes.get_opcodes()} == {"equal", "insert"}
    objects = load_objects(output)
    kinds = ["Service", "ConfigMap", "ServiceAccount", "Role", "RoleBinding", "Deployment", "Job"]
    assert [each["kind"] for each in objects] == kinds
    assert [each["name"] for each in pod_spec(output, "Deployment")["initContainers"]] == [
        "forward",
        "migrate",
    ]
    for each in objects[:-1]:
        kubernetes_validate.validate(each, "1.34", strict=True)


def workload(kind):
    template = {"spec": pod()["spec"]}
    spec = {"Pod": template["spec"], "CronJob": {"jobTemplate": {"spec": {"template": template}}}}
    version = "v1" if kind in ("Pod", "ReplicationController") else "batch/v1" if "Job" in kind else "apps/v1"
    spec = spec.get(kind, {"template": template})
    return {"apiVersion": version, "kind": kind, "metadata": {"name": "app"}, "spec": spec}


KINDS = [
    "Pod",
    "Deployment",
    "StatefulSet",
    "DaemonSet",
    "ReplicaSet",
    "ReplicationController",
    "Job",
    "CronJob",
]
LIST = {"apiVersion": "v1", "kind": "List", "items": [workload(kind) for kind in KINDS]}
FORMS = {
    "documents": yaml.safe_dump_all(LIST["items"]),
    "list": "# A list.\n" + yaml.safe_dump(LIST).replace("\n- ", "\n# An item.\n- "),
    "flow list": yaml.safe_dump(LIST, default_flow_style=True),
    "json list": json.dumps(LIST),
    "json documents": "".join(f"---\n{json.dumps(each)}\n" for each in LIST["items"]),
    "json stream": "".join(json.dumps(each, indent="\t") for each in LIST["items"]),
    "files with marks, joined": "".join(f"---\n\ufeff{yaml.safe_dump(each)}" for each in LIST["items"]),
    "crlf": yaml.safe_dump_all(LIST["items"], explicit_start=True).replace("\n", "\r\n"),
    "utf-16": yaml.safe_dump_all(LIST["items"], indent=4).encode("utf-16"),
    "no last newline": yaml.safe_dump_all(LIST["items"], explicit_end=True).rstrip(),
    "beside a huge document": f"kind: Huge\ntext: {'x' * 2**21}\n---\n" + yaml.safe_dump(LIST),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_workload_is_injected_and_twice_equals_once(inject, form):
    once = inject(FORMS[form])
    documents = json_stream(once) if form == "json stream" else load_objects(once.replace("\ufeff", ""))
    objects = [item for each in documents for item in each.get("items", [each])]
    for kind in KINDS:
        assert json.dumps(only(objects, kind)).count('"restartPolicy": "Always"') == 1
    assert len({each["metadata"]["name"] for each in of_kind(objects, "ConfigMap")}) == len(KINDS)
    assert once.count("# An item.") == (len(KINDS) if form == "list" else 0)
    assert ("\r\n" in once) == (form == "crlf")
    assert inject(once) == once


def test_a_json_object_becomes_a_json_list(inject):
    once = inject(json.dumps(pod()))
    assert [each["kind"] for each in json.loads(once)["items"]][::4] == ["ConfigMap", "Pod"]
    assert inject(once) == once


@pytest.mark.parametrize("manifest", [APP, FORMS["list"]], ids=["documents", "list"])
def test_injecting_again_drops_what_the_new_config_does_not_need(inject, manifest):
    wide = with_config("listen: 5000, target: {name: a, namespace: data}")
    first = inject(manifest, "-n", "shop", "--secret", "a:/a", config=wide)
    second = inject(first)
    assert load_objects(second) == load_objects(inject(manifest, "-n", "shop"))
    assert [line for line in second.split("\n") if "#" in line] == [
        line for line in inject(manifest).split("\n") if "#" in line
    ]


def test_injecting_again_keeps_resources_that_were_edited(inject):
    edited = inject(APP).replace("64Mi", "99Mi")
    assert inject(edited) == edited


@pytest.mark.parametrize(
    ("given", "account", "is_made"),
    [
        ({}, "app-pod-forward", True),
        ({"serviceAccountName": "default"}, "app-pod-forward", True),
        ({"serviceAccount": "default"}, "app-pod-forward", True),
        ({"serviceAccountName": "own"}, "own", False),
        ({"serviceAccount": "own"}, "own", False),
    ],
)
def test_rights_go_to_the_workloads_own_account_or_a_new_one(inject, given, account, is_made):
    objects = load_objects(inject(pod(**given)))
    spec = only(objects, "Pod")["spec"]
    assert {spec[key] for key in spec if key.startswith("serviceAccount")} == {account}
    assert only(objects, "RoleBinding")["subjects"] == [{"kind": "ServiceAccount", "name": account}]
    assert len(of_kind(objects, "ServiceAccount")) == is_made


def test_rights_in_another_namespace_name_where_the_workload_will_be(inject, tmp_path):
    def subject(manifest, *flags):
        output = inject(
            manifest, *flags, config=with_config("listen: 5000, target: {name: a, namespace: data}")
        )
        binding = only(load_objects(output), "RoleBinding")
        assert binding["metadata"]["namespace"] == "data"
        return binding["subjects"][0]["namespace"]

    with pytest.raises(ConfigError, match="pass --namespace"):
        subject(pod())
    kubeconfig = {
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a", "namespace": "current"}}],
        "clusters": [{"name": "a", "cluster": {"server": "https://127.0.0.1:1"}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    assert subject(pod()) == "current"
    assert subject(pod(), "-n", "flag") == "flag"
    assert subject(pod() | {"metadata": {"name": "a", "namespace": "own"}}, "-n", "flag") == "own"


def test_a_remote_cluster_takes_a_secret_and_no_rights_or_token(inject):
    output = inject(pod(), "--secret", "prod:/etc/prod/", config=REMOTE)
    assert [each["kind"] for each in load_objects(output)] == ["ConfigMap", "Pod"]
    spec = pod_spec(output)
    assert "serviceAccountName" not in spec
    assert spec["volumes"][1:] == [{"name": "forward-secret-0", "secret": {"secretName": "prod"}}]
    assert spec["initContainers"][0]["volumeMounts"][1]["mountPath"] == "/etc/prod"


def test_a_path_in_one_of_the_apps_volumes_is_shared_with_the_sidecar(inject):
    output = inject(APP, config=with_config("listen: 'unix:/keys/db.sock', target: {name: a}"))
    assert {"name": "keys", "mountPath": "/keys"} in pod_spec(output, "Deployment")["initContainers"][0][
        "volumeMounts"
    ]


def test_a_listeners_secret_is_granted_and_its_client_authority_goes_into_the_config_map(inject, tmp_path):
    (tmp_path / "clients.crt").write_bytes(ca := trustme.CA().cert_pem.bytes())
    tls = "tls: {secret: edge, clientCaFile: clients.crt}"
    objects = load_objects(
        inject(pod(), config=with_config(f"listen: 8443, {tls}, target: {{url: 'http://a'}}"))
    )
    [rule] = only(objects, "Role")["rules"]
    assert (rule["resources"], rule["resourceNames"]) == (["secrets"], ["edge"])
    assert only(objects, "ConfigMap")["data"]["clients.crt"] == ca.decode()
    with pytest.raises(ConfigError, match=r"tls\.pem needs an absolute path"):
        inject(pod(), config=with_config("listen: 8443, tls: {certFile: tls.pem}, target: {name: a}"))


def test_a_backends_secret_is_granted_by_name_and_its_key_file_stays_out_of_the_config_map(inject, tmp_path):
    def config(tls):
        return with_config(f"listen: 5000, protocol: http, target: {{name: a, scheme: https, tls: {tls}}}")

    rules = only(load_objects(inject(pod(), config=config("{secret: client}"))), "Role")["rules"]
    assert [rule["resourceNames"] for rule in rules if rule["resources"] == ["secrets"]] == [["client"]]
    (tmp_path / "tls.pem").write_text("hunter2")
    with pytest.raises(ConfigError, match="only CA files go into the ConfigMap"):
        inject(pod(), config=config("{certFile: tls.pem}"))


def test_a_ca_file_beside_the_config_travels_with_it(inject, tmp_path):
    ca = trustme.CA()
    (tmp_path / "certs").mkdir()
    (tmp_path / "certs/ca.crt").write_bytes(ca.private_key_pem.bytes() + ca.cert_pem.bytes())
    target = "{name: a, scheme: https, tls: {caFile: certs/ca.crt}}"
    output = inject(pod(), config=with_config(f"listen: 5000, protocol: http, target: {target}"))
    keys = {each["path"]: each["key"] for each in pod_spec(output)["volumes"][0]["configMap"]["items"]}
    assert (
        only(load_objects(output), "ConfigMap")["data"][keys["certs/ca.crt"]] == ca.cert_pem.bytes().decode()
    )
    assert "forward.yaml" in keys
    assert "PRIVATE" not in output


@pytest.mark.parametrize(
    ("config", "port"),
    [
        (CONFIG, 9091),
        (f"---\n{CONFIG}...\n", 9091),
        ("  forwards: []", 9091),
        (json.dumps(yaml.safe_load(CONFIG), indent=2), 9091),
        (CONFIG + "admin: {listen: '0.0.0.0:9999'}", 9999),
    ],
)
def test_the_config_keeps_its_text_and_has_an_admin_server_for_the_probes(inject, config, port):
    output = inject(pod(), config=config)
    text = only(load_objects(output), "ConfigMap")["data"]["forward.yaml"]
    assert parse_config(text, "", Path()).admin == Listen(port, ("0.0.0.0",))
    assert all(line in text for line in config.split("\n"))
    [sidecar] = pod_spec(output)["initContainers"]
    assert sidecar["readinessProbe"]["httpGet"]["port"] == port
    assert sidecar["startupProbe"]["exec"]["command"][-2:] == [str(port), "/startup"]


@pytest.mark.parametrize(
    "admin", ["admin: {}  # as discover writes it", "admin:", "admin: null", "admin: { }"]
)
def test_an_admin_that_names_no_address_gets_the_one_for_the_probes(inject, admin):
    output = inject(pod(), config=f"{admin}\n{CONFIG}")
    text = only(load_objects(output), "ConfigMap")["data"]["forward.yaml"]
    assert parse_config(text, "", Path()).admin == Listen(9091, ("0.0.0.0",))
    assert text.endswith(CONFIG)


@pytest.mark.parametrize(("probe", "path"), [("startupProbe", "/startup"), ("livenessProbe", "/livez")])
def test_the_probes_that_a_mesh_must_not_rewrite_are_commands_that_pass_only_on_a_200(inject, probe, path):
    class Admin(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status if self.path == path else 404)
            self.end_headers()

    def run_probe():
        return subprocess.run([sys.executable, *command[1:]], capture_output=True, text=True, timeout=30)

    with HTTPServer(("127.0.0.1", 0), Admin) as server:
        output = inject(pod(), config=CONFIG + f"admin: {{listen: '0.0.0.0:{server.server_port}'}}")
        command = pod_spec(output)["initContainers"][0][probe]["exec"]["command"]
        for status in (503, 200):
            threading.Thread(target=server.handle_request, daemon=True).start()
            assert run_probe().returncode == (status != 200)
    refused = run_probe()
    assert refused.returncode == 1
    assert [line.split(":")[0] for line in refused.stderr.splitlines()] == ["ConnectionRefusedError"]


def test_proxy_variables_are_passed_down_in_both_cases_only_on_request(inject):
    env = dict.fromkeys(["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "no_proxy"])
    env |= {"https_proxy": "http://me:$(X)@proxy:3128", "NO_PROXY": "on"}
    assert "env" not in pod_spec(inject(pod(), env=env))["initContainers"][0]
    variables = pod_spec(inject(pod(), "--pass-proxy-env", env=env))["initContainers"][0]["env"]
    assert {each["name"]: each["value"] for each in variables} == {
        **dict.fromkeys(["HTTPS_PROXY", "https_proxy"], "http://me:$$(X)@proxy:3128"),
        **dict.fromkeys(["NO_PROXY", "no_proxy"], "on"),
    }


def test_a_workload_can_opt_out(inject):
    other = pod() | {"metadata": {"name": "other", "annotations": {"kube-forward/inject": "false"}}}
    assert load_objects(inject(yaml.safe_dump_all([pod(), other])))[-1] == other


NODE = with_config("listen: 5000, protocol: http, target: {kind: node, name: worker}")
GATEWAY = with_config("listen: 5000, protocol: gateway")


def test_a_node_is_granted_by_name_on_request(inject):
    [rule] = only(load_objects(inject(pod(), "--allow-nodes", "-n", "a", config=NODE)), "ClusterRole")[
        "rules"
    ]
    assert (rule["resources"], rule["resourceNames"]) == (["nodes/proxy"], ["worker"])


def test_rights_can_be_left_to_the_user(inject):
    output = inject(pod(), "--no-rbac", config=GATEWAY)
    assert [each["kind"] for each in load_objects(output)] == ["ConfigMap", "Pod"]
    assert "forward-token" in output


def test_a_token_file_and_a_plug_in_need_exist_only_in_the_pod(inject):
    options = "{allowNamespaces: [a], tokenFile: /etc/gateway/token}"
    gateway = with_config(f"listen: '0.0.0.0:5000', protocol: gateway, options: {options}")
    assert "secretName: token" in inject(pod(), "-n", "a", "--secret", "token:/etc/gateway", config=gateway)
    assert "protocol: banner" in inject(pod(), config=with_config("listen: 5000, protocol: banner"))


def test_an_ingress_block_brings_the_rights_to_keep_that_ingress(inject):
    output = inject(pod(), config="forwards: []\ningress: {name: shop, service: shop}")
    rules = only(load_objects(output), "Role")["rules"]
    assert [(" ".join(rule["verbs"]), rule.get("resourceNames")) for rule in rules] == [
        ("create", None),
        ("get list watch update delete", ["shop"]),
    ]


TAKEN = "kind: ConfigMap\nmetadata: {name: app-pod-forward}\n---\n" + yaml.safe_dump(pod())
PUBLISHED_ON_LOOPBACK = """
ingress: {name: a, service: a}
forwards: [{name: a, listen: 5000, protocol: http, routes: [{externalUrl: "http://a", target: {name: a}}]}]
"""


@pytest.mark.parametrize(
    ("manifest", "config", "message"),
    [
        ("", CONFIG, "holds no Pod, Deployment"),
        ("a: b\n---\nkind: Pod\nspec: [", CONFIG, ":4: not valid YAML"),
        ("a: b\n---\na: b\n--- {kind: Pod}", CONFIG, ":4: put the --- before this on a line"),
        ("a: b\nc: \x01", CONFIG, ":2: remove the control character"),
        ("a:\n\tb: c", CONFIG, ":2: indent with spaces"),
        ("a: *b", CONFIG, ":1: this alias has no anchor"),
        ("a: &a [*a]", CONFIG, ":1: this alias has no anchor"),
        ("a: {{ b }}", CONFIG, "left unfilled"),
        ("<<: a", CONFIG, "<< takes a map"),
        ('{"a": ' * 5000 + "1" + "}" * 5000, CONFIG, "nested deeper"),
        ("- &0 a\n" + "".join(f"- &{i + 1} [*{i}, *{i}]\n" for i in range(60)), CONFIG, "100 times as large"),
        (b"a: \xe9\n", CONFIG, "save the file as UTF-8"),
        ("apiVersion: v1\nkind: Pod", CONFIG, "no valid metadata.name"),
        (pod(containers=None), CONFIG, "Pod/app: it has no spec.containers"),
        (pod(volumes="a"), CONFIG, "volumes must be a list"),
        (pod(containers=[{"name": "forward"}]), CONFIG, "a container of its own named forward"),
        (pod(volumes=[{"name": "forward-config"}]), CONFIG, "a volume of its own named forward-config"),
        (TAKEN, CONFIG, "needs the name of ConfigMap/app-pod-forward"),
        (APP, with_config("listen: 8080, target: {name: a}"), "its container shop uses port 8080"),
        (pod(containers=[{"ports": [{"containerPort": 9091}]}]), CONFIG, "port 9091, as the sidecar's admin"),
        (APP, with_config("listen: 9091, target: {name: a}"), "9091 is taken by admin.listen"),
        (APP, CONFIG + "admin: {listen: 9091}", 'set admin.listen to "0.0.0.0:9091"'),
        (APP, CONFIG + "clusters: {a: {context: a}}", "set clusters.a.kubeconfig"),
        (APP, CONFIG + "clusters: {a: {kubeconfig: a.yaml}}", "only CA files go into the ConfigMap"),
        (APP, with_config("listen: 5000"), r"forward.yaml:1: forwards\[0\]: .*target"),
        (APP, with_config("listen: 5000, target: {name: a}, options: {a: 1}"), "options.a: .*no option"),
        (APP, with_config("listen: '0.0.0.0:5000', protocol: gateway"), "token"),
        (APP, PUBLISHED_ON_LOOPBACK, 'listen on "0.0.0.0:5000"'),
        (APP, REMOTE, "pass --secret NAME:/etc/prod"),
        (APP, NODE, "pass --allow-nodes"),
        (APP, GATEWAY, "set allowNamespaces"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_could_not_work_is_refused_with_its_cure(inject, manifest, config, message):
    with pytest.raises(ConfigError, match=message):
        inject(manifest, config=config)


def test_the_flags_are_the_promised_ones():
    flags = {flag for parameter in command.params for flag in parameter.opts}
    assert flags == {
        *("manifest", "-f", "--file", "--image", "-n", "--namespace", "--secret"),
        *("--pass-proxy-env", "--allow-nodes", "--no-rbac", "--only", "--requests", "--limits"),
    }


def test_a_warning_for_many_workloads_is_printed_once_with_their_count(inject):
    pods = [pod(f"app-{number}") for number in range(50)] + [pod("odd", hostPID=True)]
    inject({"apiVersion": "v1", "kind": "List", "items": pods})
    common, single = inject.warnings
    assert common.startswith("warning: Pod/app-0, Pod/app-1, Pod/app-2 and 48 more: it gets a new service")
    assert single.startswith("warning: Pod/odd: with hostPID")


@pytest.mark.parametrize(
    ("manifest", "hint"),
    [
        (f"```yaml\n{APP}```\n", ":1: .*remove the ``` lines"),
        (APP.replace("kind: Deployment", "kind:\xa0Deployment"), ":9: .*no-break space"),
        (APP.replace("\n  ", "\n\xa0\xa0"), "no-break space"),
        (
            yaml.safe_dump(pod()).replace("name: app\nspec", "name:\xa0app\nspec"),
            "line 4 of .*no-break space",
        ),
        ("a: b\n---\nc: [d,\ne\nf: g", ":5: .*from line 3 on"),
    ],
    ids=range(5),
)
def test_a_slip_gets_the_hint_that_it_gets_in_a_config(inject, manifest, hint):
    with pytest.raises(ConfigError, match=hint):
        inject(manifest)


def test_a_no_break_space_in_a_value_is_kept(inject):
    assert "note: |\n  prix:\xa0bas\n" in inject(yaml.safe_dump(pod()) + "note: |\n  prix:\xa0bas\n")


def test_input_past_a_limit_is_refused(inject, monkeypatch):
    with pytest.raises(ConfigError, match="larger than the limit of 32 MiB"):
        inject(b"#" * (32 * 2**20 + 1))
    with pytest.raises(ConfigError, match="more workloads than the limit of 10,000"):
        inject('{"apiVersion": "v1", "kind": "Pod"}' * 10_001)
    with pytest.raises(ConfigError, match="more documents than the limit of 100,000"):
        inject("---\n" * 100_001)
    with pytest.raises(ConfigError, match="70 copies of the config would be larger than the limit of 32 MiB"):
        inject("".join(json.dumps(pod(f"app-{n}")) for n in range(70)), config=CONFIG + "#" * 500_000)
    monkeypatch.setattr(tree, "_INPUT", tree._INPUT._replace(max_values=1000))
    with pytest.raises(ConfigError, match=r":668: .*limit of 1,000 keys and values"):
        inject("---\na: b\n" * 400)
