"""A real `watch` process."""

import json
import queue
import shutil
import signal
import sys
import threading
import venv
from contextlib import contextmanager

import psutil
import pytest

from .kit import wheels
from .kit.world import ENGINES, PATIENCE, TOOL, finish, linux_only, posix_only, wait_for

pytestmark = posix_only

IMPATIENT = """
from setup_tool.commands import watch
watch._SETTLE, watch._LONGEST_BETWEEN_PROBES = 0.05, 1.0
import setup_tool.__main__
"""


class Watch:
    def __init__(self, world):
        self.process = world.start("watch", "--json", "--interval", "0.1", command=[sys.executable, "-c", IMPATIENT])
        self.events = queue.Queue()
        self.reader = threading.Thread(target=lambda: [self.events.put(json.loads(x)) for x in self.process.stdout])
        self.reader.start()

    @contextmanager
    def paused(self):
        """So that it sees a change whole, however slowly that is made."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def next(self, *kinds):
        while (event := self.events.get(timeout=PATIENCE))["event"] not in kinds:
            pass
        return event

    def outcome(self):
        event = self.next("updated", "unchanged", "failed")
        return (
            event["error"]["code"] if "error" in event else (event["result"]["onnxruntime"], event["result"]["device"])
        )


@pytest.fixture
def watch(world):
    watch = Watch(world)
    with watch.process:
        try:
            assert watch.outcome() == ("1.32.0", "cuda")
            yield watch
        finally:
            watch.process.terminate()
            watch.reader.join()
    assert watch.process.returncode == 0


def test_it_follows_the_locks_the_driver_and_a_clobbered_runtime_and_survives_a_broken_lock(world, watch):
    assert world.run()["changed"] is False
    assert world.run("--retry-gpu").code == 0  # so it holds no lock while idle
    with watch.paused():
        world.refresh()
    assert watch.outcome() == ("1.33.0", "cuda")
    with watch.paused():
        world.add(world.cpu)
    assert watch.outcome() == ("1.33.0", "cuda")
    assert "onnxruntime" not in world.installed
    with watch.paused():
        (world.locks / "gpu.lock.txt").write_text("broken")
    assert watch.outcome() == "lock_invalid"
    with watch.paused():
        world.refresh("1.34.0")
    assert watch.next("updated")["result"]["onnxruntime"] == "1.34.0"
    with watch.paused():
        world.set_driver("12.8", "570.1")
    assert watch.outcome() == ("1.32.0", "cpu")


@linux_only
def test_it_waits_for_a_lock_that_is_being_written_and_for_another_installer(world, watch):
    text = wheels.lock_text([wheels.runtime(world.files, version="1.33.0"), *world.common, *world.nvidia])
    with (world.locks / "gpu.lock.txt").open("w") as lock:
        lock.write(text[: text.index("numpy")])  # a valid lock by itself
        lock.flush()
        assert f"pid {psutil.Process().pid}" in watch.next("waiting", "updated")["message"]
        lock.write(text[text.index("numpy") :])
    assert watch.outcome() == ("1.33.0", "cuda")

    world.server.faults["onnxruntime-"] = ["stall"]
    pip = world.start(
        "--python", world.python, "install", "onnxruntime", command=[sys.executable, "-m", "pip"], PIP_TIMEOUT=999
    )
    with pip:
        assert world.server.stalled.wait(PATIENCE)
        world.refresh("1.34.0")
        event = watch.next("waiting", "updated")
        pip.terminate()
        for child in psutil.process_iter(["cmdline"]):
            if world.python in (child.info["cmdline"] or ()) and "install" in child.info["cmdline"]:
                child.terminate()
    assert event["event"] == "waiting"
    assert watch.outcome() == ("1.34.0", "cuda")


@linux_only
def test_it_lives_on_when_the_disk_of_its_log_is_full(world):
    script = 'exec "$@" watch --json --interval 0.1 --profile cpu > /dev/full 2>&1'
    process = world.start("-c", script, "sh", *TOOL, command=["sh"])
    wait_for(lambda: (world.venv / ".imprint/profile.json").exists() or process.poll() is not None)
    process.terminate()
    assert finish(process).code == 0


def test_it_follows_the_saved_options_mends_an_overlay_and_waits_for_a_deleted_environment(world, watch):
    with watch.paused():
        (world.venv / ".imprint/profile.json").write_text('{"placement": "overlay"}')
    assert watch.next("updated")["result"]["placement"] == "overlay"
    (world.overlay / ENGINES).unlink()
    assert "Repaired nvidia-cudnn-cu13" in watch.next("updated")["message"]

    with watch.paused():
        shutil.rmtree(world.venv)
    assert watch.next("waiting", "updated", "failed")["event"] == "waiting"
    assert not world.venv.exists()
    with watch.paused():
        venv.create(world.venv, symlinks=True)
    assert watch.outcome() == ("1.32.0", "cuda")


def test_it_does_not_make_a_projects_environment(world):
    shutil.rmtree(world.venv)
    (world.folder / "uv.lock").touch()
    watch = Watch(world)
    with watch.process:
        event = watch.next("waiting", "updated", "failed")
        watch.process.terminate()
        watch.reader.join()
    assert event["event"] == "waiting"
    assert not world.venv.exists()


def test_an_environment_that_is_deleted_during_a_run_stays_deleted_and_gets_no_verdict(world):
    log = world.folder / "log"
    process = world.start("--json", "--data-dir", "state", STAND_IN_FAULT="hang", STAND_IN_LOG=log)
    smoke_test = psutil.Process(int(wait_for(lambda: log.exists() and log.read_text()).split()[0]))
    shutil.rmtree(world.venv)
    smoke_test.send_signal(signal.SIGSEGV)
    assert finish(process).error == "no_environment"
    assert not world.venv.exists()
    assert not (world.folder / "state/gpu_state.json").exists()


def test_it_backs_off_from_a_tug_of_war_and_names_the_cause(world, watch):
    embed = wheels.wheel(world.files, "fastembed", "1", requires=["onnxruntime"])
    for _ in range(3):
        with watch.paused():
            world.add(embed, world.cpu)
        watch.next("updated")
    assert "pip brings onnxruntime back for fastembed" in watch.next("backing_off")["message"]
