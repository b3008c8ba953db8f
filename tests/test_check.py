"""`check MODEL.onnx`, with real models on the stand-in GPU."""

import numpy as np
import pytest

from .kit.models import CHAOS, CLASSES, CONV, EMBEDDING, POOL, VOICE, save
from .kit.world import posix_only


@pytest.fixture(autouse=True)
def set_up(world):
    world.add_graph_tools()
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
    assert [each["options"].get("cudnn_conv_algo_search") for each in run["settings"]] == [
        None,
        None,
        "HEURISTIC",
        "DEFAULT",
    ]
    assert (run["judged_by"], run["providers"]) == ("ms", '["CPUExecutionProvider"]')


def test_a_model_whose_length_varies_gets_the_setting_that_is_fast_then_until_it_changes(world):
    model = save(world, VOICE)
    world.env |= {"STAND_IN_FAULT": "search", "STAND_IN_SLOW": "CPUExecutionProvider"}
    run = world.text("check", model, "--save")
    setting = '[("CUDAExecutionProvider", {"cudnn_conv_algo_search": "DEFAULT"}), "CPUExecutionProvider"]'
    assert (run.code, f"providers={setting}" in run.out) == (0, True)
    assert "y: agrees" in run.out
    ask = f"import imprint_runtime as r; print(r.providers({model!r})[0], r.providers('other.onnx')[0], sep='|')"
    saved = "('CUDAExecutionProvider', {'cudnn_conv_algo_search': 'DEFAULT'})|CUDAExecutionProvider\n"
    assert (world.program(ask).out, world.run("status")["models"][0]["applies"]) == (saved, True)

    lapsed, state = "CUDAExecutionProvider|CUDAExecutionProvider\n", world.state_file.read_text()
    world.state_file.write_text(state.replace("580.65.06", "590.1"))
    assert world.program(ask).out == lapsed
    world.state_file.write_text(state)
    save(world, VOICE)
    assert (world.program(ask).out, world.run("status")["models"][0]["applies"]) == (lapsed, False)


def test_wrong_numbers_are_a_fault(world):
    world.refresh("1.28.0", fault="pool")
    world.run()
    run = world.run("check", save(world, POOL))
    assert "This model uses AveragePool" in run.warnings
    assert (run.code, run["agrees"], run["reason"]["code"]) == (1, False, "outputs_differ")


def test_whole_numbers_that_differ_are_a_fault_and_the_cpu_is_saved(world):
    run = world.run("check", save(world, CLASSES), "--save", STAND_IN_ANSWER="y + (np.arange(200) == 7)")
    assert run["reason"]["code"] == "outputs_differ"
    assert run["saved"] is True
    assert world.run("status")["models"][0]["provider"] == "CPUExecutionProvider"


def test_what_was_not_measured_is_not_saved_and_the_earlier_setting_stays(world):
    model, models = save(world, EMBEDDING), world.venv / ".imprint/tuned.json"
    assert world.run("check", model, "--save", STAND_IN_SLOW="CPUExecutionProvider")["saved"] is True
    before = models.read_text()
    world.set_driver(version="590.1")
    run = world.run("check", model, "--save")
    assert (run["saved"], models.read_text()) == (False, before)
    assert "Nothing was saved, because the GPU or its driver is not the one of the last test" in run.warnings


def test_a_model_that_the_lean_install_cannot_run(world):
    world.run("--without", "cudnn")
    run = world.run("check", save(world, CONV), "--shape", "x=1x3x8x8")
    assert (run.code, run["reason"]["code"], run["needs_cudnn"]) == (1, "model_fails_on_cuda", True)


def test_without_a_gpu_the_cpu_side_is_reported(world):
    model = save(world, EMBEDDING)
    run = world.run("check", model, "--save", STAND_IN_FAULT="2")
    assert (run["saved"], "because there was no GPU to compare with" in run.warnings) == (False, True)
    assert (run.code, run["cpu_ms"] > 0, run["cuda_ms"], run["agrees"]) == (3, True, None, None)
    world.run("--profile", "cpu")
    run = world.text("check", model)
    assert (run.code, run.err.index("no GPU to compare") < run.err.index("Timing")) == (3, True)


def test_inputs_from_a_file_with_nan_on_both_sides(world):
    model = save(world, EMBEDDING)
    np.savez(world.folder / "in.npz", input_ids=np.array([[0, 1, 2]], np.int32), attention_mask=[[0.0, 0.0, 1.0]])
    np.savez(world.folder / "long.npz", input_ids=[[1] * 9], attention_mask=[[1.0] * 9])
    run = world.run("check", model, "--inputs", "in.npz", "--inputs", "long.npz")
    assert (run["inputs"]["input_ids"], run["agrees"], run["judged_by"]) == ([1, 3], True, "changing_ms")
    np.savez(world.folder / "in.npz", input_ids=[[1]])
    assert "lacks attention_mask" in world.run("check", model, "--inputs", "in.npz")["error"]["message"]
    assert world.run("check", model, "--inputs", model).error == "inputs_invalid"


def test_a_wrong_shape_or_a_corrupt_model_is_a_clear_error(world):
    model = save(world, CONV)
    for shape, words in (
        ("x=1x5x8x8", "which [1, 5, 8, 8] does not fit"),
        ("nope=3", "h, k, n, w, x"),
    ):
        run = world.run("check", model, "--shape", shape)
        assert (run.error, words in run["error"]["message"]) == ("inputs_invalid", True)
    (world.folder / model).write_bytes(b"\x08\x09 not a model")
    assert world.run("check", model).error == "model_invalid"
    assert world.run("check", "nowhere.onnx").error == "file_missing"
    assert world.run("check", model, "--venv", "nowhere").error == "no_environment"


def test_a_chaotic_model_may_differ_as_much_as_rounding_makes_it(world):
    model, world.env["STAND_IN_SLOW"] = save(world, CHAOS, weight=500.001), "CPUExecutionProvider"
    run = world.run("check", model, STAND_IN_ANSWER="y * 1.005")
    assert [run["reason"]["code"], run["agrees"]] == ["gpu_faster", True]


def test_constant_inputs_prove_nothing_and_save_nothing(world):
    np.savez(world.folder / "in.npz", input_ids=np.zeros((1, 9), int), attention_mask=np.ones((1, 9)))
    run = world.run(
        "check", save(world, EMBEDDING), "--inputs", "in.npz", "--save", STAND_IN_SLOW="CPUExecutionProvider"
    )
    assert [run["reason"]["code"], run["agrees"], run["saved"]] == ["not_compared", None, False]


@posix_only
def test_the_time_to_the_first_answer_and_the_gpu_memory(world):
    world.show_memory()
    on_cpu, on_cuda = world.run("check", save(world, EMBEDDING), STAND_IN_START=60)["settings"]
    assert on_cpu["first_answer_ms"] < 60_000 < on_cuda["first_answer_ms"]
    assert on_cpu["gpu_memory_bytes"] is None
    assert on_cuda["gpu_memory_bytes"] == 800 * 2**20


def test_a_custom_operator_and_a_timeout_are_named_as_the_cause(world):
    custom = save(world, "g (string[1] x) => (string[1] y) { y = ai.onnx.contrib.StringUpper(x) }")
    assert "ai.onnx.contrib:StringUpper" in world.run("check", custom)["error"]["message"]
    assert world.run("check", save(world, EMBEDDING), "--timeout", 1, STAND_IN_FAULT="hang").error == "out_of_time"
