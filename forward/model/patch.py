"""Applies the strategic merge patch of `--relay-pod` to the temporary relay's pod.

That pod belongs to a Job, whose pod template cannot be changed once it exists. So we cannot create the Job
and then ask the apiserver to patch it.
"""

import json
from collections.abc import Mapping
from typing import Any

from forward.model.arguments import as_dict
from forward.model.errors import ConfigError, printable

# The lists that Kubernetes merges item by item, each with the key that identifies an item. Other lists are
# replaced whole.
_MERGE_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "env", "volumes", "imagePullSecrets"), "name"),
    "volumeMounts": "mountPath",
    "ports": "containerPort",
    "hostAliases": "ip",
}
_DIRECTIVE = "$patch"


def check_pod_patch(patch: object) -> dict[str, Any]:
    """Return a copy of the patch that holds only JSON types, or raise `ConfigError`.

    Only the top-level keys are checked here. The apiserver checks the rest when the relay is created.
    """
    try:
        copy = json.loads(json.dumps(patch, default=_as_json))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"the patch for the relay's pod is not JSON: {error}") from None
    if not isinstance(copy, dict):
        raise ConfigError("the patch for the relay's pod must be a mapping, like spec: {tolerations: [...]}")
    if unknown := sorted(copy.keys() - {"apiVersion", "kind", "metadata", "spec"}):
        raise ConfigError(
            f"the patch for the relay's pod has the key {printable(repr(unknown[0]))}, and a pod has not",
            cure="put it under spec or metadata",
        )
    return copy


def merge_patch(original: Any, patch: Any, key: str = "") -> Any:
    """Return `original` with `patch` applied, changing neither.

    `key` is the name of the field that is being merged, such as `containers`. It decides how a list is
    merged.
    """
    if isinstance(patch, Mapping):
        is_merged = isinstance(original, Mapping) and patch.get(_DIRECTIVE) != "replace"
        merged = dict(original) if is_merged else {}
        for name, value in patch.items():
            if value is None or _is_deletion(value):
                merged.pop(name, None)
            elif name != _DIRECTIVE:
                merged[name] = merge_patch(merged.get(name), value, name)
        return merged
    identity = _MERGE_KEYS.get(key)
    if not (identity and _holds_objects(patch)):
        return patch
    items = {str(item.get(identity)): item for item in original} if _holds_objects(original) else {}
    for item in patch:
        if identity not in item:
            raise ConfigError(f"in the patch for the relay's pod, each of the {key} needs its {identity}")
        if _is_deletion(item):
            items.pop(str(item[identity]), None)
        else:
            items[str(item[identity])] = merge_patch(items.get(str(item[identity])), item)
    return list(items.values())


def _holds_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value)


def _is_deletion(value: object) -> bool:
    return isinstance(value, Mapping) and value.get(_DIRECTIVE) == "delete"


def _as_json(value: object) -> dict[Any, Any]:
    if not isinstance(fields := as_dict(value), Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(fields)
