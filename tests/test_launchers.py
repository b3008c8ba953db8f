"""A console script on Windows is a program that has its Python's path inside."""

import pytest
from installer.scripts import Script

from setup_tool.environment.locate_command import interpreter_of

PYTHON = r"C:\Users\Zoë Li\pipx\venvs\piper\Scripts\python.exe"
OF_PIP = Script("piper", "piper", "main", "console").generate(PYTHON, "win-amd64")[1]
# uv writes the path in UTF-8 after the zipped script, followed by its length and a mark; or into a resource.
OF_UV = b"MZ\x90\0C:\\build\\trampoline.pdb\0PK\5\6" + bytes(18) + PYTHON.encode() + b"\x34\0\0\0UVSC"


@pytest.mark.parametrize("launcher", [OF_PIP, OF_UV], ids=["pip", "uv"])
def test_a_launcher_names_its_python(tmp_path, launcher):
    (tmp_path / "piper.exe").write_bytes(launcher)
    assert interpreter_of(str(tmp_path / "piper.exe")).removeprefix(f"{tmp_path}/") == PYTHON
