"""The CPU's answers, which one child keeps in a folder and the others compare theirs with."""

from __future__ import annotations

import os
import pickle
from collections import defaultdict
from functools import cached_property
from typing import Any

from ..imprint_runtime.record.copies import plain, size_of
from .outputs import Extent, compare
from .workloads import unpickled

_QUANTITIES = "quantities"
_MOST_BYTES = 512_000_000


class Reference:
    def __init__(self, folder: str, names: list[str]) -> None:
        """`names` are those of the model's outputs. An answer has all of them, whichever its call asked for."""
        self._folder, self._names = folder, names
        self._extents: dict[str, Extent] = defaultdict(Extent)
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        return self._bytes >= _MOST_BYTES

    def keep(self, number: int, outputs: list[Any]) -> None:
        answer = plain(outputs)
        self._write(str(number), answer)
        self._bytes += size_of(answer)
        for name, output in zip(self._names, answer):
            self._extents[name].add(output)

    def finish(self) -> None:
        """Called once all answers are kept."""
        self._write(_QUANTITIES, {name: self._extents[name].quantities() for name in self._names})

    def compare(self, number: int, outputs: list[Any], is_varied: bool) -> list[dict[str, Any]]:
        comparisons = []
        for name, right, actual in zip(self._names, unpickled(os.path.join(self._folder, str(number))), outputs):
            comparisons.append(
                {"name": name, "call": number, **compare(right, actual, self._quantities[name], is_varied)}
            )
        return comparisons

    @cached_property
    def _quantities(self) -> Any:
        return unpickled(os.path.join(self._folder, _QUANTITIES))

    def _write(self, name: str, value: Any) -> None:
        with open(os.path.join(self._folder, name), "wb") as file:
            pickle.dump(value, file, protocol=5)
