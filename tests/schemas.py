"""Rewrite the two JSON Schemas that follow from the config model: `python -m tests.schemas`."""

import json
from pathlib import Path

from pydantic.json_schema import GenerateJsonSchema

from forward.config.model import File

ROOT = Path(__file__).parents[1]

TEXT, FLAG, MAP = {"type": "string"}, {"type": "boolean"}, {"type": "object"}
COUNT = {"type": "integer", "minimum": 0}
TEXTS, MAPS = {"type": "array", "items": TEXT}, {"type": "array", "items": MAP}
LABELS = {"type": "object", "additionalProperties": TEXT}


class TerseSchema(GenerateJsonSchema):
    """With no titles and no unions with null, an editor's or Helm's complaint is one line."""

    def field_title_should_be_set(self, schema):
        return False

    def nullable_schema(self, schema):
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema):
        return {key: value for key, value in super().default_schema(schema).items() if value is not None}


def json_schema():
    return {
        "$schema": TerseSchema.schema_dialect,
        **File.model_json_schema(schema_generator=TerseSchema),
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
        allowNodes=FLAG,
        accessLog=FLAG,
        tokenFile={"type": ["string", "null"]},
        transport=one_of("auto", "portforward", "proxy"),
    )
    options = [options_for("tcp"), options_for("http", accessLog=FLAG, forwardedHeaders=FLAG), gateway]
    cluster = section(
        ["secretName"], secretName=TEXT, key=TEXT | {"pattern": key}, context=TEXT, trusted=FLAG
    )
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
        forwards={"type": "array", "items": {"allOf": [{"$ref": "#/$defs/Forward"}, *options]}},
        clusters=MAP | {"propertyNames": {"pattern": name}, "additionalProperties": cluster},
        files=LABELS | {"propertyNames": {"pattern": key, "not": {"const": "forward.yaml"}}},
        admin=section(port={"type": "integer", "minimum": 1024, "maximum": 65535}),
        shutdown=section(
            delay={"type": duration["type"], "pattern": f"^$|{duration['pattern']}"},
            drain={"type": duration["type"], "pattern": duration["pattern"]},
        ),
        proxy=section(http=TEXT, https=TEXT, noProxy=TEXT),
        sidecar=section(enabled=FLAG),
        serviceAccount=section(create=FLAG, name=TEXT, annotations=LABELS),
        rbac=section(create=FLAG, allowNodes=FLAG),
        replicaCount=COUNT,
        autoscaling=section(
            enabled=FLAG, minReplicas=COUNT, maxReplicas=COUNT, targetCPUUtilizationPercentage=COUNT
        ),
        podDisruptionBudget=section(enabled=FLAG, maxUnavailable={"type": ["integer", "string"]}),
        service=section(type=one_of("ClusterIP", "NodePort", "LoadBalancer"), annotations=LABELS),
        ingress=section(enabled=FLAG, service=TEXT, className=TEXT, secretName=TEXT, annotations=MAP),
        networkPolicy=section(enabled=FLAG, **{"from": MAPS}, metricsFrom=MAPS),
        serviceMonitor=section(enabled=FLAG, interval=TEXT, labels=LABELS),
        test=section(path=TEXT | {"pattern": "^/"}),
        resources=section(requests=MAP, limits=MAP, claims=MAPS),
        securityContext=MAP,
        podSecurityContext=MAP,
        commonLabels=LABELS,
        podLabels=LABELS,
        podAnnotations=LABELS,
        nodeSelector=LABELS,
        tolerations=MAPS,
        affinity=MAP,
        topologySpreadConstraints=MAPS,
        priorityClassName=TEXT,
        extraArgs=TEXTS,
        extraEnv=MAPS,
        extraVolumes=MAPS,
        extraVolumeMounts=MAPS,
        # Helm passes these two to a dependency.
        enabled=FLAG,
        **{"global": MAP},
    )
    definitions = {title: config[title] for title in ("Forward", "Route", "Target", "Timeouts", "Tls")}
    return {"$schema": "http://json-schema.org/draft-07/schema#", **values, "$defs": definitions}


def generated():
    schemas = {
        "docs/forward.schema.json": json_schema(),
        "charts/forward/values.schema.json": values_schema(),
    }
    return {ROOT / path: json.dumps(schema, indent=2) + "\n" for path, schema in schemas.items()}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
