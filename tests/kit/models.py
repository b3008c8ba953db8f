"""Small real models, in ONNX's text format, and entries of `tuned.json` for them."""

import json
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser

from setup_tool.providers import MAIN, provider_named
from setup_tool.state.tuned import add_copy
from setup_tool.tune.measure.bench import Graph
from setup_tool.user_python.graphs import child, rewriting
from setup_tool.user_python.imprint_runtime.tuned.identity import Digests, Source, identity_of

HEAD = '<ir_version: 9, producer_name: "producer", opset_import: ["" : 19, "ai.onnx.contrib" : 1]> '
EMBEDDING = """g (int64[batch, tokens] input_ids, float[batch, tokens] attention_mask) => (float[batch, tokens] y) {
    picked = Gather(table, input_ids)
    y = Div(picked, attention_mask) }"""
# It computes its indices, so that no check of its inputs can tell whether they are in range.
POSITIONS = """g (int64[batch, tokens] input_ids, float[batch, tokens] attention_mask) => (float[batch, tokens] y) {
    doubled = Add(input_ids, input_ids)
    picked = Gather(table, doubled)
    y = Div(picked, attention_mask) }"""
# The same again, each with a convolution and a pool for the rewrites.
_FILTERED = """
    axes = Constant <value_ints = [1]> ()
    kernel = Constant <value = float[1, 1, 3] {1, 2, -1}> ()
    row = Unsqueeze(divided, axes)
    filtered = Conv <pads = [1, 1]> (row, kernel)
    pooled = AveragePool <kernel_shape = [2], pads = [1, 0]> (filtered)
    y = Squeeze(pooled, axes) }"""
FILTERED_EMBEDDING, FILTERED_POSITIONS = (
    text.replace("y = Div", "divided = Div").removesuffix("}") + _FILTERED for text in (EMBEDDING, POSITIONS)
)
CONV = (
    "g (float[n, 3, h, w] x, float[4, 3, 3, 3] k) => (float[n, 4, ?, ?] y, float[n, 4] d) { y = Conv(x, k) d = Det(y) }"
)
VOICE = """g (float[batch, 1, phonemes] x, int64[batch] x_lengths) => (float[batch, 1, ?] y) {
    k = Constant <value = float[1, 1, 1] {1}> ()
    sound = Conv(x, k)
    noise = RandomNormalLike(sound)
    y = Add(sound, noise) }"""
CLASSES = "g (float[200, 8] x) => (int64[200] y) { y = ArgMax <axis = 1, keepdims = 0> (x) }"
POOL = "g (float[1, 1, 9] x) => (float[1, 1, ?] y) { y = AveragePool <kernel_shape = [7], pads = [0, 3]> (x) }"
RELU = "g (float[n] x) => (float[n] y) { y = Relu(x) }"
# With large weights that are not whole numbers, their last bit moves its answers.
CHAOS = "g (float[512] x) => (float[512] y) { angle = Add(x, table) y = Sin(angle) }"


def parsed(text, weight=1):
    model = parser.parse_model(HEAD + text)
    if "table" in text:
        model.graph.initializer.append(numpy_helper.from_array(np.arange(512, dtype=np.float32) * weight, "table"))
    model.model_version = int(weight)
    return model


def save(world, text, name="m.onnx", weight=1, **options):
    path = world.folder / "models" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    model = parsed(text, weight)
    if options:  # which differ only in their external data
        model.model_version = 1
    onnx.save(model, path, format="protobuf", **options)
    return f"models/{name}"


def give_setting(machine, model, provider, rewrites=(), **fields):
    """Adds the entry that `tune` would write, whether or not it is faster."""
    path, file = str(machine.folder / model), machine.venv / ".imprint/tuned.json"
    with tempfile.TemporaryDirectory() as scratch:
        graph = Graph(**child.facts_of(path, str(Path(scratch, "copy"))))
        entry = {"model": path, **identity_of(Source(path), Digests(scratch)), "conditions": {}}
        if rewrites:
            copy = rewriting.rewritten_copy(onnxruntime, path, f"{scratch}/rewritten", rewrites, graph.guards_on(MAIN))
            assert copy["rewrites"] == rewrites
            add_copy(file.parent, copy["file"], copy["sha256"])
            entry |= {"rewrites": rewrites, "copy_sha256": copy["sha256"]}
    backend = json.loads((machine.venv / ".imprint/runtime.json").read_text())["backend"]
    verdict = [each for each in machine.state["verdicts"] if each["backend"] == backend][-1]
    entry |= {"provider": provider, "options": {}, "guards": graph.guards_on(provider_named(provider) or MAIN)}
    entry |= {
        "is_random": graph.is_random,
        "fork_signs": ["fork", "multiprocessing"],
        "moves": True,
        "corrects": False,
        "gpu": verdict["key"].get("gpu"),
        "time": "",
    }
    entry["packages"] = {name: version for name, version in verdict["packages"].items() if "onnxruntime" in name}
    earlier = json.loads(file.read_text())["models"] if file.exists() else []
    file.write_text(json.dumps({"schema": 1, "models": [*earlier, entry | fields]}))
