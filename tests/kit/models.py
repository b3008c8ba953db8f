"""Small real models, in ONNX's text format."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

HEAD = '<ir_version: 9, opset_import: ["" : 19, "ai.onnx.contrib" : 1]> '
EMBEDDING = """g (int64[batch, tokens] input_ids, float[batch, tokens] attention_mask) => (float[batch, tokens] y) {
    picked = Gather(table, input_ids)
    y = Div(picked, attention_mask) }"""
CONV = (
    "g (float[n, 3, h, w] x, float[4, 3, 3, 3] k) => (float[n, 4, ?, ?] y, float[n, 4] d) { y = Conv(x, k) d = Det(y) }"
)
VOICE = """g (float[batch, 1, phonemes] x, int64[batch] x_lengths) => (float[batch, 1, ?] y) {
    k = Constant <value = float[1, 1, 1] {1}> ()
    sound = Conv(x, k)
    noise = RandomNormalLike(sound)
    y = Add(sound, noise) }"""
CLASSES = "g (float[100, 8] x) => (int64[100] y) { y = ArgMax <axis = 1, keepdims = 0> (x) }"
POOL = "g (float[1, 1, 9] x) => (float[1, 1, ?] y) { y = AveragePool <kernel_shape = [7], pads = [0, 3]> (x) }"
CHAOS = "Chaos (float[n] x) => (float[n] y) { y = Relu(x) }"  # the stand-in goes by that name


def save(world, text, name="m.onnx", weight=1, **options):
    model = parser.parse_model(HEAD + text)
    model.graph.initializer.append(numpy_helper.from_array(np.arange(512, dtype=np.float32) * weight, "table"))
    path = world.folder / "models" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **options)
    return f"models/{name}"
