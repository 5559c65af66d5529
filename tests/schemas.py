"""Rewrite the JSON Schemas of the config file and the charts: `python -m tests.schemas`."""

import json
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from forward.config.model import File
from forward.model.spec import SIZE

ROOT = Path(__file__).parents[1]

TEXT, FLAG, MAP = {"type": "string"}, {"type": "boolean"}, {"type": "object"}
UNSET_OR_FLAG = {"type": ["boolean", "null"]}
COUNT = {"type": "integer", "minimum": 0}
TEXTS, MAPS = {"type": "array", "items": TEXT}, {"type": "array", "items": MAP}
LABELS = {"type": "object", "additionalProperties": TEXT}


def schema_of(kind, definitions):
    origin, inner = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return inner[1].schema
    if origin is list:
        return {"type": "array", "items": schema_of(inner[0], definitions)}
    if origin is dict:
        values = inner[1] is Any or schema_of(inner[1], definitions)
        if inner[0] is str:
            return MAP | {"additionalProperties": values}
        return MAP | {"patternProperties": {schema_of(inner[0], definitions)["pattern"]: values}}
    if inner:  # X | None: with no null in the schema, an editor's or Helm's complaint is one line
        return schema_of(inner[0], definitions)
    properties = {}
    for name, (_, value, key) in kind.keys.items():
        default = {} if key.default in (None, ...) else {"default": key.default}
        schema = schema_of(value, definitions) | default | {"description": key.description}
        properties[name] = dict(sorted(schema.items()))
    required = [name for name, (*_, key) in kind.keys.items() if key.default is ...]
    schema = section(required) | {"properties": properties, "title": kind.__name__}
    definitions[kind.__name__] = dict(sorted(schema.items()))
    return {"$ref": f"#/$defs/{kind.__name__}"}


def json_schema():
    definitions = {}
    schema_of(File, definitions)
    top = definitions.pop("File")
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$defs": dict(sorted(definitions.items())),
        **top,
        "title": "forward's config file",
        "patternProperties": {"^x-": {"description": "Ignored: a place for YAML anchors."}},
    }


def section(required=(), **properties):
    schema = {"type": "object", "additionalProperties": False, "properties": properties}
    return schema | ({"required": list(required)} if required else {})


def one_of(*choices):
    return {"enum": list(choices)}


def options_for(protocol, **options):
    named = {"pattern": "^" + "".join(f"[{letter}{letter.upper()}]" for letter in protocol) + "$"}
    return {
        "if": {"properties": {"protocol": named}, "required": [] if protocol == "tcp" else ["protocol"]},
        "then": {"properties": {"options": section(**options)}},
    }


def values_schema():
    config = json_schema()["$defs"]
    duration = config["Shutdown"]["properties"]["drain"]
    name = config["Forward"]["properties"]["name"]["pattern"]
    key = "^[-._a-zA-Z0-9]+$"
    gateway = options_for(
        "gateway",
        allowNamespaces=TEXTS,
        allowClusters=TEXTS,
        allowDefaultCluster=FLAG,
        allowNodes=FLAG,
        accessLog=FLAG,
        tokenFile={"type": ["string", "null"]},
        transport=one_of("auto", "portforward", "relay", "proxy"),
    )
    options = [
        options_for("tcp"),
        options_for("http", accessLog=FLAG, allowOrigins=TEXTS, forwardedHeaders=FLAG),
        gateway,
    ]
    relay = TEXT | {"pattern": "^$|" + config["Cluster"]["properties"]["relay"]["pattern"]}
    domain = TEXT | {"pattern": "^$|" + config["Cluster"]["properties"]["clusterDomain"]["pattern"]}
    cluster = section(
        ["secretName"],
        secretName=TEXT,
        key=TEXT | {"pattern": key},
        context=TEXT,
        trusted=FLAG,
        relay=relay,
        clusterDomain=domain,
    )
    forward = {"allOf": [{"$ref": "#/$defs/Forward"}, *options]}
    rule = section(
        ["apiGroups", "resources", "verbs"],
        namespace=TEXT | {"pattern": "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"},
        **dict.fromkeys(["apiGroups", "resources", "resourceNames", "verbs"], TEXTS),
    )
    peers = MAPS | {"type": ["array", "null"]}
    values = section(
        image=section(
            repository=TEXT,
            tag={"type": ["string", "integer"]},
            digest=TEXT | {"pattern": "^(sha(256|512):[0-9a-f]+)?$"},
            pullPolicy=one_of("", "Always", "IfNotPresent", "Never"),
        ),
        imagePullSecrets={"type": "array", "items": section(["name"], name=TEXT)},
        nameOverride=TEXT,
        fullnameOverride=TEXT,
        forwards={
            "type": ["array", "object", "null"],
            "items": {"allOf": [{"$ref": "#/$defs/KnownForward"}, {"required": ["name"]}]},
            "propertyNames": {"pattern": name},
            "additionalProperties": {"if": {"type": "null"}, "else": {"$ref": "#/$defs/KnownForward"}},
        },
        clusters=MAP | {"propertyNames": {"pattern": name}, "additionalProperties": cluster},
        clusterSecrets=section(**config["ClusterSecrets"]["properties"]) | {"type": ["object", "null"]},
        relay=relay,
        clusterDomain=domain,
        files=LABELS | {"propertyNames": {"pattern": key, "not": {"const": "forward.yaml"}}},
        admin=section(port={"type": "integer", "minimum": 1024, "maximum": 65535}),
        shutdown=section(
            delay={"type": duration["type"], "pattern": f"^$|{duration['pattern']}"},
            drain={"type": duration["type"], "pattern": duration["pattern"]},
        ),
        memoryBudget={"type": "string", "pattern": f"^$|^{SIZE}$"},
        proxy=section(http=TEXT, https=TEXT, noProxy=TEXT),
        sidecar=section(enabled=FLAG),
        serviceAccount=section(create=FLAG, name=TEXT, annotations=LABELS),
        rbac=section(create=FLAG, allowNodes=FLAG, extraRules={"type": "array", "items": rule}),
        replicaCount=COUNT,
        autoscaling=section(
            enabled=FLAG, minReplicas=COUNT, maxReplicas=COUNT, targetCPUUtilizationPercentage=COUNT
        ),
        podDisruptionBudget=section(enabled=FLAG, maxUnavailable={"type": ["integer", "string"]}),
        strategy=section(type=one_of("RollingUpdate", "Recreate"), rollingUpdate=MAP),
        service=section(
            type=one_of("ClusterIP", "NodePort", "LoadBalancer"),
            annotations=LABELS,
            loadBalancerSourceRanges=TEXTS,
        ),
        httpRoute=section(
            parentRefs={"type": "array", "items": MAP | {"required": ["name"]}}, annotations=MAP
        ),
        ingress=section(enabled=FLAG, service=TEXT, className=TEXT, secretName=TEXT, annotations=MAP),
        networkPolicy=section(enabled=UNSET_OR_FLAG, **{"from": peers}, metricsFrom=peers),
        serviceMonitor=section(enabled=FLAG, interval=TEXT, labels=LABELS),
        prometheusRule=section(enabled=FLAG, selector=TEXT, labels=LABELS),
        test=section(enabled=UNSET_OR_FLAG, path=TEXT | {"pattern": "^/"}),
        resources=section(requests=MAP, limits=MAP, claims=MAPS),
        securityContext=MAP,
        podSecurityContext=MAP,
        commonLabels=LABELS,
        commonAnnotations=LABELS,
        podLabels=LABELS,
        podAnnotations=LABELS,
        nodeSelector=LABELS,
        tolerations=MAPS,
        affinity=MAP,
        topologySpreadConstraints=MAPS,
        priorityClassName=TEXT,
        extraArgs=TEXTS,
        extraEnv=MAPS,
        extraInitContainers=MAPS,
        extraVolumes=MAPS,
        extraVolumeMounts=MAPS,
        # Helm passes these two to a dependency.
        enabled=FLAG,
        **{"global": MAP},
    )
    titles = ("Forward", "ListenerTls", "Route", "Target", "Timeouts", "Tls")
    definitions = {title: config[title] for title in titles}
    definitions["Forward"]["required"].remove("name")  # in a map, its key
    for title in ("Tls", "ListenerTls"):
        definitions[title]["properties"]["secret"]["pattern"] += r"|\{\{"  # or a template
    definitions["KnownForward"] = forward
    return {"$schema": "http://json-schema.org/draft-07/schema#", **values, "$defs": definitions}


def relay_values_schema():
    shared = values_schema()["properties"]
    kind = one_of("User", "Group", "ServiceAccount")
    subject = section(["kind", "name"], kind=kind, name=TEXT, namespace=TEXT, apiGroup=TEXT)
    host = r"(\[[0-9a-fA-F:.]+\]|[-\w.]+)"
    network = r"[0-9a-fA-F:.]+(/[0-9]{1,3})?"
    rule = rf"^({network}|\[{network}\](/[0-9]{{1,3}})?|(\*\.)?[-\w.]+)(:[0-9]{{1,5}})?$"
    names = """image imagePullSecrets replicaCount admin resources securityContext podSecurityContext
        commonLabels podLabels podAnnotations nodeSelector tolerations affinity topologySpreadConstraints
        priorityClassName podDisruptionBudget serviceMonitor extraArgs enabled global"""
    values = section(
        **{name: shared[name] for name in names.split()},
        allow={"type": "array", "items": TEXT | {"pattern": rule}},
        users={"type": "array", "items": subject},
        resumeTimeout=shared["shutdown"]["properties"]["drain"],
        drainSeconds=COUNT,
        test=section(
            enabled=UNSET_OR_FLAG,
            destinations={"type": "array", "items": TEXT | {"pattern": rf"^{host}:[0-9]{{1,5}}$"}},
        ),
        commonAnnotations=LABELS,
        hostAliases=MAPS,
        dnsConfig=MAP,
    )
    return {"$schema": "http://json-schema.org/draft-07/schema#", **values}


def generated():
    schemas = {
        "docs/forward.schema.json": json_schema(),
        "charts/forward/values.schema.json": values_schema(),
        "charts/forward-relay/values.schema.json": relay_values_schema(),
    }
    return {ROOT / path: json.dumps(schema, indent=2) + "\n" for path, schema in schemas.items()}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
