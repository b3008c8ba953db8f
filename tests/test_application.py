"""`enable_gpu()` at an application's start."""

import json
import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from .kit import projects, wheels
from .kit.manual import blocks
from .kit.models import EMBEDDING, save
from .kit.projects import tool, write_project
from .kit.world import (
    CONV,
    DEFINE_CONVOLVE,
    ROOT,
    checked_out,
    let_the_clock_tick,
    linux_only,
    read_only,
    snapshot,
    wait_for,
    with_mounts,
)
from .test_self_tuning import tuners
from .test_tune import APP, CPU, CUDA
from .test_tune import START as PROGRAM

pytestmark = [linux_only, pytest.mark.network]

ON_CUDA, ON_CPU = "CUDAExecutionProvider 9.0", "CPUExecutionProvider 9.0"
OF_THE_CPU_LOCK = ("onnxruntime-", "numpy-", "protobuf-", "imprint_setup-")

START = """
import json, sys, setup_tool
asked = []
def consent(size):
    asked.append(size)
    return {answer}
{before}
result = setup_tool.enable_gpu(consent, {arguments})
reply = {{"device": result.device, "code": result.reason.code, "fix": result.reason.fix, "asked": asked}}
reply |= {{"restart_needed": result.restart_needed, "is_light": "pydantic" not in sys.modules}}
assert isinstance(result, setup_tool.Result) and result.to_dict()["restart_needed"] == result.restart_needed
"""
FINISH = 'print(json.dumps(reply | {"provider": convolve(["CUDAExecutionProvider", "CPUExecutionProvider"])[1]}))'


@pytest.fixture
def with_onnx(world):
    """It has to come before `tool_wheel`."""
    world.add_graph_tools()


@pytest.fixture
def tool_wheel(world, bundle):
    """The tool with the stand-in locks as its shipped ones, on the world's index with its real dependencies."""
    projects.prepare(world)
    del world.env["PYTHONPATH"]
    world.env["UV_CACHE_DIR"] = str(bundle.with_name("uv"))
    world.env["PYTHONPYCACHEPREFIX"] = str(bundle.with_name("bytecode"))
    for path in bundle.glob("*.whl"):
        if not path.name.startswith(OF_THE_CPU_LOCK):
            (world.files / path.name.lower()).symlink_to(path)
    return wheels.with_locks(next(bundle.glob("imprint_setup-*.whl")), world.locks, world.files)


@pytest.fixture
def example(world, tool_wheel):
    """The folder of the manual's application. The current folder has a model, and its inputs."""
    pyproject, source, _ = blocks(ROOT / "docs/applications.md", "toml", "python")
    folder = world.folder / "example"
    (folder / "src/run_model").mkdir(parents=True)
    (folder / "src/run_model/__init__.py").write_text(source)
    (folder / "pyproject.toml").write_text(pyproject.replace("file:///path/to/imprint-setup", tool_wheel.as_uri()))
    (world.folder / "model.onnx").write_bytes(CONV)
    np.savez(world.folder / "inputs.npz", **dict.fromkeys("xw", np.ones((1, 1, 3, 3), "f")))
    return folder


@pytest.fixture
def start(world, tool_wheel):
    """Starts an application that has its own `consent`, and returns what it saw."""
    tool(world, "uv", "venv")
    tool(world, "uv", "pip", "install", "--python", world.python, "onnxruntime==1.30.0", tool_wheel)

    def start(answer=True, before="", arguments="", command=(world.python,), **options):
        source = START.format(answer=answer, before=before, arguments=arguments) + DEFINE_CONVOLVE + FINISH
        run = world.text("-c", source, command=command, **options)
        assert run.code == 0, run.err
        return run

    return start


def on_a_terminal(world, typed):
    """What the example shows to a user who types this."""
    ours, theirs = os.openpty()
    command, shown = [world.bin / "run-model", "model.onnx", "inputs.npz"], b""
    with subprocess.Popen(command, cwd=world.folder, env=world.env, stdin=theirs, stdout=theirs, stderr=theirs):
        os.close(theirs)
        os.write(ours, typed.encode())
        with open(ours, "rb", buffering=0) as screen, suppress(OSError):  # Linux ends a terminal with EIO
            while block := screen.read(4096):
                shown += block
    return shown.decode()


def gpu_downloads(world):
    return [name for name in world.server.fetched if name.startswith(("nvidia", "onnxruntime_gpu"))]


def test_the_manuals_application_remembers_a_no_and_after_a_yes_has_cuda_in_the_same_start(world, example):
    tool(world, "uv", "tool", "install", example)
    declined = on_a_terminal(world, "n\n")
    assert "[Y/n]" in declined
    assert ON_CPU in declined

    tool(world, "uv", "tool", "install", "--reinstall", example)
    remembered = on_a_terminal(world, "y\n")
    assert "[Y/n]" not in remembered
    assert gpu_downloads(world) == []

    Path(re.search(r"delete (.+) and start", remembered)[1]).unlink()
    agreed = on_a_terminal(world, "\n")
    assert re.search(r"Download \d.*B for that", agreed)
    assert ON_CUDA in agreed
    assert on_a_terminal(world, "").splitlines()[1:] == [ON_CUDA]  # after the stand-in's own line


def test_an_environment_that_is_thrown_away_on_another_disk_gets_links(world, example):
    """uv's `--no-cache` makes it in the temporary folder."""
    temporary = world.folder / "tmp"
    temporary.mkdir()
    uvx = [str(world.bin / "uv"), "tool", "run", "--no-cache", "--from", str(example)]
    source = "import run_model; run_model.main(); import os, onnxruntime as o; print(os.path.islink({}))"
    library = "os.path.dirname(o.__file__) + '/../nvidia/cudnn/lib/libcudnn.so.9'"
    command = with_mounts(["-t", "tmpfs", "x", temporary], command=[*uvx, "python", "-c", source.format(library)])
    for _ in range(2):
        world.server.downloads.clear()
        run = world.text("model.onnx", "inputs.npz", command=command, TMPDIR=temporary)
        assert run.out == f"{ON_CUDA}\nTrue\n", run.err
    assert gpu_downloads(world) == []


def test_it_takes_nothing_from_the_current_folder_and_an_idle_start_is_light(world, start):
    elsewhere = world.folder / "downloads"
    write_project(elsewhere, '[tool.imprint-setup]\nprofile = "cpu"\n')
    (elsewhere / "locks").mkdir()
    for name in ("cpu", "gpu"):
        (elsewhere / f"locks/{name}.lock.txt").write_text("not a lock")
    before = snapshot(elsewhere)
    first = start(arguments='without="cufft"', cwd=elsewhere, IMPRINT_LOCKS=elsewhere / "locks")
    assert first["provider"] == "CUDA"
    assert first["asked"] == [sum(path.stat().st_size for path in [world.gpu, *world.nvidia[:2], world.nvidia[4]])]
    assert not first["restart_needed"]
    assert snapshot(elsewhere) == before

    let_the_clock_tick()
    start(arguments='without="cufft"')
    idle = start(arguments='without="cufft"', cwd=elsewhere)
    assert idle["provider"] == "CUDA"
    assert idle["is_light"]
    assert idle["asked"] == []


def test_from_a_no_to_a_late_start_and_a_failed_one(world, start, shared):
    """One installation serves them all, since making it takes longest."""
    earlier = shutil.copytree(checked_out("0.3.0", shared), world.folder / "earlier")
    shutil.copytree(world.locks, earlier / "locks", dirs_exist_ok=True)
    script = world.folder / "upgraded.py"
    script.write_text("import setup_tool; print(setup_tool.enable_gpu(lambda size: print('asked')).reason.code)")
    assert world.text(script, command=[world.python], PYTHONPATH=earlier).out == "asked\ndownload_declined\n"
    assert world.text(script, command=[world.python]).out == "download_declined\n", "a no to 0.3.0 was forgotten"

    for folder in ("first", "second"):
        script = world.folder / folder / "main.py"
        script.parent.mkdir()
        script.write_text("import setup_tool; setup_tool.enable_gpu(lambda size: print('asked'))")
        assert world.text(script, command=[world.python]).out == "asked\n", "another script of that name got the no"

    script.write_text("import setup_tool; setup_tool.enable_gpu(consent=False)")
    assert "not a function" in world.text(script, command=[world.python]).err

    late = start(before="import onnxruntime")
    assert late["restart_needed"]
    assert late["provider"] == "CPU"
    again = start(before="import onnxruntime")
    assert not again["restart_needed"]
    assert again["provider"] == "CUDA"

    failed = start(IMPRINT_PROFILE="fast")
    assert failed["provider"] == "CUDA"
    assert failed["device"] == "cuda", "it has the GPU from before"

    start(IMPRINT_DATA_DIR=world.folder / "once")
    assert world.run("status")["state_file"] == str(world.venv / ".imprint/gpu_state.json")


def test_without_permission_space_network_or_gpu_it_goes_on_and_tries_again_later(world, start):
    def code_on_the_cpu(**options):
        run = start(**options)
        assert run["device"] == "cpu"
        assert run["provider"] == "CPU"
        return run["code"]

    in_the_environment = [*read_only(world.venv)[:-3], world.python]
    assert code_on_the_cpu(command=in_the_environment) == "not_writable"
    (world.folder / "cache").mkdir(exist_ok=True)
    full = with_mounts(["-t", "tmpfs", "-o", "size=4k", "x", world.folder / "cache"], command=[world.python])
    assert code_on_the_cpu(command=full) == "disk_full"
    world.server.refuses = 404
    assert code_on_the_cpu() == "wheel_missing"
    world.server.refuses = None
    assert code_on_the_cpu(IMPRINT_OFFLINE=1) == "wheel_missing"
    world.no_driver()
    assert code_on_the_cpu() == "no_gpu"
    world.set_driver()
    assert start()["provider"] == "CUDA"


def test_an_index_that_is_down_is_asked_once_and_a_fix_works_without_the_command_on_path(world, start):
    world.fallbacks()
    for lock in world.locks.glob("cuda12*"):
        shutil.copy(lock, world.site / "setup_tool/_shipped/locks")
    world.server.refuses = 503
    world.server.requests.clear()
    run = start(PIP_RETRIES=5)
    assert run["code"] == "index_unreachable"
    assert len(world.server.requests) == len(set(world.server.requests)) > 0
    assert run["fix"].count("IMPRINT_WHEELHOUSE") == 1
    assert "--fallback" not in run["fix"]

    world.server.refuses = None
    world.set_driver("12.8")
    world.env["PATH"] = f"{world.bin}{os.pathsep}{os.defpath}"
    [command] = [each for each in re.findall("`(.+?)`", start()["fix"]) if "--fallback" in each]
    followed = world.text("-c", f"{command} --json", command=["sh"], cwd="/")
    assert json.loads(followed.out)["device"] == "cuda", followed.err
    assert start()["provider"] == "CUDA"

    wrong = world.program("import setup_tool; setup_tool.enable_gpu(fallback=['cuda11'])")
    assert "SetupError" in wrong.err, "a wrong argument is the author's to correct"


def test_with_tune_one_question_covers_what_the_tuner_needs_and_the_second_start_is_tuned(world, with_onnx, start):
    (world.folder / "stat").write_text("cpu 0 0 0 0 0 0 0 0 0 0\nbtime 0\n")  # of a quiet machine
    python = with_mounts(["--bind", world.folder / "stat", "/proc/stat"], command=[world.python])
    save(world, EMBEDDING)
    source = START.format(answer=True, before="", arguments="tune=True") + f"print(asked)\n{PROGRAM}{APP}"

    def output():
        return world.text("-c", source, command=python, STAND_IN_SLOW="CPUExecutionProvider").out.split()

    asked, _, provider = output()
    size = sum(path.stat().st_size for path in [world.gpu, *world.nvidia, *world.files.glob("onnx-*.whl")])
    assert (provider, int(asked.strip("[]")) >= size, "onnx" in world.server.fetched) == (CPU, True, True)
    wait_for(lambda: not tuners(world))
    assert output() == ["[]", "35990.0", CUDA]
