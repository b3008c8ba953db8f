"""Encodes a one-node ONNX model, since the environment need not have the `onnx` package.

The numbers are the field numbers of onnx.proto.
"""

from __future__ import annotations

from typing import Any, Iterable, Mapping, Sequence

_ELEMENT_TYPES = {"float32": 1, "int8": 3, "int32": 6, "float16": 10}
_IR_VERSION = 9  # old enough for every runtime that has opset 19
_OPSET = 19  # below it, some CPU builds have an AveragePool defect of their own


def model(
    operator: str, inputs: Mapping[str, Any], output: Any, attributes: Mapping[str, int | Sequence[int]]
) -> bytes:
    """`inputs` and `output` are arrays that give each tensor's type and shape."""
    graph = _field(1, _node(operator, inputs, attributes)) + _field(2, operator)
    for name, array in inputs.items():
        graph += _field(11, _tensor(name, array))
    graph += _field(12, _tensor("out", output))
    opset = _field(2, _OPSET)
    return _field(1, _IR_VERSION) + _field(7, graph) + _field(8, opset)


def _node(operator: str, input_names: Iterable[str], attributes: Mapping[str, int | Sequence[int]]) -> bytes:
    node = b""
    for name in input_names:
        node += _field(1, name)
    node += _field(2, "out") + _field(4, operator)
    for name, value in attributes.items():
        node += _field(5, _attribute(name, value))
    return node


def _attribute(name: str, value: int | Sequence[int]) -> bytes:
    if isinstance(value, int):
        return _field(1, name) + _field(3, value) + _field(20, 2)
    return _field(1, name) + b"".join(_field(8, item) for item in value) + _field(20, 7)


def _tensor(name: str, array: Any) -> bytes:
    shape = b""
    for size in array.shape:
        dimension = _field(1, size)
        shape += _field(1, dimension)
    tensor_type = _field(1, _ELEMENT_TYPES[array.dtype.name]) + _field(2, shape)
    value_type = _field(1, tensor_type)
    return _field(1, name) + _field(2, value_type)


def _field(number: int, value: int | str | bytes) -> bytes:
    """A protobuf field: a varint (wire type 0), or bytes after their length (wire type 2)."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    if isinstance(value, str):
        value = value.encode()
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    """Seven bits to a byte, lowest first. The top bit says that another byte follows."""
    if value < 128:
        return bytes([value])
    return bytes([value & 127 | 128]) + _varint(value >> 7)
