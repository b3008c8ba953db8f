"""The shipped locks on a real NVIDIA GPU: `python scripts/test.py -m gpu`.

It fills the GPU's memory for a few seconds. With no network, set IMPRINT_OFFLINE=1 and IMPRINT_WHEELHOUSE.
"""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

from setup_tool import shipped
from setup_tool.environment import journal
from setup_tool.host import driver
from setup_tool.user_python import graph

from .kit import steps, wheels
from .kit.world import DEFINE_CONVOLVE, GPU_OK, PROVEN, TOOL, Machine, finish, linux_only
from .test_faster_models import assert_graphs_are_safe
from .test_same_as_untuned import CUDA, WEBGPU, assert_same_as_untuned

pytestmark = pytest.mark.gpu

UV = [sys.executable, "-m", "uv"]
FILL = """
import ctypes, sys, time
cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
context, pointer, free, total = (ctypes.c_void_p() for _ in range(4))
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), cuda.cuCtxSetCurrent(context)
cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
print(cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(free.value - int(sys.argv[1]) * 2**20)), flush=True)
time.sleep(120)
"""


@pytest.fixture(scope="module")
def shared_machine(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("gpu"), dict(os.environ))


@pytest.fixture
def machine(shared_machine):
    shared_machine.remove_smi()
    usual = ["--locks", "shipped", "--without", "none", "--fallback", "none", "--placement", "in-place"]
    usual += ["--beside", "none"]
    run = shared_machine.run("--profile", "auto", *usual)
    assert run.outcome == GPU_OK, run.err
    return shared_machine


@pytest.fixture
def conv_model(machine):
    x, w, y = (np.zeros(shape, np.float32) for shape in ([8, 64, 56, 56], [64, 64, 3, 3], [8, 64, 54, 54]))
    (machine.folder / "conv.onnx").write_bytes(graph.model("Conv", {"x": x, "w": w}, y, {}))
    return "conv.onnx"


def test_ok_is_recorded_and_the_libraries_come_from_the_wheels(machine):
    state = machine.state
    verdict = state["verdicts"][-1]
    assert (state["ort_gpu"], verdict.get("warnings")) == ("ok", None)
    assert re.fullmatch("sha256:[0-9a-f]{64}", state["ort_gpu_env"]["runtime"])
    assert set(verdict["checks"].values()) == {"passed"}
    assert all(path.startswith("nvidia/") for path in verdict["libraries"].values())
    assert any("cudnn_engines_precompiled" in name for name in verdict["libraries"])
    again = machine.run()
    assert (again["changed"], again["smoke_tested"], machine.run("doctor").code) == (False, False, 0)


def test_an_old_driver_goes_to_cpu_and_the_real_one_comes_back_without_the_nvidia_wheels(machine):
    machine.set_driver("12.8", "570.133.20")
    assert machine.run().outcome == ("cpu", "cpu", "driver_too_old")
    machine.remove_smi()
    back = machine.run()
    assert (back.outcome, back["downloaded_bytes"]) == (GPU_OK, 0)
    assert [change["name"] for change in back["changes"]] == ["onnxruntime", "onnxruntime-gpu"]


def test_a_hidden_gpu_records_no_verdict(machine):
    before = machine.state
    assert machine.run("--retry-gpu", CUDA_VISIBLE_DEVICES="-1").outcome == ("gpu", "cpu", "driver_unavailable")
    assert machine.run("--profile", "gpu", CUDA_VISIBLE_DEVICES="-1").outcome == ("gpu", "cpu", "smoke_inconclusive")
    assert machine.state == before


@contextmanager
def full_gpu(machine, megabytes_left):
    hog = machine.start("-c", FILL, megabytes_left, command=[machine.python])
    try:
        assert hog.stdout.readline() == "0\n"
        yield
    finally:
        hog.kill()
        finish(hog)


@pytest.mark.parametrize("megabytes_left", [20, 500, 560, 620, 700])
def test_a_full_gpu_is_never_called_broken(machine, megabytes_left):
    with full_gpu(machine, megabytes_left):
        run = machine.run("--retry-gpu")
    print(megabytes_left, run["reason"], run.warnings)
    assert run.outcome == ("gpu", "cpu", "smoke_inconclusive") or (run.outcome == GPU_OK and megabytes_left > 20)
    assert (machine.state["ort_gpu"], run["warnings"]) == ("ok", [])


@pytest.mark.parametrize("placement", ["in-place", "overlay"])
def test_the_guard_stops_a_cudnn_that_lacks_a_part_and_a_run_repairs_any_damage(machine, placement):
    def engines():
        root = machine.overlay if placement == "overlay" else machine.site
        return next(root.glob("nvidia/cudnn/*/*cudnn_engines_precompiled*"))

    moved = machine.run("--placement", placement)
    assert (moved.outcome, moved["downloaded_bytes"] < 30e6, machine.gets()[1:]) == (GPU_OK, True, ("CUDA", True))
    name = engines().name
    engines().unlink()
    assert machine.gets()[1:] == ("CPU", True)
    assert f"{name} is missing" in machine.run().warnings

    with engines().open("r+b") as file:
        file.write(bytes(4096))
    run = machine.run()
    assert (run.outcome, f"{name} has the wrong content" in run.warnings) == (GPU_OK, True)
    assert machine.gets()[1:] == ("CUDA", True)


@linux_only
@pytest.mark.parametrize(
    ("start", "arguments"),
    [("in-place", ["--placement", "overlay"]), ("overlay", ["--placement", "in-place"]), ("in-place", ["uninstall"])],
)
def test_a_kill_while_nvidias_packages_move_leaves_a_whole_runtime(machine, start, arguments):
    machine.run("--placement", start)
    killer = [sys.executable, steps.__file__, machine.site / "nvidia", "SIGKILL"]
    for operation in itertools.count(3, 59):
        run = machine.text(operation, *arguments, command=killer)
        if "uninstall" in arguments:
            assert machine.gets()[1:] == ("CPU", True), operation
        else:
            assert machine.gets(PROVEN)[1:] == ("CUDA", True), operation
        if run.code == 0:
            break
        assert journal.recover(machine.venv / ".imprint")
    print(operation // 59, "kills")
    assert operation > 59
    assert machine.litter() == []


def test_a_memory_limit_is_no_verdict(machine):
    limited = ["sh", "-c", 'ulimit -v 4000000; exec "$@"', "sh", *TOOL]
    run = machine.run("--retry-gpu", command=limited)
    print(run["reason"])
    assert (run["runtime"], machine.state["ort_gpu"]) == ("gpu", "ok")


@pytest.mark.fallbacks
@pytest.mark.parametrize(("capability", "backend"), [(None, "cuda12"), ("7.0", "cuda12-legacy")])
def test_a_stand_in_old_driver_reaches_cuda_12_and_the_real_one_moves_back_up(machine, capability, backend):
    [gpu] = driver.detect().gpus[:1]
    machine.set_driver("12.8", "570.133.20", [f"{gpu.uuid}, {gpu.name}, {capability or gpu.capability}"])
    run = machine.run("--fallback", "cuda12", "--placement", "overlay")
    print(run.warnings, machine.state["verdicts"][-1])
    assert (run.outcome, run["backend"], machine.gets()) == (GPU_OK, backend, ("1.26.0", "CUDA", True))
    assert "came from the system" not in run.warnings
    machine.remove_smi()
    assert (machine.run()["backend"], machine.gets()[1:]) == ("cuda13", ("CUDA", True))


@pytest.mark.parametrize("placement", ["in-place", "overlay"])
def test_webgpu_beside_cuda(machine, conv_model, placement):
    run = machine.run("--beside", "webgpu", "--placement", placement)
    [webgpu] = run["beside"]
    if webgpu["reason"]["code"] in ("vulkan_missing", "no_adapter"):
        pytest.skip(webgpu["reason"]["message"])
    assert run.outcome == GPU_OK
    assert webgpu["reason"]["code"] == "gpu_ok"
    assert machine.gets(["WebGpuExecutionProvider"])[1:] == ("WebGpu", True)
    assert machine.gets(PROVEN)[1:] == ("CUDA", True)
    assert machine.run("doctor").code == 0
    timed = {each["provider"] for each in machine.run("check", conv_model)["settings"] if each["ms"]}
    assert timed == {"CPUExecutionProvider", "CUDAExecutionProvider", "WebGpuExecutionProvider"}
    if sys.platform == "linux":
        in_a_forked_worker = "import os; os.wait() if os.fork() else print(convolve(['CUDAExecutionProvider'])[1:])"
        assert machine.program(DEFINE_CONVOLVE + in_a_forked_worker).out == "['CUDA', True]\n"


def test_a_bad_lock_is_rolled_back(machine):
    """Its runtime is the real one with an empty CUDA provider."""
    files = {
        path.relative_to(machine.site).as_posix(): b"" if "providers_cuda" in path.name else path.read_bytes()
        for path in (machine.site / "onnxruntime").rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    locks = shutil.copytree(shipped.LOCKS, machine.folder / "bad")
    bad = wheels.wheel(locks, "onnxruntime-gpu", "1.99.0", files)
    others = re.sub(r"onnxruntime-gpu==.*(\n +--hash.*)+", "", (locks / "gpu.lock.txt").read_text())
    (locks / "gpu.lock.txt").write_text(others + wheels.lock_text([bad]))
    runs = [machine.run("--locks", locks, "--wheelhouse", locks) for _ in range(2)]
    assert [(run.outcome[2], run["smoke_tested"]) for run in runs] == [
        ("kept_previous", True),
        ("kept_previous", False),
    ]
    assert machine.run("doctor").code == 0


@linux_only
def test_a_program_that_never_preloads_runs_on_the_wheels_cuda(machine, conv_model):
    run = machine.program(
        "import json, numpy, onnxruntime\n"
        f"session = onnxruntime.InferenceSession('{conv_model}', providers=['CUDAExecutionProvider'])\n"
        "[y] = session.run(None, {each.name: numpy.ones(each.shape, 'f') for each in session.get_inputs()})\n"
        "maps = {line.split()[-1] for line in open('/proc/self/maps') if 'libcudnn' in line or 'libcublas' in line}\n"
        "print(json.dumps([session.get_providers()[0], float(y.mean()), sorted(maps)]))"
    )
    provider, mean, libraries = json.loads(run.out)
    assert (provider, mean) == ("CUDAExecutionProvider", 576)
    assert libraries and all(path.startswith(str(machine.site.resolve())) for path in libraries)


def test_check_sees_that_convolution_needs_cudnn(machine, conv_model):
    run = machine.run("check", conv_model)
    assert (run.code, run["agrees"], run["needs_cudnn"], run["cpu_operators"]) == (0, True, True, {})


CALLS = """
import imprint_runtime, numpy, onnxruntime, os, sys, threading
x, w = numpy.ones([8, 64, 56, 56], "f"), numpy.ones([64, 64, 3, 3], "f")
w[0] = 0
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
def load(provider="CPUExecutionProvider"):
    return onnxruntime.InferenceSession("conv.onnx", options, providers=[provider])
def work(session, calls=20):
    largest = {session.run(None, {"x": x, "w": w})[0].max() for _ in range(calls)}
    print(f"{imprint_runtime.provider_of(session)[:-17]} {max(largest):.0f}\\n", end="", flush=True)
"""


@linux_only
def test_a_tuned_program_gets_the_gpu_in_silence_and_survives_a_full_one_a_fork_and_threads(machine, conv_model):
    def give(provider, **options):
        file = machine.venv / ".imprint/tuned.json"
        content = json.loads(file.read_text())
        content["models"][0] |= {"provider": f"{provider}ExecutionProvider", "options": options, "fork_signs": ["fork"]}
        file.write_text(json.dumps(content))

    def printed(source):
        # From 3.12, Python warns of a fork in any program that has a session, tuned or not.
        run = machine.program(CALLS + source, PYTHONWARNINGS="ignore:This process")
        assert (run.code, run.err) == (0, "")
        return run.out

    command = ["python", "-c", CALLS + "work(load())"]
    [model] = machine.text("tune", "--json", "--long-running", "--", *command)["models"]
    assert model["compared"] is True
    assert model["gpu_memory_bytes"] > 100e6

    give("CUDA", cudnn_conv_algo_search="DEFAULT")
    assert printed("work(load())") == "CUDA 576\n"
    with full_gpu(machine, 20):
        assert printed("work(load()); work(load())") == "CPU 576\n" * 2
    assert printed("s = load(); work(s); sys.exit(os.wait()[1]) if os.fork() else work(s)") == "CUDA 576\nCPU 576\n"

    if machine.run("--beside", "webgpu")["beside"][0]["outcome"] == "chosen":
        give("WebGpu")
        threads = "for _ in range(4): threading.Thread(target=lambda: [work(load(), 5) for _ in range(3)]).start()\n"
        assert printed(threads) == "WebGpu 576\n" * 12
        assert printed(threads + "work(load('WebGpuExecutionProvider'), 50)").count(" 576\n") == 13
    machine.run("tune", "--forget")


@linux_only
@pytest.mark.parametrize("gpu", [CUDA, WEBGPU])
def test_drawn_programs_are_the_same_tuned_and_untuned(machine, gpu):
    if gpu == WEBGPU and machine.run("--beside", "webgpu")["beside"][0]["outcome"] != "chosen":
        pytest.skip("WebGPU does not work here")
    assert_same_as_untuned(machine, gpu, [gpu] * 3, count=24)


def test_rewritten_models_and_graphs_are_the_same_tuned_and_untuned(machine):
    assert_same_as_untuned(machine, CUDA, [CUDA] * 3, count=12, is_rewritten=True)


@linux_only
def test_no_graph_outlives_what_it_points_at_or_disturbs_a_thread(machine):
    assert_graphs_are_safe(machine)


def test_check_saves_nothing_while_the_gpu_is_full(machine, conv_model):
    with full_gpu(machine, 20):
        run = machine.run("check", conv_model, "--save")
    assert run["saved"] is False
    assert machine.run("status").settings == []
    assert machine.run("check", conv_model, "--save")["saved"] is True


def test_the_lean_install_passes(machine):
    run = machine.run("--without", "cudnn,cufft")
    assert (run.outcome, run["smoke_tested"]) == (GPU_OK, True)
    assert not {"nvidia-cudnn-cu13", "nvidia-cufft", "nvidia-nvjitlink"} & set(machine.installed)


@pytest.fixture(scope="module")
def uv_project(tmp_path_factory, shared_machine):
    project = Machine(tmp_path_factory.mktemp("uv"), shared_machine.env)
    project.env["IMPRINT_CACHE_DIR"] = shared_machine.env["IMPRINT_CACHE_DIR"]
    project.env |= {"UV_CACHE_DIR": str(project.folder / "uv cache"), "UV_PYTHON": sys.executable}
    if wheelhouse := os.environ.get("IMPRINT_WHEELHOUSE"):
        (project.folder / "uv.toml").write_text(f"no-index = true\nfind-links = [{wheelhouse!r}]\n")
    version = "{}.{}".format(*sys.version_info)
    (project.folder / "pyproject.toml").write_text(
        f'[project]\nname = "app"\nversion = "1"\nrequires-python = "=={version}.*"\ndependencies = ["onnxruntime"]\n'
    )
    assert project.text("sync", command=UV).code == 0
    run = project.run("--profile", "auto")
    assert run.outcome == GPU_OK, run.err
    return project


# It knows nothing of us, prints nothing, and asks for providers as chromadb does.
UNMODIFIED = f"""{DEFINE_CONVOLVE}
def work():
    assert convolve(onnxruntime.get_available_providers())[1:] == ["CUDA", True]
    assert convolve(onnxruntime.get_available_providers()[:1])[1:] == ["CUDA", True]
"""
IN_A_FORKED_WORKER = """
import multiprocessing, imprint_runtime
imprint_runtime.providers(), onnxruntime.get_available_providers()
multiprocessing.get_context("fork").Pool(1).apply(work)
"""


def assert_works_in_silence(project, source, *uv_options, **env):
    run = project.text("run", *uv_options, "python", "-c", UNMODIFIED + source, command=UV, **env)
    assert run.code == 0, run.err
    assert run.out == ""


@pytest.fixture
def system_cudnn():
    listing = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True).stdout
    found = re.search(r"libcudnn\.so\.9 .*=> (.+)", listing)
    if not found:
        pytest.skip("needs a system that has cuDNN 9")
    return found[1]


def test_a_program_in_a_uv_project_gets_cuda_from_the_available_providers(uv_project):
    assert_works_in_silence(uv_project, "work()")


@linux_only
def test_a_forked_worker_gets_cuda(uv_project):
    assert_works_in_silence(uv_project, IN_A_FORKED_WORKER)


def test_a_layer_of_uv_with_the_cpu_build_does_not_take_cuda_away(uv_project):
    extra = wheels.wheel(uv_project.folder / "extra", "needs-runtime", "1", requires=["onnxruntime"])
    has_two = "import os, sys; assert sum(os.path.isdir(f'{entry}/onnxruntime') for entry in sys.path) == 2"
    assert_works_in_silence(uv_project, f"{has_two}; work()", "--with", extra)


@linux_only
def test_the_systems_cudnn_on_the_library_path_does_no_harm(uv_project, system_cudnn):
    path = os.pathsep.join([os.path.dirname(system_cudnn), os.environ.get("LD_LIBRARY_PATH", "")]).rstrip(os.pathsep)
    assert_works_in_silence(uv_project, "work()", LD_LIBRARY_PATH=path)
    run = uv_project.run("--retry-gpu", LD_LIBRARY_PATH=path)
    assert run.outcome == GPU_OK
    assert run["warnings"] == []
    assert "fails_with" not in uv_project.state


@linux_only
def test_a_preloaded_part_of_another_cudnn_is_named_and_leaves_no_broken_verdict(uv_project, system_cudnn):
    part = system_cudnn.replace("libcudnn.so", "libcudnn_graph.so")
    run = uv_project.run("--retry-gpu", LD_PRELOAD=part)
    print(run["reason"], run.warnings)
    assert run.outcome[2] in ("foreign_library", "gpu_ok")  # the two copies can be one version
    assert "libcudnn_graph" in run["reason"]["message"] + run.warnings
    assert uv_project.gets(LD_PRELOAD=part)[1:] == (run["device"].upper(), True)
    assert uv_project.run().outcome == GPU_OK
    assert_works_in_silence(uv_project, "work()")
