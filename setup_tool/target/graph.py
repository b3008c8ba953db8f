"""Encodes a one-node ONNX model, since the environment need not have the `onnx` package.

The numbers are the field numbers of onnx.proto.
"""

from __future__ import annotations

from typing import Any, Mapping, Sequence

_ELEMENT_TYPES = {"float32": 1, "int8": 3, "int32": 6, "float16": 10}
_IR_VERSION = 9  # old enough for every runtime that has opset 19
_OPSET = 19  # below it, some CPU builds have an AveragePool defect of their own


def model(
    operator: str, inputs: Mapping[str, Any], output: Any, attributes: Mapping[str, int | Sequence[int]]
) -> bytes:
    """`inputs` and `output` are arrays that give each tensor's type and shape."""
    node = b"".join(_field(1, name) for name in inputs) + _field(2, "out") + _field(4, operator)
    node += b"".join(_field(5, _attribute(*item)) for item in attributes.items())
    graph = _field(1, node) + _field(2, operator)
    graph += b"".join(_field(11, _tensor(*item)) for item in inputs.items())
    graph += _field(12, _tensor("out", output))
    return _field(1, _IR_VERSION) + _field(7, graph) + _field(8, _field(2, _OPSET))


def _attribute(name: str, value: int | Sequence[int]) -> bytes:
    if isinstance(value, int):
        return _field(1, name) + _field(3, value) + _field(20, 2)
    return _field(1, name) + b"".join(_field(8, item) for item in value) + _field(20, 7)


def _tensor(name: str, array: Any) -> bytes:
    shape = b"".join(_field(1, _field(1, size)) for size in array.shape)
    return _field(1, name) + _field(2, _field(1, _field(1, _ELEMENT_TYPES[array.dtype.name]) + _field(2, shape)))


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
