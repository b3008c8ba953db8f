"""Whatever happens, the environment ends with the runtime it had or a better one."""

import errno
import itertools
import json
import random
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

import setup_tool
from setup_tool.environment import journal

from .kit import saboteur, wheels
from .kit.saboteur import sabotage
from .kit.world import EXHAUSTIVE, ON_CPU, ON_GPU, PATIENCE, TOOL, finish, linux_only, posix_only, wait_for, with_mounts


def no_space():
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_full_disk_anywhere_in_a_run_is_undone(world, in_process):
    world.lock("gpu", world.gpu, world.nvidia[1], world.nvidia[4])
    setup_tool.ensure("cpu", **in_process)
    before = world.snapshot()
    for step in itertools.count(1, 3 if EXHAUSTIVE else 7):
        with sabotage(step, no_space, only="os.rename"):
            try:
                setup_tool.ensure("gpu", smoke=False, offline=True, wheelhouse=world.files, **in_process)
                break
            except setup_tool.SetupError as error:
                assert error.code == "disk_full"
        assert (world.snapshot(), world.litter()) == (before, []), f"at rename {step}"
    assert step > 40


def test_a_hook_that_is_to_go_serves_programs_until_the_swap_is_over(world, in_process, monkeypatch):
    world.run("--profile", "cpu")
    hook, swap, had_hook = world.site / "imprint_runtime.pth", journal.Transaction.swap, []

    def watched(*arguments):
        had_hook.append(hook.exists())
        return swap(*arguments)

    monkeypatch.setattr(journal.Transaction, "swap", watched)
    setup_tool.ensure("gpu", smoke=False, autoload=False, offline=True, wheelhouse=world.files, **in_process)
    assert (had_hook, hook.exists()) == ([True], False)


@pytest.mark.parametrize(
    ("start", "placement"),
    [("cpu", "in-place"), ("cpu", "overlay"), ("auto", "overlay")],
    ids=["in place", "overlay", "move"],
)
@pytest.mark.sampled(3)
def test_kill_9_at_seeded_points_is_always_recovered(world, start, placement):
    """Most points are in the last part of the run, where the environment changes."""
    world.run("--profile", start)
    template = shutil.copytree(world.venv, world.folder / "template", symlinks=True)
    arguments = ["--profile", "auto", "--placement", placement, "--offline", "--wheelhouse", world.files]

    def killed_at(point):
        shutil.rmtree(world.venv)
        shutil.rmtree(world.folder / "cache/unpacked-v1", ignore_errors=True)
        shutil.copytree(template, world.venv, symlinks=True)
        return world.text(point, *arguments, command=[sys.executable, saboteur.__file__])

    before, changes = world.snapshot(), int(killed_at(0).err.splitlines()[-1])
    after, chance = world.snapshot(), random.Random(7)
    for point in chance.sample(range(1, changes // 2), 2) + chance.sample(range(changes // 2, changes - 5), 6):
        assert killed_at(point).code not in (0, 1)
        if placement == "overlay":  # a program that starts now gets one runtime or the other, whole
            assert world.gets() in (ON_CPU, ON_GPU), point
        if point % 2:  # recovery alone, which the next run would otherwise paper over
            journal.recover(world.venv / ".imprint")
            assert world.snapshot() in (before, after), point
        else:
            assert world.run(*arguments).code == 0
            assert (world.snapshot(), world.litter(), world.gets()) == (after, [], ON_GPU), point


@pytest.mark.parametrize("share", [0.004, 0.3])
def test_a_kill_while_the_environment_is_being_created(world, share):
    shutil.rmtree(world.venv)
    killed = world.text(int(1000 * share) + 2, "--profile", "cpu", command=[sys.executable, saboteur.__file__])
    assert killed.code not in (0, 1)
    assert world.run("--profile", "cpu").code == 0
    assert world.text("-m", "pip", "check", command=[world.python]).code == 0


RECOVERING = """
import sys
before = set(sys.modules)
from setup_tool.environment.access import recovered
from setup_tool.options import Options
recovered(Options(), print)
print(*sorted({name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names))
"""
STARTING_AN_APPLICATION = "import sys, setup_tool.application.setting_up; print(*sys.modules)"


def test_recovery_needs_no_library_that_a_killed_swap_may_have_moved(world):
    swap = world.venv / ".imprint/swap-000000"
    swap.mkdir(parents=True)
    (swap / "journal.json").write_text('{"schema": 1, "swaps": []}')
    undid, imported = world.text("-c", RECOVERING, command=[sys.executable]).out.splitlines()
    assert "Undid" in undid
    assert [name for name in imported.split() if not name.startswith("_")] == ["filelock", "setup_tool"]
    imported = world.text("-c", STARTING_AN_APPLICATION, command=[sys.executable]).out.split()
    assert {"packaging", "pydantic"}.isdisjoint(imported), "an application's own packages are the ones that move"


def test_a_journal_of_schema_1_is_undone(world):
    swap = world.venv / ".imprint/swap-000000"
    swap.mkdir(parents=True)
    (swap / "backup").write_text("old")
    (world.venv / "file").write_text("new")
    backup, staged = (str(Path(".imprint/swap-000000", name)) for name in ("backup", "staged"))
    swaps = [{"displaced": [["file", backup]], "placed": [[staged, "file"]], "folders": []}]
    (swap / "journal.json").write_text(json.dumps({"schema": 2, "swaps": swaps}))
    assert world.run().error == "recovery_failed"
    assert "swap_unfinished" in world.run("doctor").findings
    (swap / "journal.json").write_text(json.dumps({"schema": 1, "swaps": swaps}))
    assert "Undid" in world.run().err
    assert (world.venv / "file").read_text() == "old"


@posix_only
@pytest.mark.parametrize(("number", "during"), [(signal.SIGINT, "download"), (signal.SIGTERM, "smoke test")])
def test_a_signal_undoes_the_run_and_leaves_no_child(world, number, during):
    world.run("--profile", "cpu")
    before, log = world.snapshot(), world.folder / "log"
    world.server.faults["onnxruntime_gpu"] = ["stall"] if during == "download" else []
    process = world.start("--profile", "gpu", "--json", STAND_IN_FAULT="hang", STAND_IN_LOG=log, PIP_TIMEOUT=600)
    wait_for(lambda: world.server.stalled.is_set() or log.exists())
    children = psutil.Process(process.pid).children()
    process.send_signal(number)
    run = finish(process)
    assert (run.code, run["error"]["code"]) == (130, "interrupted")
    assert (world.snapshot(), world.litter()) == (before, [])
    assert not any(child.is_running() for child in children)


def test_the_smoke_test_dies_with_its_parent(world):
    log = world.folder / "log"
    process = world.start(STAND_IN_FAULT="hang", STAND_IN_LOG=log)
    child = psutil.Process(int(wait_for(lambda: log.exists() and log.read_text()).split()[0]))
    next(each for each in child.parents() if "setup_tool" in each.cmdline()).kill()
    finish(process)
    wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def test_free_space_is_checked_before_downloading(world):
    world.lock(
        "cpu", world.cpu, wheels.wheel(world.files, "big", "1", {"big.bin": random.Random(0).randbytes(3 << 20)})
    )
    small = with_mounts(["-t", "tmpfs", "-o", "size=1m", "none", world.bin])
    run = world.run("--profile", "cpu", "--cache-dir", world.bin, command=small)
    assert run.error == "disk_full"
    assert f"3.2 MB in {world.bin}" in run["error"]["message"]
    assert world.server.downloads == []


def test_a_disk_that_really_fills_up(world):
    world.run("--profile", "cpu")
    world.lock("gpu", world.gpu, *world.nvidia, wheels.wheel(world.files, "zeros", "1", {"zeros": bytes(20 << 20)}))
    script = 'cp -a .venv small/env && "$@"; diff -r -x __pycache__ -x lock .venv small/env >&2 && echo same >&2'
    (world.folder / "small").mkdir()
    command = with_mounts(["-t", "tmpfs", "-o", "size=4m", "none", "small"], command=["sh", "-c", script, "sh", *TOOL])
    run = world.run("--profile", "gpu", "--venv", "small/env", command=command)
    assert run["error"]["code"] == "disk_full"
    assert run.err.endswith("same\n")


def test_eight_runs_at_once_leave_the_environment_right(world):
    shutil.rmtree(world.venv)
    runs = [finish(each) for each in [world.start("--json") for _ in range(8)]]
    assert [run.outcome for run in runs] == [("gpu", "cuda", "gpu_ok")] * 8
    assert sum(run["smoke_tested"] for run in runs) == 1
    runs = [finish(each) for each in [world.start("--profile", profile) for profile in ["cpu", "gpu"] * 4]]
    assert [run.code for run in runs] == [0] * 8
    assert len({"onnxruntime", "onnxruntime-gpu"} & set(world.installed)) == 1
    assert (world.run("update", "--repair")["changed"], world.litter()) == (False, [])


@posix_only
def test_a_run_says_that_it_waits(world):
    log = world.folder / "log"
    first = world.start(STAND_IN_FAULT="hang", STAND_IN_LOG=log)
    wait_for(log.exists)
    second = world.start()
    assert "Waiting for another imprint-setup" in second.stderr.readline()
    first.kill()
    finish(first)
    assert finish(second).code == 0


@linux_only
def test_processes_that_hold_the_old_runtime_are_named_and_left_running(world):
    world.run()
    library = world.site / "onnxruntime/capi/libonnxruntime.so"
    source = "import mmap, sys, time; f = open(sys.argv[1], 'r+b'); m = mmap.mmap(f.fileno(), 0); print()"
    holder = world.start("-uc", f"{source}; time.sleep({PATIENCE})", library, command=[world.python])
    holder.stdout.readline()
    assert f"(pid {holder.pid})" in world.run("--profile", "cpu").warnings
    assert holder.poll() is None
    holder.kill()
    finish(holder)


SIGNAL_IN_A_FINALIZER = """
import signal, time
from setup_tool._plumbing import signals

class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

signals.install()
try:
    Finalized()
    while True:
        time.sleep(0.01)
except signals.Terminated:
    print("stopped")
"""


def test_a_signal_that_arrives_in_a_finalizer_still_stops_the_run(world):
    run = world.text("-c", SIGNAL_IN_A_FINALIZER, command=[sys.executable])
    assert run.out == "stopped\n"
    assert run.err == ""
