"""The one wrapper around a program's sessions, and its policies."""

import json

import pytest

from .kit import wheels
from .kit.world import DEFINE_CONVOLVE, GPU_OK, ON_CPU, ON_GPU, PROVEN, RTX, linux_only, posix_only, read_only

AVAILABLE = "onnxruntime.get_available_providers()"
IS_WRAPPED = "import onnxruntime as o; print(hasattr(o.InferenceSession.__init__, '__wrapped__'))"
EVERY_WAY_TO_ASK = f"""{DEFINE_CONVOLVE}
from onnxruntime import CPU, CUDA, TENSORRT, InferenceSession

class Subclass(InferenceSession):
    def __init__(self, model):
        super().__init__(model, providers=(CUDA,))
        self.providers = super().get_providers()

    def get_providers(self):
        return self.providers

changed = InferenceSession(model)
changed.set_providers([TENSORRT, CPU], [{{"device_id": "0", "trt_fp16_enable": "1"}}, {{}}])
sessions = {{
    "subclass": Subclass(model),
    "positional": InferenceSession(model, None, [CUDA, CPU], [{{"use_tf32": "0"}}, {{}}]),
    "named": InferenceSession(path_or_bytes=model, providers=[(TENSORRT, {{}}), (CUDA, {{"use_tf32": "0"}})]),
    "set_providers": changed,
}}
def first_of(session):
    name = session.get_providers()[0]
    return [name[:-17], session.get_provider_options()[name]]
print(json.dumps({{way: first_of(each) for way, each in sessions.items()}}))
"""


def test_without_tensorrt_every_way_of_asking_gets_cuda_with_its_options(world):
    world.run()
    assert world.gets(AVAILABLE) == ON_GPU
    assert world.gets(f"{AVAILABLE}[:1]") == ON_GPU
    assert world.gets("[onnxruntime.TENSORRT, onnxruntime.CPU, onnxruntime.CUDA]") == ON_GPU
    assert json.loads(world.program(EVERY_WAY_TO_ASK, IMPRINT_TRACE=1, IMPRINT_STRICT=1).out) == {
        "subclass": ["CUDA", {}],
        "positional": ["CUDA", {"use_tf32": "0"}],
        "named": ["CUDA", {"use_tf32": "0"}],
        "set_providers": ["CUDA", {"device_id": "0"}],
    }


@linux_only
def test_tensorrt_stays_where_it_loads_even_if_the_program_brings_it_late(world):
    world.run()
    library = world.bin / "libnvinfer.so.10"
    library.write_bytes(wheels.shared_library(library.name))
    is_loaded = f"import onnxruntime as o; {PROVEN}; print(o._library('libnvinfer'))"
    assert world.program(is_loaded, LD_LIBRARY_PATH=world.bin).out == "None\n"
    assert world.gets(AVAILABLE, LD_LIBRARY_PATH=world.bin)[1] == "Tensorrt"
    assert world.gets(f"__import__('ctypes').CDLL({str(library)!r}) and {AVAILABLE}")[1] == "Tensorrt"


@pytest.mark.parametrize(("fault", "words"), [("conv", "gave wrong numbers"), ("abort", "crashed")])
def test_cuda_is_withheld_from_a_runtime_that_did_harm_in_its_test(world, fault, words):
    world.env["STAND_IN_FAULT"] = fault
    assert world.run("--profile", "gpu").outcome == ("gpu", "cpu", "smoke_failed")
    assert world.gets() == ON_CPU
    run = world.program(EVERY_WAY_TO_ASK)
    assert {provider for provider, _ in json.loads(run.out).values()} == {"CPU"}
    [line] = run.err.splitlines()
    assert f"CUDA is off, because it {words}" in line

    del world.env["STAND_IN_FAULT"]
    assert world.run().outcome == GPU_OK
    assert world.gets() == ON_GPU


def test_a_failure_that_does_no_harm_leaves_cuda_to_other_machines(world):
    assert world.run("--profile", "gpu", STAND_IN_FAULT="35").outcome == ("gpu", "cpu", "smoke_failed")
    assert world.gets() == ON_GPU


@posix_only
def test_machines_that_share_an_environment_go_by_the_verdict_on_their_own_gpu(world):
    world.run("--profile", "gpu", STAND_IN_FAULT="conv")
    world.set_driver(gpus=[RTX.replace("4080", "5090")])
    assert world.run().outcome == GPU_OK
    assert world.gets(PROVEN) == ON_GPU
    world.set_driver(gpus=[RTX])
    assert world.gets(STAND_IN_FAULT="conv") == ON_CPU


def test_a_read_only_environment_says_which_variable_its_programs_need(world):
    world.run("--profile", "gpu", "--no-smoke")
    world.env["STAND_IN_FAULT"] = "conv"
    state = world.folder / "state"
    arguments = ["--profile", "auto", "--offline"]
    run = world.run(*arguments, "--data-dir", state, command=read_only(world.venv))
    assert run["device"] == "cpu"
    assert "IMPRINT_DATA_DIR=" in run.warnings
    assert world.run(*arguments, command=read_only(world.venv), IMPRINT_DATA_DIR=state)["warnings"] == []
    assert world.gets(IMPRINT_DATA_DIR=state) == ON_CPU
    trace = world.program(f"{DEFINE_CONVOLVE}convolve({PROVEN})", IMPRINT_TRACE=1).err
    assert "set IMPRINT_DATA_DIR" in trace


def test_environments_that_share_a_data_folder_go_by_their_own_verdicts(world):
    state = world.folder / "state"
    world.run("--data-dir", state)
    stored = json.loads((state / "gpu_state.json").read_text())
    (state / "gpu_state.json").write_text(json.dumps(stored | {"ort_gpu": " OK"}))
    assert world.gets(PROVEN) == ON_GPU

    world.refresh(fault="conv")
    assert world.run("--venv", "other", "--profile", "gpu", "--data-dir", state)["device"] == "cpu"
    assert world.gets(PROVEN) == ON_GPU
    first, world.venv = world.venv, world.folder / "other"
    assert world.gets() == ("1.33.0", "CPU", True)
    world.run("--venv", "other", "--profile", "cpu")
    assert world.run("status", "--venv", first)["device"] == "cuda"


def test_strict_raises_where_a_session_that_asked_for_the_gpu_would_run_on_the_cpu(world):
    world.run()
    world.env["IMPRINT_STRICT"] = "1"
    assert world.gets() == ON_GPU
    assert world.gets("[onnxruntime.CPU, onnxruntime.CUDA]") == ON_CPU
    ask = f"{DEFINE_CONVOLVE}try: convolve([onnxruntime.CUDA])\nexcept RuntimeError as error: print(error)"
    assert "would run on the CPU: CUDA failed to load" in world.program(ask, STAND_IN_FAULT="2").out
    from_json = ask.replace("[onnxruntime.CUDA]", "[[onnxruntime.CUDA, {}]]")
    assert "`providers` must be a list of names" in world.program(from_json).out
    world.run("--profile", "cpu")
    assert "would run on the CPU: this build has no CUDA" in world.program(ask).out
    assert world.program(IS_WRAPPED).out == "True\n"
    assert world.program(IS_WRAPPED, IMPRINT_STRICT="0").out == "False\n"
