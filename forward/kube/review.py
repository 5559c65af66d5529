"""Asks the apiserver whether the user has an RBAC permission."""

import json

from forward.kube.client import ApiClient
from forward.kube.rights import EVERYWHERE, Right
from forward.model.errors import ForwardError

REVIEW_SECONDS = 5

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


async def is_allowed(api: ApiClient, right: Right, verb: str) -> bool | None:
    """Whether the user may use `verb` on the resource in `right`. None if the apiserver cannot be asked."""
    resource, _, subresource = right.resource.partition("/")
    attributes = {
        "group": right.group,
        "resource": resource,
        "subresource": subresource,
        "name": right.name or "",
        "namespace": "" if right.namespace == EVERYWHERE else right.namespace,
        "verb": verb,
    }
    body = {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectAccessReview",
        "spec": {"resourceAttributes": attributes},
    }
    try:
        answer = await api.call("POST", _REVIEWS, body=json.dumps(body).encode(), timeout=REVIEW_SECONDS)
    except ForwardError:
        return None
    return bool((answer.get("status") or {}).get("allowed"))
