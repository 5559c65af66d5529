"""Adds suggestions, such as similar names, to the error for a target that does not exist."""

from contextlib import suppress
from difflib import get_close_matches

from forward.kube.client import ApiClient
from forward.kube.queries import Object, collection
from forward.model.errors import NotFound, printable
from forward.model.target import Target
from forward.model.words import some_of, suggestion

HINT_SECONDS = 3

_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"


async def list_metadata(api: ApiClient, path: str) -> list[Object]:
    """The metadata of the objects on a collection's first page."""
    page = await api.call("GET", path, {"limit": 500}, accept=_METADATA_ONLY, timeout=HINT_SECONDS)
    return [item["metadata"] for item in page.get("items") or ()]


async def with_hint(api: ApiClient, target: Target, error: NotFound) -> NotFound:
    if await _is_a_service(api, target):
        return NotFound(f"{error}, but a Service is", cure=f"write svc/{target.name}")
    try:
        metadata = await list_metadata(api, collection(target.kind, target.namespace))
    except Exception:  # a failure here must not hide the original error
        return NotFound(str(error))
    if not metadata and not target.all_namespaces:
        return NotFound(
            f"{error}, which has no {target.kind}s at all", cure="check the namespace and the context"
        )
    if target.name in (names := [item["name"] for item in metadata]):
        hint = "it has only just been created, so try again"
    elif target.name:
        hint = suggestion(target.name, names, most=3)
    else:
        labels = sorted(
            {f"{key}={value}" for item in metadata for key, value in (item.get("labels") or {}).items()}
        )
        ranked = get_close_matches(str(target.selector), labels, n=len(labels) or 1, cutoff=0)
        whose = "the Services' own labels (not their pods')" if target.kind == "service" else "their labels"
        hint = f"{whose} are: {some_of(ranked) or 'none'}"
    return NotFound(str(error), cure=printable(hint))


async def _is_a_service(api: ApiClient, target: Target) -> bool:
    """Whether a Service has the name of the pod that was not found.

    A bare name means a pod, as in kubectl, but people often mean the Service.
    """
    if target.kind == "pod" and target.name:
        with suppress(Exception):  # a failure here must not hide the original error
            path = f"{collection('service', target.namespace)}/{target.name}"
            return bool(await api.call("GET", path, timeout=HINT_SECONDS))
    return False
