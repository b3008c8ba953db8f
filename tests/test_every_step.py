"""At every file operation of a change, a program gets one whole runtime. After a stop there, the next run is right.

A kill is tried at a seeded third of the operations, and with EXHAUSTIVE=1 at all of them. Real signals come at a few,
and with EVERY_STEP=1 at all of them.
"""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from setup_tool.environment import journal, overlays

from .kit import steps, wheels
from .kit.world import DEFINE_CONVOLVE, ENGINES, EXHAUSTIVE, ON_CPU, ON_GPU, PROVEN, linux_only, snapshot

pytestmark = linux_only

EVERY_STEP = bool(os.environ.get("EVERY_STEP"))
UNREAD = re.compile(r"\.dist-info/(?!RECORD)")  # by the hook, so a program is not started again for a change there
STEPS = [sys.executable, steps.__file__]
BOTH_WAYS = f'{DEFINE_CONVOLVE}print(json.dumps([convolve(["CUDAExecutionProvider"]), convolve({PROVEN})]))'
NAMING_CUDA = f'{DEFINE_CONVOLVE}print(json.dumps([convolve(["CUDAExecutionProvider"])]))'
UPGRADED = ("1.33.0", "CUDA", True)


@dataclass
class Change:
    start: str  # the placement
    arguments: list[str]
    ends_on: tuple = ON_GPU
    is_overwritten: bool = False


CHANGES = {
    "to an overlay": Change("in-place", ["--placement", "overlay"]),
    "into place": Change("overlay", ["--placement", "in-place"]),
    "repair in place": Change("in-place", ["--placement", "in-place"], is_overwritten=True),
    "repair by an overlay": Change("in-place", ["--placement", "auto"], is_overwritten=True),
    "upgrade in place": Change("in-place", [], UPGRADED),
    "uninstall in place": Change("in-place", ["uninstall"], ON_CPU),
    "uninstall an overlay": Change("overlay", ["uninstall"], ON_CPU),
}


@pytest.fixture(params=CHANGES)
def change(request, world):
    change = CHANGES[request.param]
    world.env |= {"IMPRINT_OFFLINE": "1", "IMPRINT_WHEELHOUSE": str(world.files)}
    libraries = [world.nvidia[1], world.nvidia[4]]
    world.lock("gpu", world.gpu, *libraries)
    world.ship()
    assert world.run("--placement", change.start).code == 0
    if change.is_overwritten:
        world.add(world.cpu, wheels.wheel(world.files, "fastembed", "1", requires=["onnxruntime"]))
    if change.ends_on == UPGRADED:
        newer = wheels.nvidia(world.files, minor=6)
        world.lock("gpu", wheels.runtime(world.files, version="1.33.0"), newer[1], newer[4])
    return change


def assert_a_program_works(world, change, venv, moment):
    source = NAMING_CUDA if "uninstall" in change.arguments else BOTH_WAYS
    run = world.text("-B", "-c", source, command=[venv / "bin/python"])
    assert run.code == 0, (moment, run.err)
    assert "imprint-setup" not in run.err, moment
    for got in json.loads(run.out):
        assert tuple(got) in (ON_GPU, change.ends_on), moment


def pointer_of(venv):
    pointer = venv / ".imprint/runtime.json"
    return json.loads(pointer.read_text()) if pointer.exists() else {}


def what_a_program_reads(venv):
    pointer = pointer_of(venv)
    folders = [venv / "lib", *(venv / ".imprint" / pointer[key] for key in ("overlay", "spare") if pointer.get(key))]
    verdicts = [path.read_text() for path in venv.glob(".imprint/gpu_state.json")]
    files = [file for folder in folders for file in sorted(snapshot(folder).items())]
    if not EVERY_STEP:
        files = [(path, content) for path, content in files if content and not UNREAD.search(path)]
    return repr([pointer, verdicts, files])


def records_and_overlays(venv):
    home = venv / ".imprint"
    names = ("runtime.json", "environment.json", "profile.json", "gpu_state.json")
    return {name: (home / name).read_text() for name in names}, sorted(os.listdir(home / "overlays"))


def test_a_kill_at_every_operation(world, change):
    before, copies = world.snapshot(), world.folder / "copies"
    copies.mkdir()
    assert (
        world.text(world.venv, "copy" if EXHAUSTIVE else "sample", copies, *change.arguments, command=STEPS).code == 0
    )
    after, seen = world.snapshot(), set()
    for copy in sorted(copies.iterdir()):
        state = what_a_program_reads(copy)
        if state not in seen:
            assert_a_program_works(world, change, copy, copy.name)
        seen.add(state)
        journal.recover(copy / ".imprint")
        assert snapshot(copy) in (before, after), copy.name
        assert not pointer_of(copy).get("swap"), copy.name
    assert len(seen) > (10 if EXHAUSTIVE else 3)


@pytest.mark.parametrize("signal", ["SIGINT", "SIGKILL"])
@pytest.mark.sampled(3)
def test_a_real_signal(world, change, signal):
    template = world.folder / "template"
    shutil.copytree(world.venv, template, symlinks=True)
    before, records = world.snapshot(), records_and_overlays(world.venv)

    def stopped_at(operation):
        shutil.rmtree(world.venv)
        shutil.copytree(template, world.venv, symlinks=True)
        return world.text(world.venv, signal, operation, *change.arguments, command=STEPS)

    count = int(stopped_at(0).err.splitlines()[-1])
    after, overlays_after = world.snapshot(), list(world.venv.glob(".imprint/overlays/*"))
    operations = random.Random(f"{change} {signal}").sample(range(count // 3, count), 1)
    for operation in range(1, count + 1) if EVERY_STEP else operations:
        run = stopped_at(operation)
        assert_a_program_works(world, change, world.venv, operation)
        if run.code == 130:
            assert world.snapshot() == before, operation
            assert records_and_overlays(world.venv) == records, operation
            assert world.litter() == [], operation
            continue
        if signal == "SIGKILL":
            run = world.text(*change.arguments)
        assert run.code == 0, (operation, run.err)
        assert world.snapshot() == after, operation
        assert world.litter() == [], operation
        assert len(list(world.venv.glob(".imprint/overlays/*"))) == len(overlays_after), operation
        assert (world.venv / ".imprint").exists() == ("uninstall" not in change.arguments), operation
        assert world.gets() == change.ends_on, operation


def test_a_change_waits_for_a_program_that_went_by_the_old_pointer(world, monkeypatch):
    world.run("--placement", "in-place")
    command = [world.python, "-uc", "import onnxruntime; print(); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as program:
        program.stdout.readline()
        clock = SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: program.communicate(b"\n"))
        monkeypatch.setattr(overlays, "time", clock)
        with overlays.then_waiting_for_readers(world.venv / ".imprint/runtime.json"):
            assert program.poll() is None
        assert program.poll() == 0


def test_a_program_loads_no_library_that_is_about_to_leave(world):
    world.run("--placement", "in-place")
    assert world.text(world.site / "nvidia", "SIGKILL", 1, "--placement", "overlay", command=STEPS).code == -9
    assert (world.site / ENGINES).exists()
    assert ".imprint" in world.program("import onnxruntime; print(onnxruntime._library('libcudnn.so'))").out


def test_a_program_keeps_the_temporary_overlay_that_it_imported_until_it_ends(world):
    world.run("--profile", "cpu")
    killer = [*STEPS, world.site / "nvidia", "SIGKILL", "3"]
    assert world.text("--profile", "auto", command=killer).code == -9
    command = [world.python, "-uc", f"{DEFINE_CONVOLVE}print(); input(); print(json.dumps(convolve({PROVEN})))"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as program:
        program.stdout.readline()
        assert world.run("--profile", "cpu").code == 0
        assert tuple(json.loads(program.communicate(b"\n")[0])) == ON_GPU
    assert world.run()["changed"] is False
    assert world.litter() == []


@pytest.mark.parametrize("arguments", [["--profile", "cpu"], ["uninstall"], ["clean"]])
def test_a_command_that_can_no_longer_undo_finishes_despite_ctrl_c(world, arguments):
    world.run("--placement", "overlay")
    world.run("--profile", "cpu" if arguments == ["clean"] else "auto")
    too_late = world.venv / ".imprint" / (".profile.json" if "--profile" in arguments else "overlays")
    run = world.text(too_late, "SIGINT", 1, *arguments, command=STEPS)
    assert int(run.err.splitlines()[-1]) >= 1
    assert run.code == 0
