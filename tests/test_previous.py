"""A GPU runtime that works is not given up for one that does not."""

import pytest

from .kit import wheels
from .kit.desk import unzip_into

KEPT = ("gpu", "cuda", "kept_previous")


@pytest.fixture
def cuda_12(world):
    """A runtime for the older CUDA, as a user installs it."""
    runtime = wheels.runtime(world.files, version="1.26.0", cuda=12)
    unzip_into(world.site, *world.common, runtime, *wheels.nvidia(world.files, 12))


@pytest.mark.parametrize("profile", ["auto", "gpu"])
@pytest.mark.sampled(2)
def test_a_bad_lock_is_rolled_back(world, profile):
    world.run("--profile", profile)
    before, key = world.snapshot(), world.state["ort_gpu_env"]
    world.refresh(fault="conv")
    run = world.run("update", "--require-gpu")
    assert (run.code, run.outcome, run["changed"], run["onnxruntime"]) == (0, KEPT, False, "1.32.0")
    assert (world.snapshot(), world.state["ort_gpu"], world.state["ort_gpu_env"]) == (before, "ok", key)

    state = world.state_file.read_bytes()
    again = world.run("update")
    assert (again.outcome, again["smoke_tested"]) == (KEPT, profile == "gpu")
    assert profile == "gpu" or world.state_file.read_bytes() == state
    status = world.run("status")
    assert (status.outcome, status["applies"], status["up_to_date"]) == (KEPT, True, True)

    world.refresh("1.34.0")
    assert world.run("update")["onnxruntime"] == "1.34.0"


def test_a_rebuilt_wheel_of_the_same_version_is_another_runtime(world):
    world.run()
    world.refresh("1.32.0", fault="abort")
    assert [world.run().outcome for _ in range(2)] == [KEPT, KEPT]


def test_the_users_cuda_12_runtime_stays_on_an_old_driver(world, cuda_12):
    world.set_driver("12.8", "570.1")
    assert "would be tested first" in world.run("--dry-run").warnings
    first, second = world.run(), world.run()
    assert (first.outcome, first["smoke_tested"], first["onnxruntime"]) == (KEPT, True, "1.26.0")
    assert (second.outcome, second["smoke_tested"], second["changed"]) == (KEPT, False, False)
    assert world.run("--dry-run").outcome == KEPT
    assert world.server.downloads == []

    world.set_driver()
    assert world.run().outcome == ("gpu", "cuda", "gpu_ok")
    assert ("nvidia-cudnn-cu12" in world.installed, "nvidia_cudnn_cu13" in world.server.fetched) == (True, False)


def test_the_users_runtime_is_put_back_with_its_cudnn(world, cuda_12):
    before = world.snapshot()
    world.refresh(fault="209")
    assert world.run().outcome == KEPT
    assert {path: content for path, content in world.snapshot().items() if "imprint" not in path} == before


def test_a_busy_gpu_is_no_reason_to_remove_it(world, cuda_12):
    world.set_driver("12.8", "570.1")
    assert world.run(STAND_IN_FAULT="46").outcome == ("gpu", "cpu", "smoke_inconclusive")
    assert world.installed["onnxruntime-gpu"] == "1.26.0"


def test_a_previous_runtime_that_is_broken_too_goes(world, cuda_12):
    assert world.run(STAND_IN_FAULT="209").outcome == ("cpu", "cpu", "smoke_failed")
    assert world.run(STAND_IN_FAULT="209")["smoke_tested"] is False
