"""Notices a call that the CPU would refuse, and a GPU answers in silence. `graphs/indices.py` finds what to watch.

An input that holds indices is checked before the call. An index that the model computes becomes one more output,
which is checked after it. ONNX Runtime can keep a node on the CPU by its name instead, but with CUDA that crashes 1.32.
"""

from __future__ import annotations

import numpy as np

from . import protobuf

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Guards:
    def __init__(self, stored: dict[str, Any]) -> None:
        """`stored` is the field `guards` of an entry."""
        self._ranges = list(stored.get("ranges", {}).items())
        self._needs_ordinary_inputs = bool(stored.get("ordinary"))
        self._nodes: dict[tuple[str, str], int] = {}  # each added operator and its operand, with its output's place
        self._lookups = []
        for lookup in stored.get("lookups", ()):
            places = self._add("Identity", lookup["indices"]), self._add("Shape", lookup["table"])
            self._lookups.append((*places, lookup["axis"], lookup["kind"]))
        self._divisors = [self._add("Identity", name) for name in stored.get("divisors", ())]
        self.outputs = [f"imprint_guard_{place}" for place in self._nodes.values()]

    def added_to_the_model(self) -> bytes:
        nodes = []
        for (operator, operand), output in zip(self._nodes, self.outputs):
            nodes.append(protobuf.node(operator, [operand], output))
        return protobuf.graph(nodes, [], map(protobuf.value, self.outputs))

    def admit_inputs(self, feeds: Any) -> bool:
        for name, (least, greatest) in self._ranges:
            if name in feeds and not _is_within(as_array(feeds[name]), least, greatest):
                return False
        if self._needs_ordinary_inputs:
            for array in map(as_array, feeds.values()):
                if not array.size or (array.dtype.kind == "f" and not np.isfinite(array).all()):
                    return False
        return True

    def admit_outputs(self, outputs: list[Any]) -> bool:
        """`outputs` are the added ones."""
        arrays = list(map(as_array, outputs))
        for indices, shape, axis, kind in self._lookups:
            if not _are_in_range(arrays[indices], arrays[shape], axis, kind):
                return False
        return all(arrays[place].dtype.kind == "f" or arrays[place].all() for place in self._divisors)

    def _add(self, operator: str, operand: str) -> int:
        return self._nodes.setdefault((operator, operand), len(self._nodes))


def _are_in_range(indices: Any, shape: Any, axis: int, kind: str) -> bool:
    if kind == "coordinates":  # each row of the indices has one for each of several axes
        sizes = shape[axis : axis + indices.shape[-1]]
        return all(_is_within(indices[..., place], -size, size - 1) for place, size in enumerate(sizes))
    size = shape[axis]
    return _is_within(indices, -size if kind == "signed" else 0, size - 1)


def _is_within(array: Any, least: int, greatest: int) -> bool:
    if not array.dtype.isnative:  # ONNX Runtime reads its bytes as if it were
        return False
    return not array.size or bool(least <= array.min() and array.max() <= greatest)


def as_array(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value
    return value.numpy() if hasattr(value, "device_name") else np.asarray(value)
