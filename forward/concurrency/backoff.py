"""Pauses between retries."""

import random


class Backoff:
    """A pause that doubles up to a ceiling.

    Each pause is shortened at random, so that clients which failed together do not all retry together.
    """

    def __init__(self, first: float, ceiling: float) -> None:
        self._first, self._ceiling = first, ceiling
        self._pause = first

    def next(self) -> float:
        pause, self._pause = self._pause, min(self._pause * 2, self._ceiling)
        return pause * random.uniform(0.7, 1)

    def reset(self) -> None:
        self._pause = self._first
