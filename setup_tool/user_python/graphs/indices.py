"""Finds the indices that a call could put out of range. The CPU refuses those, and a GPU answers in silence.

`imprint_runtime/tuned/guarded_session.py` watches what is found here.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import onnx
from onnx import inliner

from .variants import RANDOM_OPERATORS
from .walk import attribute_of, external_place, subgraphs_of, tensors_of, with_subgraphs


class Lookup(NamedTuple):
    """Which operand has the indices, and which has the table."""

    indices: int
    table: int
    axis_attribute: str = ""  # without it, the table's first axis
    kind: str = "signed"  # `unsigned` if none counts from the end; `coordinates` if each row has one for several axes


_LOOKUPS = {
    "Gather": Lookup(1, 0, "axis"),
    "GatherElements": Lookup(1, 0, "axis"),
    "GatherBlockQuantized": Lookup(1, 0, "gather_axis"),
    "Scatter": Lookup(1, 0, "axis"),
    "ScatterElements": Lookup(1, 0, "axis"),
    "GatherND": Lookup(1, 0, "batch_dims", "coordinates"),
    "ScatterND": Lookup(1, 0, kind="coordinates"),
    "RoiAlign": Lookup(2, 0, kind="unsigned"),
    "RotaryEmbedding": Lookup(3, 1, kind="unsigned"),
    "com.microsoft.RotaryEmbedding": Lookup(1, 2, kind="unsigned"),
}
_TOO_INVOLVED = (  # they index too, by rules of their own
    *("EmbedLayerNormalization", "ReverseSequence", "TensorScatter"),
    *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"),
)
_DIVISIONS = ("Div", "Mod")  # of whole numbers by zero, which is refused in the same way
_KEEP_ALL_VALUES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile")
_KEEP_SOME_VALUES = ("Slice", "Gather")
_INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE)
_LARGEST_SHAPE = 64  # values. A larger tensor of floats is a weight, whose content nothing here needs


class Findings:
    def __init__(self) -> None:
        self.ranges: dict[str, list[int]] = {}  # by input: its least and its greatest value
        self.lookups: list[dict[str, Any]] = []  # by indices that the model computes
        self.divisors: list[str] = []
        self.unguarded: set[str] = set()  # the operators of nodes that cannot be watched


def findings_in(model: Any) -> Findings:
    """It takes the weights out of the model."""
    graph = model.graph
    in_reach = {value.name for value in (*graph.input, *graph.initializer)}.union(*(node.output for node in graph.node))
    findings = Findings()
    scope = _Scope(findings, in_reach, {value.name: value.name for value in graph.input})
    scope.visit(_with_true_shapes(model).graph)
    return findings


class _Scope:
    """What is known of the values of one graph, and of those around it."""

    def __init__(self, findings: Findings, in_reach: set[str], inputs: dict[str, str]) -> None:
        self._findings = findings
        self._in_reach = in_reach  # the values that can be made outputs: none of a branch, a loop or a function
        self._inputs = inputs  # whose values each one has
        self._types: dict[str, Any] = {}
        self._constants: set[str] = set()
        self._shapes: set[str] = set()  # the results of Shape
        self._taken_from: dict[str, Any] = {}  # a constant that has all of its values

    def visit(self, graph: Any) -> None:
        for value in (*graph.input, *graph.value_info, *graph.output):
            self._types[value.name] = value.type.tensor_type
        for tensor in graph.initializer:  # a call that overrides one is not tuned
            self._types[tensor.name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims).tensor_type
            self._constants.add(tensor.name)
            self._taken_from[tensor.name] = tensor
            self._inputs.pop(tensor.name, None)
        for node in graph.node:
            self._guard(node)
            self._follow(node)
            for subgraph in subgraphs_of(node):
                inner = _Scope(self._findings, self._in_reach, dict(self._inputs))  # two branches can share names
                inner._types, inner._taken_from = dict(self._types), dict(self._taken_from)
                inner._constants, inner._shapes = set(self._constants), set(self._shapes)
                inner.visit(subgraph)

    def _follow(self, node: Any) -> None:
        first, result = next(iter(node.input), ""), next(iter(node.output), "")
        has_constant_operands = self._constants.issuperset(filter(None, node.input))
        if has_constant_operands and not subgraphs_of(node) and node.op_type not in RANDOM_OPERATORS:
            self._constants.update(node.output)
        if node.op_type == "Constant" and attribute_of(node, "value"):
            self._taken_from[result] = attribute_of(node, "value")
        if node.op_type == "Shape":
            self._shapes.add(result)
        if first in self._inputs and _keeps_all_values(node):
            self._inputs[result] = self._inputs[first]
        if first in self._taken_from and (_keeps_all_values(node) or node.op_type in _KEEP_SOME_VALUES):
            self._taken_from[result] = self._taken_from[first]

    def _guard(self, node: Any) -> None:
        lookup = _lookup_of(node)
        if lookup:
            self._guard_lookup(node, lookup)
        elif node.op_type in _DIVISIONS and self._may_divide_by_zero(node):
            self._watch(node, [node.input[1]], self._findings.divisors, node.input[1])
        elif node.op_type in _TOO_INVOLVED:
            self._findings.unguarded.add(node.op_type)

    def _guard_lookup(self, node: Any, lookup: Lookup) -> None:
        indices, table = node.input[lookup.indices], node.input[lookup.table]
        axis = attribute_of(node, lookup.axis_attribute, 0)
        size = None if lookup.kind == "coordinates" else self._fixed_size(table, axis)
        if indices in self._constants and (size or table in self._shapes):
            return  # it is in range in every call or in none, and the CPU has answered some
        if size:
            least, greatest = -size if lookup.kind == "signed" else 0, size - 1
            if indices in self._inputs:
                limits = self._findings.ranges.setdefault(self._inputs[indices], [least, greatest])
                limits[:] = max(least, limits[0]), min(greatest, limits[1])
                return
            if indices in self._taken_from and _is_within(self._taken_from[indices], least, greatest):
                return
        watched = {"indices": indices, "table": table, "axis": axis, "kind": lookup.kind}
        self._watch(node, [indices, table], self._findings.lookups, watched)

    def _watch(self, node: Any, values: list[str], watched: list[Any], one_more: object) -> None:
        if not self._in_reach.issuperset(values):
            self._findings.unguarded.add(node.op_type)
        elif one_more not in watched:
            watched.append(one_more)

    def _may_divide_by_zero(self, node: Any) -> bool:
        if node.input[1] in self._constants:
            return False
        types = {self._types[name].elem_type for name in (*node.input, *node.output) if name in self._types}
        return types.isdisjoint(_FLOAT_TYPES)

    def _fixed_size(self, name: str, axis: int) -> int | None:
        """None unless it is the same in every call."""
        dimensions = self._types[name].shape.dim if name in self._types else ()
        if -len(dimensions) <= axis < len(dimensions) and dimensions[axis].dim_value > 0:
            return int(dimensions[axis].dim_value)
        return None


def _is_within(tensor: Any, least: int, greatest: int) -> bool:
    if tensor.data_type not in _INDEX_TYPES or external_place(tensor):
        return False
    values = onnx.numpy_helper.to_array(tensor)
    return bool(((least <= values) & (values <= greatest)).all())


def _lookup_of(node: Any) -> Lookup | None:
    lookup = _LOOKUPS.get(f"{node.domain}.{node.op_type}") or _LOOKUPS.get(node.op_type)
    has_indices = lookup and len(node.input) > lookup.indices and node.input[lookup.indices]
    return lookup if has_indices else None


def _keeps_all_values(node: Any) -> bool:
    if node.op_type == "Cast":
        return attribute_of(node, "to") in _INDEX_TYPES
    return node.op_type in _KEEP_ALL_VALUES


def _with_true_shapes(model: Any) -> Any:
    """ONNX Runtime holds a call to the shapes of the inputs alone. Others can be those of the exporter's example."""
    for tensor in tensors_of(model):
        if math.prod(tensor.dims) > _LARGEST_SHAPE and tensor.data_type not in _INDEX_TYPES:
            tensor.ClearField("raw_data")
    if model.functions:
        model = inliner.inline_local_functions(model)
    for graph in with_subgraphs(model.graph):
        del graph.value_info[:]
        declared = [*graph.output] if graph is model.graph else [*graph.input, *graph.output]
        for value in declared:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    for value in model.graph.input:
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_value < 0:  # as Paddle writes an open one
                dimension.Clear()
    return onnx.shape_inference.infer_shapes(model, data_prop=True)
