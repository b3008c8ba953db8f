"""A short-time Fourier transform as a convolution, since CUDA has no kernel for it and the CPU's uses one core.

The weights are fitted to the CPU's own answers, and not taken from the formula. In the first and the last bin, the
formula's imaginary part is 0, and the CPU's is a small error of its sines. A model that takes the phase there gets the
sign of that error, and sounds different without it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from ..editing import Editor, is_a, operands_of
from ..walk import attributes_of

_LONGEST_FRAME = 512
_FITTED_FRAMES = 4096


def rewrite(node: Any, editor: Editor) -> str | None:
    if not is_a(node, "STFT") or editor.dtype(node.input[0]) != np.float32:
        return None
    signal, *names = operands_of(node, 4)
    parameters = {}
    for name in filter(None, names):
        parameters[name] = editor.constant(name)
        if parameters[name] is None:
            return None
    step, window, length = map(editor.constant, names)
    if window is None and length is None:
        return None
    size = length.item() if window is None else window.size
    if not (0 < size <= _LONGEST_FRAME and step.item() > 0):
        return None
    weights = _fitted(node, parameters, size, editor.opset)
    # This fails for a complex signal, whose last axis has two values.
    samples = editor.add("Slice", editor.add("Shape", signal), [1], [2])
    x = editor.add("Reshape", signal, editor.add("Concat", [0, 1], samples, axis=0))
    y = editor.add("Conv", x, weights[:, np.newaxis], kernel_shape=[size], strides=[step.item()])
    return editor.add("Reshape", editor.add("Transpose", y, perm=[0, 2, 1]), [0, 0, len(weights) // 2, 2])


def _fitted(node: Any, parameters: dict[str, Any], size: int, opset: int) -> Any:
    """The matrix that best gives the CPU's bins from a frame. Many frames average the CPU's rounding out."""
    alone = helper.make_node("STFT", ["frames", *node.input[1:]], ["bins"], **attributes_of(node))
    inputs = [helper.make_tensor_value_info("frames", TensorProto.FLOAT, None)]
    outputs = [helper.make_tensor_value_info("bins", TensorProto.FLOAT, None)]
    constants = [numpy_helper.from_array(array, name) for name, array in parameters.items()]
    graph = helper.make_graph([alone], "stft", inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # since another child may be timing a model
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    frames = np.random.default_rng(0).standard_normal((_FITTED_FRAMES, size, 1), np.float32)
    bins = session.run(None, {"frames": frames})[0].reshape(_FITTED_FRAMES, -1)
    matrix = np.linalg.lstsq(frames[..., 0].astype(np.float64), bins.astype(np.float64), rcond=None)[0]
    return matrix.T.astype(np.float32)
