"""CUDA 12 with the stand-in GPU, and WebGPU for real on a software adapter."""

import json
import re
import shutil
from unittest.mock import ANY

import numpy as np
import pytest

from setup_tool.user_python import graph

from .kit import wheels
from .kit.world import GPU_OK, GTX, ROOT, Run, checked_out


def attempts(run):
    return [(each["backend"], each["outcome"], each["reason"]["code"]) for each in run["attempts"]]


@pytest.mark.parametrize("placement", ["in-place", "overlay"])
@pytest.mark.sampled(2)
def test_an_old_driver_reaches_cuda_12_and_a_new_one_moves_back_up(world, placement):
    world.fallbacks()
    world.set_driver("12.8", "570.1")
    advice = world.run("--dry-run")["reason"]["fix"]
    run = world.run(*re.search("`imprint-setup (--fallback.*?)`", advice)[1].split(), "--placement", placement)
    assert attempts(run) == [("cuda13", "skipped", "driver_too_old"), ("cuda12", "chosen", "gpu_ok")]
    assert (run["backend"], "AveragePool" in run.warnings, world.gets()) == ("cuda12", True, ("1.26.0", "CUDA", True))
    again = world.run("update")
    assert (again["changed"], again["smoke_tested"], "AveragePool" in again.warnings) == (False, False, True)

    world.set_driver(gpus=[GTX])
    assert (world.run("update")["backend"], world.gets()[1]) == ("cuda12-legacy", "CUDA")
    world.set_driver()
    assert (world.run("update")["backend"], world.gets()) == ("cuda13", ("1.32.0", "CUDA", True))
    assert len(world.state["verdicts"]) == 3


def test_a_bundle_has_a_fallback_only_when_asked_and_then_uses_it(world):
    world.fallbacks()
    assert not any("1.26" in name for name in world.run("bundle", "usb", "--no-tool")["wheels"])
    world.run("bundle", "usb", "--no-tool", "--fallback", "cuda12")
    world.server.close()
    world.set_driver("12.8")
    run = world.run("--offline", "--wheelhouse", "usb", "--locks", "usb", "--cache-dir", "empty")
    assert (run.outcome, run["backend"]) == (GPU_OK, "cuda12")


def assert_a_lock_that_fails_leaves_webgpu(machine):
    locks = shutil.copytree(ROOT / "locks", machine.folder / "refreshed")
    broken = wheels.wheel(locks, "onnxruntime-ep-webgpu", "99", {"onnxruntime_ep_webgpu/__init__.py": "1 / 0"})
    lock = locks / "webgpu.lock.txt"
    lock.write_text(
        re.sub(r"onnxruntime-ep-webgpu==(.*\\\n)+.*\n", lambda _: wheels.lock_text([broken]), lock.read_text())
    )
    for is_first in (True, False):
        run = machine.run("--locks", locks, "--wheelhouse", locks)
        assert run.outcome == ("cpu", "webgpu", "kept_previous")
        assert run["smoke_tested"] == is_first
        assert "division by zero" in run["reason"]["message"]


ON_A_MODEL = (
    "import imprint_runtime, numpy, onnxruntime\n"
    "session = onnxruntime.InferenceSession('m.onnx', providers=imprint_runtime.providers())\n"
    "print(session.get_providers()[0], session.run(None, dict.fromkeys('ab', numpy.ones((2, 2), 'f')))[0].sum())"
)


@pytest.fixture
def machine(lavapipe, tmp_path):
    """With a model in `m.onnx`."""
    x = np.ones((2, 2), np.float32)
    (tmp_path / "m.onnx").write_bytes(graph.model("MatMul", {"a": x, "b": x}, x, {}))
    return lavapipe


@pytest.mark.network
def test_webgpu_as_0_2_0_recorded_it(machine, shared):
    machine.env["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    release = checked_out("0.2.0", shared)
    machine.run("--fallback", "webgpu", "--placement", "overlay", "--locks", ROOT / "locks", PYTHONPATH=release)
    pointer = machine.venv / ".imprint/runtime.json"
    as_it_wrote = pointer.read_text()
    assert machine.run("status")["device"] == "webgpu"

    run = machine.run("--offline")
    assert run.outcome == ("cpu", "webgpu", "gpu_ok")
    assert not run["smoke_tested"]
    assert json.loads(pointer.read_text())["providers"][0]["plugin"]["module"] == "onnxruntime_ep_webgpu"
    pointer.write_text(as_it_wrote)  # as programs find it once a run has written the hook, and before it goes on
    assert machine.program(ON_A_MODEL).out == "WebGpuExecutionProvider 8.0\n"


@pytest.mark.network
@pytest.mark.parametrize("placement", ["overlay", "in-place"])
@pytest.mark.sampled(2)
def test_webgpu_for_real(machine, placement):
    arguments = ["--fallback", "webgpu", "--placement", placement]
    assert attempts(machine.run(*arguments, "--dry-run"))[1] == ("webgpu", "skipped", "no_adapter")

    machine.env["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    run = machine.run(*arguments, "--require-gpu")
    assert run.code == 0, run.err
    assert run.outcome == ("cpu", "webgpu", "gpu_ok")
    assert run["backend"] == "webgpu"
    [verdict] = machine.state["verdicts"]
    assert "ort_gpu" not in machine.state
    assert "llvmpipe" in verdict["key"]["gpu"]
    assert [name for name, result in verdict["checks"].items() if result != "passed"] == ["matmul_int8"]
    assert all(words in run.warnings for words in ("beta", "Pad", "ReduceLogSumExp"))

    assert machine.program(ON_A_MODEL).out == "WebGpuExecutionProvider 8.0\n"
    registers_it_too = (
        "import onnxruntime as o, onnxruntime_ep_webgpu as plugin\n"
        "o.register_execution_provider_library('webgpu', plugin.get_library_path())\n"
        "options = o.SessionOptions()\n"
        "options.add_provider_for_devices([d for d in o.get_ep_devices() if d.ep_name == plugin.get_ep_name()], {})\n"
        "print(o.InferenceSession('m.onnx', options).get_providers()[0])\n"
        "o.unregister_execution_provider_library('webgpu')"
    )
    assert machine.program(registers_it_too) == Run(0, "WebGpuExecutionProvider\n", ANY)
    if placement == "overlay":
        assert [each["agrees"] for each in machine.run("check", "m.onnx", "--timeout", "60")["settings"]] == [
            True,
            True,
        ]
    assert_a_lock_that_fails_leaves_webgpu(machine)
    assert machine.program(ON_A_MODEL).out == "WebGpuExecutionProvider 8.0\n"
    assert machine.run("--fallback", "none", "--locks", "shipped").outcome == ("cpu", "cpu", "no_gpu")
    assert machine.program(ON_A_MODEL).out == "CPUExecutionProvider 8.0\n"
