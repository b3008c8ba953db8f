"""Runs the tool in a process that is forked from one that has imported it. Importing is half the time of a run.

It has its own arguments, folder, variables and children. Unlike a real start, it has every module loaded, its output
goes to files, and all runs share one hash seed. So a run that sets how Python starts gets a new interpreter, and so do
those of `Machine.start`, and every run with FRESH_PYTHON=1.
"""

import atexit
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

from setup_tool import shipped

from . import bytecode

_IS_ON = sys.platform == "linux" and not os.environ.get("FRESH_PYTHON")
_READ_AT_THE_START = ("PYTHON", "LD_", "LC_", "LANG")
_COMMANDS = [
    [sys.executable, "-m", "setup_tool"],
    [sys.executable, str(Path(__file__).with_name("steps.py"))],
    [sys.executable, str(Path(__file__).with_name("saboteur.py"))],
]
_WITHOUT_EFFECT = ("PYTHONUTF8", "PYTHONDONTWRITEBYTECODE")


def start_server():
    """Before any test has changed this process's folder or variables."""
    if _IS_ON:
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload([f"{__package__}.preloaded", __name__])
        forkserver.ensure_running()


def can_run(command, folder, env, copy_of_the_tool):
    """`copy_of_the_tool` is the folder of `World.ship()`, or None."""
    if not _IS_ON or command not in _COMMANDS:
        return False
    if (folder / "setup_tool").exists():  # `python -m` would take that one
        return False
    env = dict(env)
    if copy_of_the_tool and env.get("PYTHONPATH") == str(copy_of_the_tool):
        providers = "providers.toml"  # the one file that is read on import
        if (copy_of_the_tool / "data" / providers).read_bytes() != (shipped.DATA / providers).read_bytes():
            return False
        env["PYTHONPATH"] = os.environ.get("PYTHONPATH")
    for name in {*env, *os.environ}.difference(_WITHOUT_EFFECT):
        if name.startswith(_READ_AT_THE_START) and env.get(name) != os.environ.get(name):
            return False
    return True


def run(command, arguments, folder, env, copy_of_the_tool, timeout):
    """The exit code, stdout and stderr."""
    with tempfile.TemporaryDirectory() as streams:
        out, err = Path(streams, "out"), Path(streams, "err")
        process = multiprocessing.get_context("forkserver").Process(
            target=_be_the_tool, args=(command, arguments, folder, env, copy_of_the_tool, out, err)
        )
        process.start()
        try:
            process.join(timeout)
            assert process.exitcode is not None, "the tool did not end"
        finally:
            process.kill()
        return process.exitcode, out.read_text("utf-8", "replace"), err.read_text("utf-8", "replace")


def _be_the_tool(command, arguments, folder, env, copy_of_the_tool, out, err):
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    if copy_of_the_tool and env.get("PYTHONPATH") == str(copy_of_the_tool):
        shipped.LOCKS = copy_of_the_tool / "locks"
        shipped.REQUIREMENTS = copy_of_the_tool / "requirements"
        shipped.DATA = copy_of_the_tool / "data"
    for number, (name, path, mode) in enumerate(
        [("stdin", os.devnull, "r"), ("stdout", out, "w"), ("stderr", err, "w")]
    ):
        with open(path, mode) as file:
            os.dup2(file.fileno(), number)
        setattr(sys, name, open(number, mode, buffering=1, encoding="utf-8", closefd=False))  # noqa: SIM115
    sys.argv = ["imprint-setup", *arguments]
    try:
        if command[1] == "-m":
            sys.addaudithook(bytecode.write_before_compileall)
            runpy.run_module(command[2], run_name="__main__")
        else:
            runpy.run_path(command[1], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # which multiprocessing leaves out
