"""Through any history, the dry run foretells the real run, and a repeated reply is the one that a full run gives."""

import random
import shutil
import sys

import pytest

import setup_tool
from setup_tool.install.memo import FOLDER, Memo

from .kit import wheels
from .kit.world import ENGINES, GTX, let_the_clock_tick, linux_only


def in_every_copy(world, path, act):
    for file in world.venv.rglob(path):
        act(file)


def happenings(world):
    """Each changes something that a run reads, and can return options for the next one."""
    return [
        lambda: world.set_driver("12.8", "570.1"),
        lambda: world.set_driver(),
        lambda: world.set_driver(gpus=[GTX]),
        lambda: world.set_driver(says="Failed to initialize NVML: Insufficient Permissions"),
        lambda: world.refresh(f"1.{random.randint(33, 99)}.0"),
        lambda: world.add(world.cpu),
        lambda: world.add(wheels.nvidia(world.files, 12)[-1]),
        lambda: in_every_copy(world, ENGINES, lambda file: file.write_bytes(bytes(file.stat().st_size))),
        lambda: in_every_copy(world, "imprint_autoload.py", lambda file: file.unlink()),
        lambda: world.state_file.unlink(missing_ok=True),
        lambda: (world.venv / ".imprint/profile.json").write_text('{"profile": "cpu"}') and None,
        lambda: {"profile": "auto", "placement": "overlay"},
        lambda: {"profile": "auto", "placement": "in-place"},
        lambda: {"fallback": "cuda12"},
        lambda: {"without": "cufft"},
        lambda: {"smoke": False},
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sampled(3)
def test_through_a_seeded_history(world, in_process, seed):
    random.seed(seed)
    world.fallbacks()
    setup_tool.ensure(**in_process)
    events = happenings(world)
    random.shuffle(events)
    repeated = 0
    for event in events[:10]:
        options = event() or {}
        planned = setup_tool.ensure(dry_run=True, **options, **in_process)
        done = setup_tool.ensure(**options, **in_process)
        for field in ("changes", "backend", "placement", "runtime", "onnxruntime", "pip_shows"):
            assert getattr(planned, field) == getattr(done, field), field
        assert planned.would_download_bytes <= done.downloaded_bytes
        assert done.smoke_tested == (planned.reason.code == "smoke_pending")

        # The reply that was kept before this event must not come back, and the one that is kept now must be right.
        first = setup_tool.ensure(**in_process)
        shutil.rmtree(world.folder / "cache" / FOLDER, ignore_errors=True)
        let_the_clock_tick()
        full = setup_tool.ensure(**in_process)
        repeated += (world.folder / "cache" / FOLDER).exists()
        assert (full.changed, setup_tool.ensure(**in_process)) == (False, full)
        assert first == full or first.changed or first.smoke_tested
    assert repeated == 10


@linux_only
def test_a_missing_driver_library_is_looked_for_again_only_while_a_driver_answers(world):
    world.no_driver()
    world.set_driver()
    world.env["STAND_IN_FAULT"] = "libcuda.so.1"

    def reason():
        let_the_clock_tick()
        return world.run().outcome[2]

    assert [reason(), reason(), reason()] == ["smoke_failed", "verdict_broken", "verdict_broken"]
    assert not (world.folder / "cache" / FOLDER).exists()
    world.no_driver()
    assert [reason(), reason()] == ["no_gpu", "no_gpu"]
    assert (world.folder / "cache" / FOLDER).exists()


def test_a_repeated_reply_needs_only_the_standard_library(world):
    world.run()
    for arguments in ([], ["status", "--json"], ["--require-gpu", "-q"]):
        let_the_clock_tick()
        full = world.text(*arguments)
        again = world.text(*arguments, command=[sys.executable, "-X", "importtime", "-m", "setup_tool"])
        imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in again.err.splitlines()}
        assert (again.code, again.out) == (full.code, full.out)
        assert not imported & {"click", "pydantic", "packaging", "filelock", "psutil", "requests"}
    for path in (world.folder / "cache" / FOLDER).iterdir():
        path.write_bytes(path.read_bytes().replace(b"RTX", b"GTX"))
    assert "RTX" in world.text().out


def keep_a_reply(world):
    let_the_clock_tick()
    run = world.run("status")
    assert list((world.folder / "cache" / FOLDER).iterdir())
    return run


def test_a_kept_reply_does_not_hold_under_other_cuda_variables(world, in_process, monkeypatch):
    world.run()
    keep_a_reply(world)
    assert Memo(["status", "--json"], world.folder / "cache").recall()
    monkeypatch.setenv("CUDA_FORCE_PTX_JIT", "1")  # which the driver's answer does not show
    assert Memo(["status", "--json"], world.folder / "cache").recall() is None


def test_a_kept_reply_does_not_hold_once_a_project_owns_the_environment(world):
    world.run("--profile", "cpu")
    assert keep_a_reply(world)["placement"] == "in-place"
    assert world.run()["placement"] == world.run()["placement"] == "in-place"
    (world.folder / "uv.lock").write_text('[[package]]\nname = "onnxruntime"\n')
    assert world.run()["placement"] == "overlay"


@linux_only
def test_no_reply_is_kept_if_a_file_changed_during_the_run(world):
    world.run()
    armed, profile = world.folder / "armed", world.venv / ".imprint/profile.json"
    # The driver is asked once the saved profile has been read.
    change = f"""[ -e "{armed}" ] && rm "{armed}" && echo '{{"profile": "cpu"}}' > "{profile}"\n"""
    world.set_smi(change + (world.bin / "nvidia-smi").read_text())
    armed.touch()
    let_the_clock_tick()
    assert world.run("status")["profile"] == "auto"
    assert world.run("status")["profile"] == "cpu"


@pytest.mark.parametrize("placement", ["in-place", "overlay"])
def test_nothing_that_is_stored_depends_on_the_hash_seed(world, placement):
    """The other tests' runs share one."""
    world.run("--placement", placement, PYTHONHASHSEED=1)
    records = {path: path.read_text() for path in world.venv.glob(".imprint/*.json")}
    for seed in (2, 3):
        assert world.run(PYTHONHASHSEED=seed)["smoke_tested"] is False
        assert {path: path.read_text() for path in records} == records
