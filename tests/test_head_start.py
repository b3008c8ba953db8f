"""The smoke test's child starts before the last wheel has arrived, and sees no file before all are verified."""

import sys
import time
from dataclasses import replace

import psutil
import pytest

import setup_tool
from setup_tool._plumbing.children import Child
from setup_tool.engine.head_start import HeadStart, is_near_its_end

from .kit.world import GPU_OK, finish, linux_only, wait_for

GB = 1_000_000_000


@pytest.mark.parametrize(
    ("received", "left", "seconds", "is_near"),
    [
        (0, GB, 0, False),
        (GB // 10, GB, 0.1, True),  # loopback
        (GB, GB // 2, 80, False),  # 100 Mbit/s, with 40 s to go
        (GB, GB // 50, 80, True),
    ],
)
def test_it_waits_through_a_long_download(received, left, seconds, is_near):
    assert is_near_its_end(received, left, seconds) is is_near


def test_what_an_earlier_run_left_does_not_count_as_speed(world, in_process):
    world.server.faults["nvidia_cudnn"] = ["cut", 404]
    assert world.run().error == "download_failed"
    events, starts = [], []
    setup_tool.ensure(**in_process, progress=events.append)
    first = next(event for event in events if event.kind == "download")
    assert first.done >= world.nvidia[-1].stat().st_size // 2

    head_start = HeadStart(lambda: starts.append("started"))
    head_start.follow(first)
    head_start.follow(first)
    assert starts == []
    head_start.follow(replace(first, done=first.total))
    assert starts == ["started"]


def smoke_child_of(process):
    for child in psutil.Process(process.pid).children():
        try:
            if "smoke" in child.cmdline():
                return child
        except psutil.Error:
            continue
    return None


@linux_only
@pytest.mark.parametrize("ending", ["arrives", "is tampered with", "is killed"])
def test_the_child_waits_for_the_last_wheel(world, ending):
    world.server.ranges = False
    world.server.faults["nvidia_cudnn"] = ["stall"]
    if ending == "is tampered with":
        world.server.faults["nvidia_cudnn"].append("tamper")
    log = world.folder / "log"
    process = world.start("--json", STAND_IN_LOG=log)
    child = wait_for(lambda: smoke_child_of(process))
    assert world.server.stalled.wait(60)
    wait_for(lambda: child.num_threads() > 1 and child.status() == psutil.STATUS_SLEEPING)  # in its own code, reading
    assert not any(str(world.folder) in mapped.path for mapped in child.memory_maps())
    if ending == "is killed":
        process.kill()
    world.server.closing.set()
    run = finish(process)

    if ending == "arrives":
        assert run.outcome == GPU_OK
        assert int(log.read_text().split()[0]) == child.pid
    else:
        assert not log.exists()
    if ending == "is tampered with":
        assert run.error == "hash_mismatch"
    wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


@linux_only
def test_a_child_that_dies_while_it_waits_decides_nothing(world):
    world.server.faults["nvidia_cudnn"] = ["stall"]
    process = world.start("--json")
    child = wait_for(lambda: smoke_child_of(process))
    child.kill()
    wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    world.server.closing.set()
    assert finish(process).outcome == GPU_OK


def test_the_wait_does_not_count_against_the_timeout(monkeypatch):
    child = Child([sys.executable, "-c", "print(len(input()))"], timeout=60, listens=True)
    clock = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 600)
    child.tell("x" * 200_000)
    assert child.wait().text.strip() == "200000"
