"""Encodes and edits parts of an ONNX model, since a program need not have `onnx`. The numbers are onnx.proto's."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Sequence

FLOAT = 1  # a tensor's element type
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_FIXED_LENGTHS = {1: 8, 5: 4}  # by wire type
_LARGE = 1 << 16  # bytes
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
    return field(_GRAPH, b"".join(parts))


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


def without_weights(content: Any, location: str) -> bytes:
    """The model, with each large initializer pointing at its data in `content`, as external data of that name."""
    parts = []
    for number, start, value_start, end in _fields_in(content, 0, len(content)):
        if number != _GRAPH:
            parts.append(content[start:end])
            continue
        in_graph, copied_to = [], value_start
        for inner_number, inner_start, tensor_start, inner_end in _fields_in(content, value_start, end):
            if inner_number == _INITIALIZER and inner_end - tensor_start > _LARGE:
                tensor = _pointing_at_its_data(content, tensor_start, inner_end, location)
                in_graph += [content[copied_to:inner_start], field(_INITIALIZER, tensor)]
                copied_to = inner_end
        parts.append(field(_GRAPH, b"".join([*in_graph, content[copied_to:end]])))
    return b"".join(parts)


def _pointing_at_its_data(content: Any, tensor_start: int, tensor_end: int, location: str) -> bytes:
    kept, place = [], b""
    for number, start, value_start, end in _fields_in(content, tensor_start, tensor_end):
        if number == _RAW_DATA:
            entries = {"location": location, "offset": str(value_start), "length": str(end - value_start)}
            place = b"".join(field(13, field(1, key) + field(2, text)) for key, text in entries.items()) + field(14, 1)
        else:
            kept.append(content[start:end])
    return b"".join(kept) + place


def _fields_in(content: Any, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each one's number, and where it starts, where its value does, and where it ends."""
    while position < end:
        start = position
        key, position = _varint_at(content, position)
        if key & 7 == 0:
            length = _varint_at(content, position)[1] - position
        elif key & 7 == 2:
            length, position = _varint_at(content, position)
        else:
            length = _FIXED_LENGTHS[key & 7]
        yield key >> 3, start, position, position + length
        position += length


def _varint_at(content: Any, position: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    number = shift = 0
    while content[position] > 127:
        number |= (content[position] & 127) << shift
        position, shift = position + 1, shift + 7
    return number | content[position] << shift, position + 1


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


SMALLEST_MODEL = model([node("Relu", ["x"], "y")], [tensor("x", FLOAT, [1])], [tensor("y", FLOAT, [1])], "probe")
