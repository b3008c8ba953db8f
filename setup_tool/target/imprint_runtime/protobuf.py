"""Encodes parts of an ONNX model, since a program need not have the `onnx` package. The numbers are onnx.proto's."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable, Sequence

FLOAT = 1  # a tensor's element type
_IR_VERSION = 9  # old enough for every runtime that has opset 19
_OPSET = 19  # below it, some CPU builds have an AveragePool defect of their own


def model(nodes: Iterable[bytes], inputs: Iterable[bytes], outputs: Iterable[bytes], name: str) -> bytes:
    opset = field(2, _OPSET)
    return field(1, _IR_VERSION) + graph(nodes, inputs, outputs, name) + field(8, opset)


def graph(nodes: Iterable[bytes], inputs: Iterable[bytes], outputs: Iterable[bytes], name: str = "") -> bytes:
    """After a model's bytes, this adds to its graph: protobuf merges a field that comes twice."""
    parts = [field(1, each) for each in nodes]
    if name:
        parts.append(field(2, name))
    parts += [field(11, each) for each in inputs]
    parts += [field(12, each) for each in outputs]
    return field(7, b"".join(parts))


def node(operator: str, inputs: Iterable[str], output: str, attributes: Iterable[bytes] = ()) -> bytes:
    operands = b"".join(field(1, name) for name in inputs)
    return operands + field(2, output) + field(4, operator) + b"".join(field(5, each) for each in attributes)


def attribute(name: str, value: int | Sequence[int]) -> bytes:
    if isinstance(value, int):
        return field(1, name) + field(3, value) + field(20, 2)
    return field(1, name) + b"".join(field(8, item) for item in value) + field(20, 7)


def value(name: str) -> bytes:
    """An output whose type ONNX Runtime works out."""
    return field(1, name)


def tensor(name: str, element_type: int, shape: Sequence[int]) -> bytes:
    dimensions = b"".join(field(1, field(1, size)) for size in shape)
    tensor_type = field(1, element_type) + field(2, dimensions)
    return value(name) + field(2, field(1, tensor_type))


def field(number: int, content: int | str | bytes) -> bytes:
    """A varint (wire type 0), or bytes after their length (wire type 2)."""
    if isinstance(content, int):
        return _varint(number << 3) + _varint(content)
    if isinstance(content, str):
        content = content.encode()
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    """Seven bits to a byte, lowest first. The top bit says that another byte follows."""
    if number < 128:
        return bytes([number])
    return bytes([number & 127 | 128]) + _varint(number >> 7)
