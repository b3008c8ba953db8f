"""`run -- COMMAND` sets up if need be, and then is that command."""

import os
import signal
import subprocess
import sys

import pytest

from .kit.world import CONVOLVE, ON_GPU, PATIENCE, TOOL, finish, let_the_clock_tick, posix_only

ARGUMENTS = "import json, sys; print(json.dumps(sys.argv[1:]))"
HEAVY = ("click", "pydantic", "requests", "psutil", "rich")


@pytest.fixture
def idle(world):
    """An environment whose next `run` repeats a reply."""
    for _ in range(2):
        let_the_clock_tick()
        assert world.text("run", "--", "python", "-V").code == 0


def test_the_first_run_sets_up_and_leaves_stdout_to_the_command(world):
    run = world.text("run", "--", "python", "-c", CONVOLVE)
    assert tuple(run.json) == ON_GPU
    assert "Ready" in run.err


def test_with_nothing_to_do_it_says_nothing_and_imports_no_library(world, idle):
    run = world.text("run", "--", "python", "-c", "print('other')", command=[sys.executable, "-Ximporttime", *TOOL[1:]])
    assert run.out == "other\n"
    lines = run.err.splitlines()
    assert [line for line in lines if not line.startswith("import time:")] == []
    assert [line for line in lines if line.split()[-1] in HEAVY] == []


@pytest.mark.parametrize("dashes", [["--"], []])
def test_the_commands_arguments_are_never_ours(world, dashes):
    words = ["--json", "--help", "-v", "--cache-dir", "theirs", "--profile", "cpu", "status", "--", "", "é *"]
    for _ in range(3):  # which set up, find nothing to do, and repeat that reply
        let_the_clock_tick()
        assert world.text("run", *dashes, "python", "-c", ARGUMENTS, *words).json == words
    assert world.gets() == ON_GPU
    assert not (world.folder / "theirs").exists()


def test_the_command_has_the_environment_the_data_folder_its_streams_and_its_exit_code(world):
    source = (
        "import os, shutil, sys; print(sys.stdin.read(), os.environ['VIRTUAL_ENV'], shutil.which('python'), sep='|');"
        "sys.stderr.write(os.environ['IMPRINT_DATA_DIR']); sys.exit(42)"
    )
    command = [*TOOL, "run", "-q", "--data-dir", "state", "--", "python", "-c", source]
    run = subprocess.run(command, cwd=world.folder, env=world.env, input="typed", capture_output=True, encoding="utf-8")
    assert run.returncode == 42
    assert run.stdout.strip().lower() == f"typed|{world.venv}|{world.python}".lower()
    assert run.stderr == str(world.folder / "state")


@posix_only
def test_the_command_is_the_process_that_was_started_and_has_ordinary_signals(world, idle):
    process = world.start("run", "--", "sh", "-c", f"echo $$; exec sleep {PATIENCE}")
    assert int(process.stdout.readline()) == process.pid
    process.terminate()
    assert finish(process).code == -signal.SIGTERM
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # tests that run in the background ignore it
    try:
        for number in (signal.SIGINT, signal.SIGPIPE):  # Python ignores the second, and a child would inherit that
            assert finish(world.start("run", "--", "sh", "-c", f"kill -{number} $$")).code == -number
    finally:
        signal.signal(signal.SIGINT, before)


@posix_only
def test_a_stop_during_the_setup_does_not_start_the_command(world):
    world.server.faults["onnxruntime_gpu"] = ["stall"]
    process = world.start("run", "--", "python", "-c", "print('started')", PIP_TIMEOUT=PATIENCE)
    assert world.server.stalled.wait(PATIENCE)
    os.kill(process.pid, signal.SIGTERM)
    run = finish(process)
    assert run.code == 130
    assert run.out == ""


def test_require_gpu_makes_sessions_strict_and_starts_nothing_without_a_gpu(world):
    command = ["run", "--require-gpu", "--", "python", "-c", "import os; print(os.environ['IMPRINT_STRICT'])"]
    assert world.text(*command).out == "1\n"
    world.set_driver("12.8")
    for _ in range(3):
        let_the_clock_tick()
        refused = world.text(*command)
        assert refused.code == 3
        assert refused.out == ""


def test_a_command_that_is_missing_is_an_error_on_stderr(world):
    assert world.text("run").code == 2
    run = world.text("run", "--json", "--", "no-such-program")
    assert run.code == 1
    assert run.out == ""
    assert '"code": "command_missing"' in run.err


def test_a_bad_variable_is_reported_on_stderr_too(world):
    run = world.text("run", "--json", "--", "python", "-V", IMPRINT_PROFILE="fast")
    assert run.code == 2
    assert run.out == ""


def test_only_run_shares_a_reply_among_what_follows_the_dashes(world, idle):
    for _ in range(3):
        assert world.text("--", "status").code == 0
    assert world.text("--", "no-such-command").code == 2
