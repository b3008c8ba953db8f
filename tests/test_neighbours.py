"""Other packages' requirements are never broken, and what is not ours stays."""

import shutil
import venv

import pytest

from .kit import wheels
from .kit.world import GPU_OK, posix_only



def needs(world, name, *requires):
    return wheels.wheel(world.files, name, "2.11", requires=requires)


def pytorch(world):
    toolkit = needs(
        world,
        "cuda-toolkit",
        "nvidia-cublas==13.7.*; extra == 'cublas'",
        "nvidia-cuda-runtime==13.1.*; extra == 'cudart'",
        "protobuf==1; extra == 'unused'",
    )
    return [
        *world.common,
        *wheels.nvidia(world.files, minor=1),
        toolkit,
        needs(world, "torch", "cuda-toolkit[cublas,cudart]"),
    ]


def test_beside_pytorch_only_the_runtime_is_downloaded(world):
    world.add(*pytorch(world))
    before = world.installed
    run = world.run()
    assert (run.outcome, world.server.fetched) == (GPU_OK, ["onnxruntime_gpu"])
    assert "torch 2.11 requires nvidia-" in run.warnings
    assert before.items() <= world.installed.items()
    world.pip("check")
    assert world.run()["smoke_tested"] is False

    held = world.state["ort_gpu_env"]["runtime"]
    world.pip("uninstall", "-y", "torch")
    assert world.run().outcome == GPU_OK
    assert world.installed["nvidia-cublas"] == "13.11"
    assert world.state["ort_gpu_env"]["runtime"] != held


@posix_only
def test_pytorch_in_a_base_environment_is_used_and_never_changed(world):
    world.add(*pytorch(world))
    base = world.venv.rename(world.folder / "base")
    venv.create(world.venv, symlinks=True)
    (world.site / "base.pth").write_text(
        f"import sys; sys.path.append({str(next(base.glob('lib/*/site-packages')))!a})\n"
    )
    assert world.run().outcome == GPU_OK
    assert not any("nvidia" in name for name in world.server.fetched)
    assert world.run()["changed"] is False


def test_a_damaged_library_of_pytorchs_is_reported_and_not_blamed_on_the_gpu(world):
    world.add(*pytorch(world))
    (world.site / "nvidia/cudnn/lib/libcudnn_engines_precompiled.so.9").unlink()
    run = world.run()
    assert run.outcome == ("cpu", "cpu", "conflict")
    assert "--force-reinstall --no-deps nvidia-cudnn-cu13==9.25.0" in run["reason"]["fix"]
    assert not world.state_file.exists()


@pytest.mark.parametrize("ours_first", [False, True])
def test_pytorch_for_cuda_12_is_a_conflict(world, ours_first):
    if ours_first:
        world.run()
    world.add(*wheels.nvidia(world.files, 12), needs(world, "torch", "nvidia-cudnn-cu12==9.29.0"))
    theirs = (world.site / "nvidia/cudnn/lib/libcudnn.so.9").read_bytes()
    run = world.run("--profile", "gpu")
    assert run.outcome == ("cpu", "cpu", "conflict")
    assert "torch" in run["reason"]["message"]
    assert (world.site / "nvidia/cudnn/lib/libcudnn.so.9").read_bytes() == theirs


def test_a_version_that_another_package_needs_is_held_if_the_runtime_accepts_it(world):
    world.add(wheels.wheel(world.files, "protobuf", "5.0"), needs(world, "app", "protobuf<6; python_version > '3'"))
    run = world.run()
    assert (run.outcome, world.installed["protobuf"]) == (GPU_OK, "5.0")
    assert "app 2.11 requires protobuf<6" in run.warnings


def test_a_version_that_no_build_accepts_changes_nothing(world):
    world.add(wheels.wheel(world.files, "protobuf", "3.0"), needs(world, "app", "protobuf<4"))
    before = world.snapshot()
    assert world.run().error == "conflict"
    assert world.snapshot() == before


def test_a_version_that_nothing_needs_follows_the_lock(world):
    world.add(wheels.wheel(world.files, "protobuf", "5.0"), needs(world, "app", "protobuf<6; python_version < '3'"))
    world.run()
    assert world.installed["protobuf"] == "7.0"


def test_a_package_that_pins_the_runtime_keeps_it(world):
    world.add(wheels.runtime(world.files, "onnxruntime", "1.20.0"), needs(world, "app", "onnxruntime<1.21"))
    run = world.run()
    assert (run.outcome, run["onnxruntime"]) == (("cpu", "cpu", "conflict"), "1.20.0")


def test_a_package_that_needs_the_gpu_build_keeps_it(world):
    world.run()
    world.add(needs(world, "fastembed-gpu", "onnxruntime-gpu"))
    run = world.run("--profile", "cpu")
    assert run.outcome == ("gpu", "cpu", "profile_cpu")
    assert "fastembed-gpu" in run.warnings


def test_another_vendors_build_is_replaced_only_on_request(world):
    world.add(
        wheels.runtime(world.files, "onnxruntime-openvino"), wheels.wheel(world.files, "onnxruntime-extensions", "1")
    )
    before = world.snapshot()
    assert world.run().error == "other_vendor"
    assert world.snapshot() == before
    assert world.run("--replace").outcome == GPU_OK
    assert [name for name in sorted(world.installed) if "onnx" in name] == ["onnxruntime-extensions", "onnxruntime-gpu"]


@pytest.mark.parametrize("owner", ["conda", "debian"])
def test_what_conda_or_the_system_owns_is_never_replaced(world, owner):
    world.add(wheels.numpy(world.files, "2.0.0"), wheels.runtime(world.files, "onnxruntime", "1.30.0"))
    for path in world.site.glob("*/INSTALLER"):
        path.write_text(owner)
    assert world.run("--replace").outcome == ("cpu", "cpu", "conflict")
    assert (world.installed["numpy"], world.installed["onnxruntime"]) == ("2.0.0", "1.30.0")
    for path in world.site.glob("onnxruntime*"):
        shutil.rmtree(path)
    assert (world.run().outcome, world.installed["numpy"]) == (GPU_OK, "2.0.0")
