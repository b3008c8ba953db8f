"""Encodes a one-node ONNX model for given arrays."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from .imprint_runtime.tuned import protobuf

_ELEMENT_TYPES = {"float32": protobuf.FLOAT, "int8": 3, "int32": 6, "float16": 10}


def model(
    operator: str, inputs: Mapping[str, Any], output: Any, attributes: Mapping[str, int | Sequence[int]]
) -> bytes:
    """`inputs` and `output` are arrays that give each tensor's type and shape."""
    node = protobuf.node(operator, inputs, "out", [protobuf.attribute(*each) for each in attributes.items()])
    return protobuf.model([node], [_tensor(*each) for each in inputs.items()], [_tensor("out", output)], operator)


def _tensor(name: str, array: Any) -> bytes:
    return protobuf.tensor(name, _ELEMENT_TYPES[array.dtype.name], array.shape)
