"""Other packages' requirements are never broken, and what is not ours stays."""

import venv

from .kit import wheels
from .kit.desk import unzip_into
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
    unzip_into(world.site, *pytorch(world))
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
    unzip_into(world.site, *pytorch(world))
    base = world.venv.rename(world.folder / "base")
    venv.create(world.venv, symlinks=True)
    (world.site / "base.pth").write_text(
        f"import sys; sys.path.append({str(next(base.glob('lib/*/site-packages')))!a})\n"
    )
    assert world.run().outcome == GPU_OK
    assert not any("nvidia" in name for name in world.server.fetched)
    assert world.run()["changed"] is False


def test_a_damaged_library_of_pytorchs_is_reported_and_not_blamed_on_the_gpu(world):
    unzip_into(world.site, *pytorch(world))
    (world.site / "nvidia/cudnn/lib/libcudnn_engines_precompiled.so.9").unlink()
    run = world.run()
    assert run.outcome == ("cpu", "cpu", "conflict")
    assert "--force-reinstall --no-deps nvidia-cudnn-cu13==9.25.0" in run["reason"]["fix"]
    assert not world.state_file.exists()


def test_in_place_the_cudnn_that_pytorch_for_cuda_12_wrote_over_ours_stays_and_serves(world):
    world.run()
    world.add(*wheels.nvidia(world.files, 12), needs(world, "torch", "nvidia-cudnn-cu12==9.29.0"))
    theirs = (world.site / "nvidia/cudnn/lib/libcudnn.so.9").read_bytes()
    run = world.run("--profile", "gpu")
    assert (run.outcome, "torch" in run.warnings, "nvidia-cudnn-cu13" in world.installed) == (GPU_OK, True, False)
    assert (world.site / "nvidia/cudnn/lib/libcudnn.so.9").read_bytes() == theirs


def test_a_requirement_of_the_runtime_that_a_neighbour_rules_out_is_a_warning(world):
    unzip_into(world.site, wheels.wheel(world.files, "protobuf", "3.0"), needs(world, "app", "protobuf<4"))
    run = world.run()
    assert (run.outcome, world.installed["protobuf"]) == (GPU_OK, "3.0")
    assert "asks for protobuf>=4, but app 2.11 requires protobuf<4" in run.warnings

    world.lock("gpu", world.gpu, *world.nvidia, needs(world, "strict", "protobuf>=4"))
    before = world.snapshot()
    assert (world.run().error, world.snapshot()) == ("conflict", before)


def test_another_vendors_build_is_replaced_only_on_request(world):
    unzip_into(
        world.site,
        wheels.runtime(world.files, "onnxruntime-openvino"),
        wheels.wheel(world.files, "onnxruntime-extensions", "1"),
    )
    before = world.snapshot()
    assert world.run().error == "other_vendor"
    assert world.snapshot() == before
    assert world.run("--replace").outcome == GPU_OK
    assert [name for name in sorted(world.installed) if "onnx" in name] == ["onnxruntime-extensions", "onnxruntime-gpu"]
