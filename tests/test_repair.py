"""Every run notices damage, and repairs it before blaming the GPU."""

import pytest

from .kit import wheels
from .kit.world import GPU_OK

ENGINES = "nvidia/cudnn/lib/libcudnn_engines_precompiled.so.9"

DAMAGE = {
    "hollow": lambda world: (world.add(world.cpu), world.pip("uninstall", "-y", "onnxruntime")),
    "missing": lambda world: (world.site / ENGINES).unlink(),
    "no record": lambda world: next(world.site.glob("nvidia_cublas*/RECORD")).unlink(),
    "truncated": lambda world: (world.site / "protobuf_module.py").write_text(""),
    "two versions": lambda world: (
        (world.site / "protobuf-8.0.dist-info").mkdir() or (world.site / "protobuf-8.0.dist-info/METADATA").touch()
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.sampled(2)
def test_damage_is_repaired_from_the_cache(world, kind):
    world.run()
    healthy = world.snapshot()
    DAMAGE[kind](world)
    run = world.run("--offline")
    assert (run.outcome, run["changed"]) == (GPU_OK, True)
    assert world.snapshot() == healthy


def test_the_package_that_brings_the_cpu_build_back_is_named(world):
    world.run()
    world.add(wheels.wheel(world.files, "fastembed", "1", requires=["onnxruntime>=1.17"]), world.cpu)
    run = world.run()
    assert run.outcome == GPU_OK
    assert "fastembed" in run.warnings
    assert "--placement overlay" in run.warnings


def test_clean_frees_only_our_unused_nvidia_wheels_and_the_cache(world):
    world.run()
    assert world.run("clean", "--dry-run")["removed"] == []
    world.run("--profile", "cpu")
    theirs = wheels.nvidia(world.files, 12)[-1]
    world.add(wheels.wheel(world.files, "app", "1", requires=["nvidia-cufft"]), theirs)
    (world.folder / "cache/not ours").touch()
    cached = sum(path.stat().st_size for path in (world.folder / "cache").rglob("*.whl"))
    before = world.snapshot()
    planned = world.run("clean", "--dry-run")
    assert world.snapshot() == before
    run = world.run("clean")
    assert run["removed"] == [
        "nvidia-cublas 13.11",
        "nvidia-cuda-runtime 13.5",
        "nvidia-cudnn-cu13 9.29.0",
        "onnxruntime-gpu 1.32.0",
    ]
    assert planned["freed_bytes"] == run["freed_bytes"] > run["cache_bytes"] == cached
    assert (world.site / ENGINES).exists()  # the CUDA 12 wheel has it too
    assert (world.folder / "cache/not ours").exists()
    assert world.run("clean")["freed_bytes"] == 0
