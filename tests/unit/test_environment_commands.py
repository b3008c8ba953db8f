"""What the words after `--` say about the environment that they run in."""

from types import SimpleNamespace

import pytest
from installer.scripts import Script

from setup_tool.environment.locate import _script_in, _started_by_a_tool, interpreter_of
from setup_tool.errors import SetupError

from ..kit.world import posix_only

# A console script on Windows is a program that has its Python's path inside.
PYTHON = r"C:\Users\Zoë Li\pipx\venvs\piper\Scripts\python.exe"
OF_PIP = Script("piper", "piper", "main", "console").generate(PYTHON, "win-amd64")[1]
# uv writes the path in UTF-8 after the zipped script, followed by its length and a mark; or into a resource.
OF_UV = b"MZ\x90\0C:\\build\\trampoline.pdb\0PK\5\6" + bytes(18) + PYTHON.encode() + b"\x34\0\0\0UVSC"


@pytest.mark.parametrize("launcher", [OF_PIP, OF_UV], ids=["pip", "uv"])
def test_a_launcher_names_its_python(tmp_path, launcher):
    (tmp_path / "piper.exe").write_bytes(launcher)
    assert interpreter_of(str(tmp_path / "piper.exe")).removeprefix(f"{tmp_path}/") == PYTHON


@pytest.mark.parametrize(
    ("command", "program"),
    [
        ("uv run app", "app"),
        ("uv run --with x --quiet python app.py", "python"),
        ("uv run --with=x app argument", "app"),
        ("uv run --script s argument", "s"),
        ("poetry -q run -- app --project x", "app"),
        ("uv sync", None),
        ("make run app", None),
    ],
)
def test_the_program_that_a_tool_starts(command, program):
    assert _started_by_a_tool(command.split())[0] == program


@pytest.mark.parametrize(
    "command", ["uvx app", "pipx run app", "uv run --with x --project=../other app", "hatch run gpu:python"]
)
def test_a_tool_that_picks_another_environment_is_refused(command):
    with pytest.raises(SetupError) as error:
        _started_by_a_tool(command.split())
    assert error.value.code == "environment_unclear"


@pytest.mark.parametrize(
    ("command", "started", "has_environment", "script"),
    [
        ("s.py", None, True, "s.py"),
        ("uv run --quiet s.py", "s.py", True, "s.py"),
        ("poetry run s.py", "s.py", True, None),
        ("python -u s.py", None, False, "s.py"),
        ("python s.py", None, True, "python"),
        ("./s", None, False, "./s"),
        ("./plain", None, False, None),
    ],
)
@posix_only
def test_the_file_whose_metadata_would_decide(tmp_path, monkeypatch, command, started, has_environment, script):
    monkeypatch.chdir(tmp_path)
    for name, text in {"s.py": "", "s": "#!/usr/bin/env -S uv run --script\n", "plain": "#!/bin/sh\n"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    usual = SimpleNamespace(exists=has_environment, search=None)
    assert _script_in(command.split(), started, usual) == script
