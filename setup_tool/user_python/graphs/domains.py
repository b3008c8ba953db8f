"""Finds the operators that could make NaN or infinity of finite values. WebGPU would give an ordinary number there."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from .walk import attribute_of, bodies_of, external_place

# How much is known of a value's sign. What is not listed may be negative.
_ANY, _NOT_NEGATIVE, _POSITIVE = range(3)
_LEAST_SIGN = {"Sqrt": (0, _NOT_NEGATIVE), "Log": (0, _POSITIVE), "Reciprocal": (0, _POSITIVE), "Div": (1, _POSITIVE)}
_NARROW_DOMAIN = ("Acos", "Acosh", "Asin", "Atanh", "ReduceLogSum")
_NEVER_NEGATIVE = ("Abs", "Relu", "Exp", "Sigmoid", "Softmax", "ReduceL1", "ReduceL2", "ReduceSumSquare")
_KEEP_THE_SIGN = (
    *("Sqrt", "ReduceMean", "ReduceSum", "Reciprocal", "GlobalAveragePool"),
    *("Identity", "Reshape", "Squeeze", "Unsqueeze", "Expand", "Transpose", "Gather", "Slice"),
)
_WIDE_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE)
_LARGEST_PARAMETER = 8  # values


def partial_operators_of(model: Any) -> list[str]:
    signs: dict[str, int] = {}
    parameters: dict[str, Any] = {}  # the small constants
    found = set()

    def add_constant(name: str, tensor: Any) -> None:
        if tensor and np.prod(tensor.dims) <= _LARGEST_PARAMETER and not external_place(tensor):
            values = parameters[name] = numpy_helper.to_array(tensor)
            if values.dtype.kind in "fiu":
                signs[name] = int((values >= 0).all()) + int((values > 0).all())

    for body in bodies_of(model):
        for tensor in getattr(body, "initializer", ()):
            add_constant(tensor.name, tensor)
        for node in body.node:
            if node.op_type == "Constant":
                add_constant(node.output[0], attribute_of(node, "value"))
                continue
            operands = [signs.get(name, _ANY) for name in node.input]
            exponent = parameters.get(node.input[1]) if node.op_type == "Pow" else None
            if not _is_always_defined(node.op_type, operands, exponent):
                found.add(node.op_type)
            signs[next(iter(node.output), "")] = _sign_of(node, operands, exponent)
    return sorted(found)


def _is_always_defined(operator: str, operands: list[int], exponent: Any) -> bool:
    if operator == "Pow":
        if operands[0] == _POSITIVE:
            return True
        return operands[1] == _POSITIVE and (operands[0] == _NOT_NEGATIVE or _is_a_multiple(exponent, 1))
    if operator in _LEAST_SIGN:
        place, least = _LEAST_SIGN[operator]
        return operands[place] >= least
    return operator not in _NARROW_DOMAIN


def _sign_of(node: Any, operands: list[int], exponent: Any) -> int:
    operator = node.op_type
    if operator == "Shape":  # a call with an empty input never gets there
        return _POSITIVE
    if operator in _KEEP_THE_SIGN or (operator == "Cast" and attribute_of(node, "to") in _WIDE_FLOATS):
        return operands[0]
    is_a_square = _is_a_multiple(exponent, 2) or (operator == "Mul" and node.input[0] == node.input[1])
    if operator in _NEVER_NEGATIVE or is_a_square:
        return _NOT_NEGATIVE
    if operator in ("Mul", "Div"):
        return min(operands)
    if operator == "Max" or (operator == "Add" and _ANY not in operands):
        return max(operands)
    if operator == "Clip":
        return max(operands[:2])
    return _ANY


def _is_a_multiple(exponent: Any, of: int) -> bool:
    return exponent is not None and not (exponent % of).any()
