"""Resolves a label selector across all namespaces, by running the rule in each namespace with a match."""

from dataclasses import replace

from forward.kube.endpoint import Endpoint
from forward.model.errors import ConfigError, NoEndpoint, NotFound
from forward.model.target import Target
from forward.resolve.lookups import View, matching
from forward.resolve.rules import Rule


def endpoints_everywhere(rule: Rule, target: Target, view: View) -> list[Endpoint]:
    """Collect each namespace's endpoints. An error is raised only if no namespace has any."""
    found: list[Endpoint] = []
    errors = []
    for namespace in sorted({item["metadata"]["namespace"] for item in matching(target, view)}):
        try:
            found += rule(replace(target, namespace=namespace, all_namespaces=False), view)
        except (NotFound, ConfigError, NoEndpoint) as error:
            errors.append(error)
    if errors and not found:
        raise errors[0]
    return sorted(found, key=lambda endpoint: endpoint.readiness)
