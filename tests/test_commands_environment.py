"""After `--`, the command decides the environment. And a command that is refused leaves nothing."""

import json
import os
import shutil
import sys
import venv

import pytest

from setup_tool.environment.locate import interpreter_of

from .kit import projects, wheels
from .kit.advice import follow
from .kit.models import EMBEDDING, save
from .kit.projects import tool, write_project
from .kit.world import let_the_clock_tick, posix_only, snapshot
from .test_tune import CPU, CUDA, START

pytestmark = posix_only  # the stand-in locks are shipped through links

SPEAK = f"""{START}
def main():
    session = load(sys.argv[1], providers=["CPUExecutionProvider"])
    [embed(session, length) for length in range(1, 61)]
    print(where(session) if "imprint_autoload" in sys.modules else "untouched")
"""
SCRIPT = f'# /// script\n# dependencies = ["onnxruntime"]\n# ///\n{SPEAK}main()\n'


@pytest.fixture(autouse=True)
def prepared(world):
    world.add_graph_tools()
    projects.prepare(world)
    world.env["STAND_IN_SLOW"] = CPU
    save(world, EMBEDDING)
    world.model = world.folder / "models/m.onnx"
    world.work = world.folder / "work"
    world.work.mkdir()
    publish(world, "1")


def publish(world, version):
    files = {"speaker.py": SPEAK}
    return wheels.wheel(world.files, "speaker", version, files, ["onnxruntime"], script="speak = speaker:main")


def last_line(text):
    return text.splitlines()[-1]


@pytest.mark.parametrize("installer", [["uv", "tool"], ["pipx"]], ids=" ".join)
def test_an_installed_tool_is_tuned_from_any_folder_and_stays_so_after_its_upgrade(world, installer):
    tool(world, *installer, "install", "speaker")
    write_project(world.work, '[tool.imprint-setup]\nprofile = "cpu"\n')  # none of which is the tool's business
    (world.work / "locks").mkdir()
    for name in ("cpu", "gpu"):
        (world.work / f"locks/{name}.lock.txt").write_text("broken")
    before = snapshot(world.work)

    run = tune(world, "speak")
    assert run["reason"]["code"] == "tuned"
    assert f'--venv "{run["environment"]}"' in run["reason"]["fix"]
    assert snapshot(world.work) == before
    assert last_line(tool(world, "speak", world.model)) == CUDA

    publish(world, "2")
    tool(world, *installer, "upgrade", "speaker", UV_NO_CACHE=1)
    assert world.run("status", "--venv", run["environment"])["packages"]["speaker"] == "2"
    assert last_line(tool(world, "speak", world.model)) == CUDA

    assert len(world.run("tune", "--forget", "--python", "speak", cwd=world.work)["forgotten"]) == 1
    assert snapshot(world.work) == before


def test_no_environment_is_made_for_programs_to_tune_themselves_in_and_status_names_a_missing_one(world):
    run = world.run("tune", "--auto", cwd=world.work)
    assert (run["error"]["code"], list(world.work.iterdir())) == ("no_environment", [])
    assert "There is no environment at" in world.run("status", "--venv", "typo").warnings


def tune(world, *command, **env):
    return world.text("tune", "--json", "--long-running", "--", *command, world.model, cwd=world.work, **env)


def test_each_command_of_run_gets_its_own_environment_also_when_replies_are_repeated(world):
    tool(world, "uv", "tool", "install", "speaker")
    venv.create(world.venv, symlinks=True)
    found = {}
    for _ in range(3):
        let_the_clock_tick()
        for command in (["speak", world.model], ["python", "-V"]):
            run = world.text("run", "--json", "--", *command, VIRTUAL_ENV=world.venv)
            found.setdefault(command[0], set()).add(
                json.JSONDecoder().raw_decode(run.err, run.err.index("{\n"))[0]["environment"]
            )
    assert found == {"speak": {str(world.folder / "home/tools/speaker")}, "python": {str(world.venv)}}

    world.add(publish(world, "1"))  # the active environment's own comes first
    run = world.text("run", "--json", "--", "speak", world.model, VIRTUAL_ENV=world.venv)
    assert json.dumps(str(world.venv)) in run.err


@pytest.mark.parametrize(
    "command", [["s.py"], ["uv", "run", "--quiet", "s.py"], ["./s"], ["python", "s.py"]], ids=" ".join
)
@pytest.mark.sampled(4)
def test_a_script_that_names_its_dependencies_is_tuned_where_uv_runs_it(world, command):
    path = world.work / command[-1]
    path.write_text("#!/usr/bin/env -S uv run --script\n" + SCRIPT)
    path.chmod(0o755)
    reason = tune(world, *command)["reason"]
    assert (reason["code"], "--venv" in reason["fix"]) == ("tuned", True)
    assert last_line(tool(world, "uv", "run", "--script", path, world.model)) == CUDA
    assert list(world.work.iterdir()) == [path]


def test_a_program_without_a_runtime_is_taken_to_start_the_projects(world):
    write_project(world.work, "[tool.uv]\n")
    (world.work / "app.py").write_text(f"{SPEAK}main()\n")
    source = "import subprocess, sys\ndef main():\n    sys.exit(subprocess.call(sys.argv[1:]))\n"
    wheels.wheel(world.files, "starter", "1", {"starter.py": source}, script="start = starter:main")
    tool(world, "uv", "tool", "install", "starter")
    assert world.text("run", "--", "start", "python", "app.py", world.model, cwd=world.work).code == 0
    assert (world.work / ".venv/.imprint").is_dir()
    assert not list((world.folder / "home/tools").rglob(".imprint"))


def test_a_tools_run_takes_that_tools_environment_and_not_the_active_one(world):
    write_project(world.work, "[tool.uv]\n")
    venv.create(world.venv, symlinks=True)
    assert world.text("run", "--", "uv", "run", "python", "-V", cwd=world.work, VIRTUAL_ENV=world.venv).code == 0
    assert ((world.work / ".venv/.imprint").is_dir(), (world.venv / ".imprint").exists()) == (True, False)


def test_tune_fails_if_every_model_ran_in_another_environment(world):
    tool(world, "uv", "tool", "install", "speaker")
    world.text("run", "--", "speak", world.model)
    write_project(world.work, "[tool.uv]\n")
    run = tune(world, "env", "speak")
    assert (run.code, run["reason"]["code"]) == (1, "no_sessions")
    assert "tools/speaker" in run["models"][0]["reason"]["message"]


def test_a_broken_venv_in_the_folder_is_no_matter_to_an_installed_tool(world):
    tool(world, "uv", "tool", "install", "speaker")
    (world.work / ".venv/other").mkdir(parents=True)
    assert world.text("run", "--", "speak", world.model, cwd=world.work).code == 0


def test_a_script_that_is_only_an_argument_does_not_decide(world):
    write_project(world.work, "[tool.uv]\n")
    (world.work / "s.py").write_text(SCRIPT)
    assert world.text("run", "--", "uv", "run", "cat", "s.py", cwd=world.work).out == SCRIPT
    assert (world.work / ".venv/.imprint").is_dir()


def test_the_systems_python_is_refused_with_a_command_that_works(world):
    python = os.path.realpath(sys.executable)
    refused = tune(world, python, "app.py")
    assert refused.error == "environment_unclear"
    assert list(world.work.iterdir()) == []
    follow(world, refused["error"]["fix"], cwd=world.work)
    assert world.text("run", "--require-gpu", "--", ".venv/bin/python", "-V", cwd=world.work).code == 0


def test_a_script_of_the_systems_python_is_refused(world):
    (world.bin / "speak").write_text(f"#!{os.path.realpath(sys.executable)}\n")
    (world.bin / "speak").chmod(0o755)
    site = world.folder / f"user/lib/python3.{sys.version_info.minor}/site-packages/onnxruntime"
    site.mkdir(parents=True)
    (site / "__init__.py").touch()
    refused = tune(world, "speak", PYTHONUSERBASE=world.folder / "user")
    assert refused.error == "environment_unclear"
    assert "uv tool install" in refused["error"]["fix"]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["run", "--profile", "cpu", "--", "no-such-program"], 1),
        (["tune", "--fallback", "cuda12", "--", "no-such-program"], 1),
        (["tune", "--no-autoload", "--", "python", "-V"], 1),
        (["tune", "--profile", "cpu", "--require-gpu", "--", "python", "-V"], 3),
        (["run", "--profile", "cpu", "--require-gpu", "--", "python", "-V"], 3),
        (["run", "--", "python", "missing.py"], 1),
        (["tune", "--", "uvx", "speaker"], 1),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_command_that_is_refused_saves_nothing_and_creates_nothing(world, arguments, code):
    assert world.text(*arguments, cwd=world.work).code == code
    assert list(world.work.iterdir()) == []

    write_project(world.work, "[tool.uv]\n")
    assert world.text(*arguments, cwd=world.work).code == code
    assert not (world.work / ".venv").exists()

    tool(world, "uv", "sync", cwd=world.work)
    assert world.text(*arguments, cwd=world.work).code == code
    assert not (world.work / ".venv/.imprint").exists()
    assert "onnxruntime_gpu" not in world.server.fetched


@pytest.mark.parametrize("table", ["", "[tool.uv]\n"])
def test_with_own_locks_a_command_is_refused_only_if_they_do_not_bring_it(world, table):
    write_project(world.work, table)
    own = world.folder / "own"
    own.mkdir()
    for name, runtime in (("cpu", world.cpu), ("gpu", world.gpu)):
        (own / f"{name}.lock.txt").write_text(wheels.lock_text([*world.common, runtime, publish(world, "1")]))
    before = snapshot(world.work)
    run = ["run", "--locks", own, "--data-dir", world.work / "state", "--profile", "cpu", "--"]
    assert "no-such-program" in world.text(*run, "no-such-program", cwd=world.work).err
    assert snapshot(world.work) == before
    assert world.text(*run, "speak", world.model, cwd=world.work).code == 0


def test_no_environment_is_made_for_a_program_that_would_not_use_it(world):
    assert tune(world, shutil.which("true")).error == "no_environment"
    assert list(world.work.iterdir()) == []


@pytest.mark.parametrize(
    ("source", "code"), [("pass", "no_sessions"), (f"{START}load(sys.argv[1])", "no_calls")], ids=["", "loads"]
)
def test_tune_that_recorded_nothing_fails_and_says_why(world, source, code):
    run = tune(world, "python", "-c", source)
    assert (run.code, run["reason"]["code"]) == (1, code)
    assert run["reason"]["message"] in " ".join(run.err.split())


@pytest.mark.parametrize("options", [[], ["--relocatable"]])
def test_a_console_script_in_a_path_with_a_space_names_its_python(world, options):
    tool(world, "uv", "venv", *options, world.venv)
    tool(world, "uv", "pip", "install", "--python", world.python, "speaker")
    (world.bin / "speak").symlink_to(world.venv / "bin/speak")
    assert interpreter_of(str(world.bin / "speak")) == world.python
