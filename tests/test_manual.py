"""Runs the manual's commands and code, page by page, in a uv project with the stand-in GPU."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from setup_tool.user_python import graph

from .kit import projects, wheels
from .kit.manual import PAGES, blocks
from .kit.projects import tool, write_project
from .kit.world import GPU_OK, ROOT, linux_only

pytestmark = linux_only

# By how they start, with the reason that this file does not run them.
NOT_RUN = {
    "python scripts/run.py": "it has a test of its own",
    "python scripts/test.py": "it is running now",
    "pipx install": "test_real_wheels.py installs the tool",
    "uv tool install . &&": "test_application.py runs it",
    "pip wheel": "test_deploy.py builds the wheel",
    "ansible-playbook": "test_deploy.py runs it",
    "pip install --no-index": "test_real_wheels.py installs from a bundle",
    "imprint-setup bundle usb --platform": "scripts/wine.py runs it; the stand-in locks have no tool for Windows",
    "imprint-setup --offline --wheelhouse usb": "it needs that bundle",
    "python -m venv": "a benchmark",
    "libs/bin/pip": "a benchmark",
    "plain/bin/pip": "a benchmark",
    ".tool/bin/python scripts/": "a benchmark",
    "pip-audit": "it needs a service",
}
APP = """
import numpy, onnxruntime
session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
for _ in range(3):
    session.run(None, {"x": numpy.ones((2, 2), "f")})
"""
ROW = re.compile(r"^(Environment|Options|Placement|Ready|Next) .*", re.MULTILINE)
DETAIL = re.compile(r"NVIDIA [^)]*|/.*")


def commands_of(path):
    """Each command, with the output that the page shows for it."""
    commands = []
    for block in blocks(path, "sh", "console"):
        if block.startswith("$ "):
            commands += re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE)
        else:
            commands += [(line, "") for line in block.splitlines() if line]
    return commands


def commands_to_run(path):
    return [(line, shown) for line, shown in commands_of(path) if not line.startswith(tuple(NOT_RUN))]


@pytest.fixture
def project(world):
    """What a reader has: a synced project with a program and its model, and the tool on PATH."""
    projects.prepare(world)
    write_project(world.folder, "".join(blocks(ROOT / "docs/setup.md", "toml")))
    ones = np.ones((2, 2), np.float32)
    (world.folder / "model.onnx").write_bytes(graph.model("Relu", {"x": ones}, ones, {}))
    (world.folder / "app.py").write_text(APP)
    (world.folder / "my_app.py").write_text(APP)
    (world.folder / "requirements.txt").write_text("onnxruntime\n")
    (world.bin / "imprint-setup").write_text(f'#!/bin/sh\nexec "{sys.executable}" -P -m setup_tool "$@"\n')
    (world.bin / "imprint-setup").chmod(0o755)
    world.env["HOME"] = str(world.folder / "home")
    tool(world, "uv", "sync")
    return world


def run_line(world, line):
    line = re.sub(r"(?<= )/(opt/app|state)\b", r"\1", line)
    words = shlex.split(line, comments=True)
    if words[0] == "imprint-setup" and ">" not in words:
        return world.text(*words[1:])
    return world.text("-c", line, command=["sh"])


@pytest.mark.parametrize("path", [path for path in PAGES if commands_to_run(path)], ids=lambda path: path.name)
def test_the_commands_work_and_print_the_rows_that_are_shown(project, path):
    if path.name in ("README.md", "setup.md"):  # which show a first run, in a project with no table
        write_project(project.folder)
    elif path.name == "locks.md":
        wheels.runtime(project.files, requires=["nvidia-cuda-runtime; extra == 'cuda'"])
    else:
        assert project.run().code == 0
    if path.name == "ship.md":  # whose --require-tuned needs a model that was measured
        project.add_graph_tools()
    for line, shown in commands_to_run(path):
        run = run_line(project, line)
        assert run.code == 0, (line, run.out, run.err)
        printed = DETAIL.sub("", run.out + run.err)
        for row in [*ROW.finditer(shown), *re.finditer("^imprint-setup: .*", shown, re.MULTILINE)]:
            assert DETAIL.sub("", row[0]) in printed, line


@pytest.mark.skipif(Path(sys.prefix) != ROOT / ".tool", reason="it would install the tool into the checkout")
def test_the_readmes_command_for_a_clone_sets_an_environment_up(world):
    [line] = [line for line, _ in commands_of(ROOT / "README.md") if line.startswith("python scripts/run.py")]
    _, script, *arguments = shlex.split(line, comments=True)
    assert world.run(ROOT / script, *arguments, command=[sys.executable]).outcome == GPU_OK


def test_every_exception_is_still_needed():
    lines = [line for path in PAGES for line, _ in commands_of(path)]
    assert [start for start in NOT_RUN if not any(line.startswith(start) for line in lines)] == []


def test_the_code_works_for_a_teammate_who_has_not_run_the_tool_and_for_one_who_has(project):
    [source] = blocks(ROOT / "docs/setup.md", "python")
    assert project.program(source).out == "CPUExecutionProvider\n"
    project.run()
    assert project.program(source).out == "CUDAExecutionProvider\n"


def test_the_example_of_the_api_works(project):
    [_, source] = blocks(ROOT / "docs/applications.md", "python")
    run = project.text("-P", "-c", source, command=[sys.executable])
    assert run.out.splitlines()[-1].startswith("cuda CUDA passed"), run.err


def test_no_other_page_has_code_that_nothing_runs():
    """test_application.py runs the application, and test_projects.py the notebook's cell."""
    with_code = [path.name for path in PAGES if blocks(path, "python", "ipython")]
    assert with_code == ["applications.md", "setup.md"]
