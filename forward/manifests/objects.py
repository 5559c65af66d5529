"""Works on Kubernetes objects as plain dicts: finds the objects in a document, and sets namespaces."""

from collections.abc import Sequence
from typing import Any

# The built-in kinds that have no namespace, by API group.
_CLUSTER_SCOPED = {
    "": "ComponentStatus Namespace Node PersistentVolume",
    "admissionregistration.k8s.io": "MutatingAdmissionPolicy MutatingAdmissionPolicyBinding "
    "MutatingWebhookConfiguration ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding "
    "ValidatingWebhookConfiguration",
    "apiextensions.k8s.io": "CustomResourceDefinition",
    "apiregistration.k8s.io": "APIService",
    "certificates.k8s.io": "CertificateSigningRequest ClusterTrustBundle",
    "flowcontrol.apiserver.k8s.io": "FlowSchema PriorityLevelConfiguration",
    "networking.k8s.io": "IngressClass IPAddress ServiceCIDR",
    "node.k8s.io": "RuntimeClass",
    "rbac.authorization.k8s.io": "ClusterRole ClusterRoleBinding",
    "resource.k8s.io": "DeviceClass ResourceSlice",
    "scheduling.k8s.io": "PriorityClass",
    "storage.k8s.io": "CSIDriver CSINode StorageClass VolumeAttachment VolumeAttributesClass",
}


def dig(value: Any, *keys: str) -> Any:
    """Follow `keys` through nested dicts. Returns None if a key is missing or a step is not a dict."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def group_and_kind(item: Any) -> tuple[str, str]:
    return str(dig(item, "apiVersion")).rpartition("/")[0], str(dig(item, "kind"))


def is_list(value: Any) -> bool:
    return str(dig(value, "kind")).endswith("List") and isinstance(dig(value, "items"), list)


def objects_in(value: Any) -> list[dict[str, Any]]:
    """Return the objects in a document: the items of a List, or else the document itself.

    Items that do not name their kind are changed in place, to have the kind that the List implies.
    """
    objects = [each for each in (value["items"] if is_list(value) else [value]) if isinstance(each, dict)]
    if is_list(value) and (kind := value["kind"].removesuffix("List")):
        for each in objects:  # the apiserver leaves `kind` out of the items of, say, a PodList
            if "kind" not in each and "apiVersion" not in each:
                each |= {"apiVersion": value.get("apiVersion"), "kind": kind}
    return objects


def set_namespace(objects: Sequence[dict[str, Any]], namespace: str) -> None:
    """Set `namespace` on each namespaced object that has none.

    A custom kind counts as namespaced unless a CustomResourceDefinition in `objects` says otherwise. A wrong
    guess does no harm, since kubectl ignores the namespace of a cluster-scoped object.
    """
    scoped = {(group, kind) for group, kinds in _CLUSTER_SCOPED.items() for kind in kinds.split()}
    for each in objects:
        if each.get("kind") == "CustomResourceDefinition" and dig(each, "spec", "scope") == "Cluster":
            scoped.add((str(dig(each, "spec", "group")), str(dig(each, "spec", "names", "kind"))))
    for each in objects:
        metadata = each.get("metadata")
        if (
            isinstance(metadata, dict)
            and not metadata.get("namespace")
            and group_and_kind(each) not in scoped
        ):
            metadata["namespace"] = namespace
