"""A virtual machine's host takes CPU time away in spells, which spoil every figure taken in them."""

from pathlib import Path

MOST_STOLEN = 0.1
TRIES = 3


def undisturbed(function, *arguments):
    """The result of the first try that lost little time to the host, else of the one that lost least."""
    tries = []
    for _ in range(TRIES):
        before = _ticks()
        result = function(*arguments)
        spent = [now - then for now, then in zip(_ticks(), before, strict=True)]
        tries.append((stolen := spent[-1] / max(sum(spent), 1), result))
        if stolen <= MOST_STOLEN:
            break
    return min(tries, key=lambda each: each[0])[1]


def _ticks():
    """The CPU's time by its use. The last is steal."""
    return [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]
