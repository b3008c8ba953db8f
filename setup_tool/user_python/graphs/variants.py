"""Variants of a model, by which `tune` tells a wrong answer from chance and from rounding."""

from __future__ import annotations

import math
import os
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .walk import attribute_of, bodies_of, copy_data_files, external_place, load, nodes_of, opset_of, save, tensors_of

_REPLACED = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")
RANDOM_OPERATORS = (*_REPLACED, "Multinomial")

_NUMBERS = 16411  # for each node, and then again. It is prime, so that no tensor's rows repeat each other
_OLDEST_OPSET = 10  # whose Slice takes its bounds as operands
_NEWEST_WITHOUT_CAST_LIKE = 14
_FLOAT_TYPES = {onnx.TensorProto.FLOAT: "<f4", onnx.TensorProto.FLOAT16: "<f2", onnx.TensorProto.DOUBLE: "<f8"}
_LARGEST_PARAMETER = 8  # values. A smaller tensor is no weight: a scale of 0.5, for one, decides a shape
_BLOCK = 1 << 16


def random_nodes_of(model: Any) -> list[Any]:
    return [node for node in nodes_of(model) if node.op_type in RANDOM_OPERATORS or _drops_at_random(node)]


def is_seeded(node: Any) -> bool:
    return node.op_type != "Dropout" and attribute_of(node, "seed") is not None


def fix_random_numbers(model: Any) -> None:
    """Every provider then gets the same ones in every call. An operator that it cannot replace stays random."""
    opset = opset_of(model)
    if opset < _OLDEST_OPSET:
        return
    count = 0
    for body in reversed(list(bodies_of(model))):  # inner ones first, since a node is copied with its subgraphs
        if not any(node.op_type in _REPLACED for node in body.node):
            continue
        nodes = []
        for node in body.node:
            count += 1
            if node.op_type in _REPLACED:
                seed = list((node.name or node.output[0]).encode())  # which a rewritten copy has too
                nodes += _Replacement(node, f"imprint_random_{count}", opset).nodes(np.random.default_rng(seed))
            else:
                nodes.append(node)
        body.ClearField("node")
        body.node.extend(nodes)


def _drops_at_random(node: Any) -> bool:
    """Exporters give it the operand `training_mode` also where that is false, and then the CPU repeats itself."""
    return bool(node.op_type == "Dropout" and len(node.input) > 2 and node.input[2])


class _Replacement:
    def __init__(self, node: Any, prefix: str, opset: int) -> None:
        self._node, self._prefix, self._opset = node, prefix, opset
        self._nodes: list[Any] = []

    def nodes(self, generator: Any) -> list[Any]:
        node = self._node
        shape = self._add("Shape", node.input[0]) if node.input else self._constant(attribute_of(node, "shape"))
        numbers = self._repeated(self._drawn(generator), shape)
        if node.op_type == "Bernoulli":
            numbers = self._add("Less", numbers, self._add("Cast", node.input[0], to=onnx.TensorProto.FLOAT))
        element_type = attribute_of(node, "dtype")
        if element_type is None and node.input and self._opset > _NEWEST_WITHOUT_CAST_LIKE:
            self._add("CastLike", numbers, node.input[0])
        else:
            self._add("Cast", numbers, to=element_type or onnx.TensorProto.FLOAT)
        self._nodes[-1].output[0] = node.output[0]
        return self._nodes

    def _drawn(self, generator: Any) -> Any:
        node = self._node
        if "Normal" in node.op_type:
            return generator.normal(attribute_of(node, "mean", 0), attribute_of(node, "scale", 1), _NUMBERS)
        return generator.uniform(attribute_of(node, "low", 0), attribute_of(node, "high", 1), _NUMBERS)

    def _repeated(self, numbers: Any, shape: str) -> str:
        one = self._constant([1])
        size = self._add("ReduceProd", self._add("Concat", shape, one, axis=0))
        times = self._add("Add", self._add("Div", size, self._constant([_NUMBERS])), one)
        enough = self._add("Tile", self._constant(numbers, np.float32), times)
        return self._add("Reshape", self._add("Slice", enough, self._constant([0]), size), shape)

    def _constant(self, values: Any, dtype: Any = np.int64) -> str:
        return self._add("Constant", value=numpy_helper.from_array(np.asarray(values, dtype)))

    def _add(self, operator: str, *operands: str, **attributes: Any) -> str:
        result = f"{self._prefix}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, operands, [result], name=result, **attributes))
        return result


def nudged_copy(path: str, folder: str) -> dict[str, Any]:
    """Moves each weight by one unit in its last place. What that does to the answers is mere rounding."""
    model = load(path)
    copy_data_files(model, path, folder)  # which are changed in place
    generator, done = np.random.default_rng(0), set()
    for tensor in tensors_of(model):
        size, place = math.prod(tensor.dims), external_place(tensor)
        if tensor.data_type not in _FLOAT_TYPES or size <= _LARGEST_PARAMETER or place in done:
            continue
        if place:
            done.add(place)  # two tensors can share their data
            file, offset = place
            _nudge(np.memmap(os.path.join(folder, file), _FLOAT_TYPES[tensor.data_type], "r+", offset, size), generator)
        else:
            values = numpy_helper.to_array(tensor).copy()
            _nudge(values.reshape(-1), generator)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return {"copy": save(model, folder)}


def _nudge(values: Any, generator: Any) -> None:
    """Whole numbers stay. They are exact, and may be compared or used as indices."""
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        steps = generator.integers(0, 2, block.size, np.int8) * 2 - 1
        with np.errstate(invalid="ignore"):
            steps *= (block != np.rint(block)) & (block == block)
        block.view(f"<i{block.itemsize}")[:] += steps  # neighbouring floats have neighbouring bits
