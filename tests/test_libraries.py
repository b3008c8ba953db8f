"""Which copy of NVIDIA's libraries a program gets, where the machine or the environment has several."""

import pytest

from .kit import wheels
from .kit.desk import unzip_into
from .kit.world import GPU_OK, ON_CPU, ON_GPU, PROVEN, linux_only

pytestmark = linux_only

CUDNN = "import onnxruntime as o; print(o._library('libcudnn.so'))"


def another_cudnn(folder, **replaced):
    folder.mkdir(exist_ok=True)
    for name, content in (wheels.cudnn_files("theirs") | replaced).items():
        (folder / name).write_bytes(content)
    return folder


def test_another_cudnn_on_the_library_path_does_not_matter(world):
    system = another_cudnn(world.folder / "system")
    run = world.run(LD_LIBRARY_PATH=system)
    assert run.outcome == GPU_OK
    assert run["warnings"] == []
    assert world.gets(LD_LIBRARY_PATH=system) == ON_GPU

    parts = "import onnxruntime as o; print(o._library('libcudnn_graph'))"
    assert world.program(parts).out == "None\n"  # they take time and memory
    forgets = "import os; del os.environ['LD_LIBRARY_PATH']"
    assert str(world.site) in world.program(f"{forgets}; {parts}", LD_LIBRARY_PATH=system).out
    came_first = "import ctypes; ctypes.CDLL('libcudnn.so.9')"
    assert world.program(f"{came_first}; {parts}", LD_LIBRARY_PATH=system).out == "None\n"


def test_a_foreign_library_that_fails_the_test_is_named_and_clearing_it_is_enough(world):
    system = another_cudnn(world.folder / "system", **{"libcudnn_engines_precompiled.so.9": b"bad engines"})
    preloaded = {"LD_PRELOAD": "libcudnn.so.9", "LD_LIBRARY_PATH": system}  # LD_PRELOAD cannot have a space
    assert world.run().outcome == GPU_OK
    for run in (world.run("--require-gpu", **preloaded), world.run("status", "--require-gpu", **preloaded)):
        assert run.code == 3
        assert run["reason"]["code"] == "foreign_library"
        assert "system/libcudnn" in run["reason"]["message"]
    assert world.run("doctor", **preloaded).findings[0] == "foreign_library"
    assert world.gets(**preloaded) == ON_CPU

    assert world.gets(PROVEN) == ON_GPU
    cleared = world.run()
    assert cleared.outcome == GPU_OK
    assert not cleared["smoke_tested"]


def test_a_foreign_library_that_cannot_be_left_out_gives_no_verdict(world):
    stray = another_cudnn(world.folder / "system") / "libcudnn.so.9"
    run = world.run(STAND_IN_LOADS=stray, STAND_IN_FAULT="conv")
    assert run["reason"]["code"] == "smoke_inconclusive"
    assert "system/libcudnn.so.9" in run["reason"]["message"]
    assert "ort_gpu" not in world.state
    assert world.gets(STAND_IN_LOADS=stray, STAND_IN_FAULT="conv") == ON_CPU
    assert world.run().outcome == GPU_OK
    assert world.gets() == ON_GPU


def test_a_failure_of_the_runtime_itself_is_not_blamed_on_the_library_path(world):
    run = world.run(LD_LIBRARY_PATH=another_cudnn(world.folder / "system"), STAND_IN_FAULT="conv")
    assert run.outcome == ("cpu", "cpu", "smoke_failed")
    assert "fails_with" not in world.state


@pytest.mark.parametrize("placement", ["overlay", "in-place"])
def test_a_cudnn_in_the_environments_lib_comes_before_ours(world, placement):
    lib = another_cudnn(world.venv / "lib")
    run = world.run("--placement", placement)
    assert run.outcome == GPU_OK
    assert run["warnings"] == []
    assert world.program(CUDNN).out == f"{lib / 'libcudnn.so.9'}\n"
    assert ("nvidia_cudnn_cu13" in world.server.fetched) == (placement == "in-place")
    assert world.gets() == ON_GPU
    (lib / "libcudnn_engines_precompiled.so.9").unlink()
    assert world.gets() == ON_CPU
    assert world.run("status", "--require-gpu").code == 3


@pytest.mark.parametrize("placement", ["overlay", "in-place"])
@pytest.mark.sampled(2)
def test_a_cudnn_that_comes_into_the_environments_lib_later_is_tested(world, placement):
    world.run("--placement", placement)
    lib = another_cudnn(world.venv / "lib", **{"libcudnn_engines_precompiled.so.9": b"bad engines"})
    assert world.run("--require-gpu").code == 3
    assert world.gets() == ON_CPU
    for path in lib.glob("libcudnn*"):
        path.unlink()
    assert world.run().outcome == GPU_OK


def test_an_empty_placeholder_is_no_library(world):
    world.ship()
    unzip_into(world.site, wheels.wheel(world.files, "nvidia-cuda-runtime-cu13", "0.0.0a0"))
    assert world.run().outcome == GPU_OK
    assert str(world.overlay) in world.program("import onnxruntime as o; print(o._library('libcudart'))").out


def test_an_image_with_their_bare_gpu_build_gets_the_libraries_without_a_test(world):
    world.ship()
    world.no_driver()
    unzip_into(world.site, *world.common, wheels.runtime(world.files, version="1.30.0"))
    runs = [world.run("--profile", "gpu", "--no-smoke") for _ in range(2)]
    assert [run["reason"]["code"] for run in runs] == ["smoke_skipped"] * 2
    assert not runs[1]["changed"]
    assert world.gets() == ("1.30.0", "CUDA", True)


def test_the_nvrtc_that_the_hook_loads_can_open_its_builtins(world):
    builtins = "libnvrtc-builtins.so.13.99"
    files = {f"nvidia/cu13/lib/{name}": wheels.shared_library(name, "13.99") for name in ("libnvrtc.so.13", builtins)}
    unzip_into(world.site, wheels.wheel(world.folder / "theirs", "nvidia-cuda-nvrtc", "13.99", files))
    assert world.run().outcome == GPU_OK
    by_name = world.program(f"import ctypes, onnxruntime; ctypes.CDLL({builtins!r})")
    assert by_name.code == 0, by_name.err
