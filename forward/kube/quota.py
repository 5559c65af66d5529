"""Limits the memory that a tenant's apiserver can make us use, since all tenants share one process.

A tenant is a cluster that is looked up in a Secret when a client names it. Its apiserver is not trusted.
"""

import json
import math

from forward.model.errors import Overloaded

TENANT_BYTES = 64 * 1024 * 1024
TENANT_PAGES = 1000
# A page is parsed whole, so it must fit in the quota even if its pods are large.
TENANT_PAGE_SIZE = 50


class OverQuota(Overloaded):
    """A tenant's apiserver has sent more than we hold for one tenant."""

    cure: str | None = "if you trust that cluster, list it under clusters"


class Quota:
    """Counts what one cluster's answers and watches hold. Only a tenant has limits."""

    def __init__(self, *, is_tenant: bool) -> None:
        self.is_tenant = is_tenant
        self.max_pages = TENANT_PAGES if is_tenant else math.inf
        self.used = 0


class Charge:
    """The part of a quota that one response or watch is using.

    Each value that is added or removed is either JSON text as bytes, or parsed JSON. `add` raises `OverQuota`
    if the values do not fit.
    """

    def __init__(self, quota: Quota) -> None:
        self._quota, self._size = quota, 0

    def add(self, *values: object) -> None:
        if self._quota.is_tenant:
            size = sum(map(_weigh, values))
            if self._quota.used + size > TENANT_BYTES:
                raise OverQuota(
                    f"the tenant's answers would take more than {TENANT_BYTES >> 20} MiB of memory"
                )
            self._grow(size)

    def remove(self, value: object) -> None:
        if self._quota.is_tenant:
            self._grow(-_weigh(value))

    def close(self) -> None:
        """Return all of this charge to the quota. The charge can be used again afterwards."""
        self._grow(-self._size)

    def _grow(self, size: int) -> None:
        self._size += size
        self._quota.used += size


def _weigh(value: object) -> int:
    """Estimate the memory that JSON takes once it is parsed.

    Its length alone would not do: `{},` becomes 72 bytes, and one emoji makes a string four times as large.
    """
    if value is None:
        return 0
    text = value if isinstance(value, bytes | bytearray) else json.dumps(value).encode()
    return 4 * len(text) + 64 * sum(map(text.count, b"{[,:"))
