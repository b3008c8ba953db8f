"""Projects under the real uv, Poetry, PDM, Pipenv, hatch, pixi and pipx, which install from the world's index."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from . import wheels
from .world import WITHOUT_COLLECTING

PROJECT = '[project]\nname = "{name}"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = [{needs}]\n'


def prepare(world):
    """A world with no environment, the stand-in locks as the shipped ones, and the tools on PATH."""
    world.ship()
    shutil.rmtree(world.venv)
    wheels.runtime(world.files, "onnxruntime", "1.30.0")
    (world.bin / "uv").symlink_to(Path(sys.executable).with_name("uv"))
    for name in ("poetry", "hatch", "pdm", "pipenv", "pipx"):
        put_on_path(world, name)
    elsewhere = world.folder / "home"
    world.env |= {
        "UV_CACHE_DIR": str(elsewhere / "uv"),
        "UV_DEFAULT_INDEX": world.server.url,
        "UV_PYTHON": "{}.{}".format(*sys.version_info),  # with a path, `uv pip` would install into that Python
        "UV_NO_CONFIG": "0",
        "UV_TOOL_DIR": str(elsewhere / "tools"),
        "UV_TOOL_BIN_DIR": str(world.bin),
        "UV_PYTHON_DOWNLOADS": "never",
        "PIPX_HOME": str(elsewhere / "pipx"),
        "PIPX_BIN_DIR": str(world.bin),
        "PIPX_MAN_DIR": str(elsewhere / "man"),
        "PDM_PYPI_URL": world.server.url,
        "PDM_CHECK_UPDATE": "0",
        "WORKON_HOME": str(elsewhere / "virtualenvs"),
        "POETRY_KEYRING_ENABLED": "false",
        "XDG_CACHE_HOME": str(elsewhere / "cache"),
        "XDG_CONFIG_HOME": str(elsewhere / "config"),
        "XDG_CONFIG_DIRS": str(elsewhere / "config"),
        "XDG_DATA_HOME": str(elsewhere / "data"),
        "XDG_STATE_HOME": str(elsewhere / "state"),
    }


def put_on_path(world, name):
    """A program that is installed with the tests, without the garbage collector, which is a quarter of its time."""
    script = Path(sys.executable).with_name(name)
    command = shlex.join([sys.executable, "-c", WITHOUT_COLLECTING, str(script)])
    (world.bin / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (world.bin / name).chmod(0o755)


def hide(world, *names):
    """Takes these programs off PATH."""
    for name in names:
        (world.bin / name).unlink(missing_ok=True)
        folders = world.env["PATH"].split(os.pathsep)
        world.env["PATH"] = os.pathsep.join(folder for folder in folders if not shutil.which(name, path=folder))


def another_python(world):
    """Puts a Python of another series on PATH, and returns that series. The stand-in runtime cannot run in it."""
    for minor in {11, 12, 13, 14} - {sys.version_info.minor}:
        installed = Path(sys.base_prefix).parent.glob(f"3.{minor}*/bin/python3.{minor}")  # as pyenv has them
        for python in [*installed, *filter(Path.exists, [Path(f"/usr/bin/python3.{minor}")])]:
            (world.bin / python.name).symlink_to(python)
            world.env.pop("UV_PYTHON")
            return f"3.{minor}"
    pytest.skip("needs a second Python")


def write_project(folder, more="", needs='"onnxruntime"', name="app"):
    """Returns a subfolder, to work in."""
    (folder / "notebooks").mkdir(parents=True, exist_ok=True)
    (folder / "pyproject.toml").write_text(PROJECT.format(name=name, needs=needs) + more, encoding="utf-8")
    return folder / "notebooks"


def tool(world, name, *arguments, cwd=None, **env):
    """Runs a project's tool, which must succeed, and returns its output."""
    run = world.text(*arguments, command=[str(world.bin / name)], cwd=cwd, **env)
    assert run.code == 0, run.out + run.err
    return run.out
