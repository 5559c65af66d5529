"""Kubernetes's notation for an amount of a resource."""

import re
from decimal import Decimal

from forward.errors import ConfigError

_QUANTITY = re.compile(r"(\+?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?)([numkMGTPE]|[KMGTPE]i)?")


def parse_quantity(amount: object) -> Decimal:
    if not (match := _QUANTITY.fullmatch(str(amount).strip())):
        raise ConfigError(f"{amount!r} is not an amount of a resource; write it like 50m, 1 or 64Mi")
    number, unit = Decimal(match[1]), match[2] or " "
    if unit.endswith("i"):
        return number * Decimal(1024) ** " KMGTPE".index(unit[0])
    return number * Decimal(1000) ** ("num kMGTPE".index(unit) - 3)
