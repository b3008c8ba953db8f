"""`check MODEL.onnx`, with real models on the stand-in GPU."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

HEAD = '<ir_version: 9, opset_import: ["" : 19]> '
EMBEDDING = """g (int64[batch, tokens] input_ids, float[batch, tokens] attention_mask) => (float[batch, tokens] y) {
    picked = Gather(table, input_ids)
    y = Div(picked, attention_mask) }"""
CONV = (
    "g (float[n, 3, h, w] x, float[4, 3, 3, 3] k) => (float[n, 4, ?, ?] y, float[n, 4] d) { y = Conv(x, k) d = Det(y) }"
)
POOL = "g (float[1, 1, 9] x) => (float[1, 1, ?] y) { y = AveragePool <kernel_shape = [7], pads = [0, 3]> (x) }"


def save(world, text, **options):
    model = parser.parse_model(HEAD + text)
    model.graph.initializer.append(numpy_helper.from_array(np.arange(512, dtype=np.float32), "table"))
    (world.folder / "models").mkdir(exist_ok=True)
    onnx.save(model, world.folder / "models/m.onnx", **options)
    return "models/m.onnx"


@pytest.fixture(autouse=True)
def set_up(world):
    world.run()


def test_a_model_with_external_data_that_is_right_faster_and_free_of_cudnn(world):
    model = save(world, EMBEDDING, save_as_external_data=True, location="weights")
    run = world.run("check", model, "--shape", "batch=4", STAND_IN_SLOW="CPUExecutionProvider")
    assert (run.code, run["reason"]["code"], run["needs_cudnn"]) == (0, "gpu_faster", False)
    assert run["inputs"] == {"input_ids": [4, 128], "attention_mask": [4, 128]}
    assert run["outputs"] == [{"name": "y", "agrees": True, "max_error": 0, "cosine": pytest.approx(1)}]
    (world.folder / "models/weights").unlink()
    assert world.run("check", model).error == "model_invalid"


def test_a_slower_model_that_needs_cudnn_and_leaves_an_operator_on_cpu(world):
    model = save(world, CONV)
    run = world.run("check", model, "--shape", "x=2x3x8x8", STAND_IN_SLOW="CUDAExecutionProvider")
    assert (run.code, run["reason"]["code"], run["needs_cudnn"]) == (0, "gpu_no_faster", True)
    assert run["cpu_operators"] == {"Det": 1}
    assert "Det x1" in world.text("check", model, "--shape", "h=8,w=8").out


def test_wrong_numbers_are_a_fault(world):
    run = world.run("check", save(world, POOL), STAND_IN_FAULT="pool")
    assert (run.code, run["agrees"], run["reason"]["code"]) == (1, False, "outputs_differ")


def test_a_model_that_the_lean_install_cannot_run(world):
    world.run("--without", "cudnn")
    run = world.run("check", save(world, CONV), "--shape", "x=1x3x8x8")
    assert (run.code, run["reason"]["code"], run["needs_cudnn"]) == (1, "model_fails_on_cuda", True)


def test_without_a_gpu_the_cpu_side_is_reported(world):
    model = save(world, EMBEDDING)
    for run in (world.run("check", model, STAND_IN_FAULT="2"), world.run("check", model, CUDA_VISIBLE_DEVICES="-1")):
        assert (run.code, run["cpu_ms"] > 0, run["cuda_ms"], run["agrees"]) == (3, True, None, None)
    world.run("--profile", "cpu")
    assert world.text("check", model).code == 3


def test_inputs_from_a_file_with_nan_on_both_sides(world):
    model = save(world, EMBEDDING)
    np.savez(world.folder / "in.npz", input_ids=np.array([[0, 1, 2]], np.int32), attention_mask=[[0.0, 0.0, 1.0]])
    run = world.run("check", model, "--inputs", "in.npz")
    assert (run["inputs"]["input_ids"], run["agrees"]) == ([1, 3], True)
    np.savez(world.folder / "in.npz", input_ids=[[1]])
    assert "lacks attention_mask" in world.run("check", model, "--inputs", "in.npz")["error"]["message"]
    assert world.run("check", model, "--inputs", model).error == "inputs_invalid"


def test_a_wrong_shape_or_a_corrupt_model_is_a_clear_error(world):
    model = save(world, CONV)
    for shape, words in (("x=1x5x8x8", "does not fit"), ("nope=3", "h, k, n, w, x"), ("x=1x3x8x9", "does not run on")):
        run = world.run("check", model, "--shape", shape)
        assert (run.error, words in run["error"]["message"]) == ("inputs_invalid", True)
    (world.folder / model).write_bytes(b"\x08\x09 not a model")
    assert world.run("check", model).error == "model_invalid"
    assert world.run("check", "nowhere.onnx").error == "file_missing"
    assert world.run("check", model, "--venv", "nowhere").error == "no_environment"
