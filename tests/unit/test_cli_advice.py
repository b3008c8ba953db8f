"""The commands and the releases that a fix names."""

import sys
from dataclasses import replace

import pytest

from setup_tool._plumbing.words import quoted
from setup_tool.environment.advice import how_to_reinstall
from setup_tool.errors import SetupError
from setup_tool.host.advisories import findings_for

from ..kit.desk import Desk
from ..kit.world import posix_only

TOOLS_PIP = f"`{quoted(sys.executable)} -m pip --python python install"


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    """Empties PATH, and gives a function that puts a program there."""
    monkeypatch.setenv("PATH", str(tmp_path))
    return lambda name: (tmp_path / name).touch(0o755)


def fix_for(desk, name):
    contents = desk.snapshot().contents
    return how_to_reinstall(contents, contents.inventory.get(name))


@posix_only
@pytest.mark.parametrize(
    ("installer", "has_pip", "program", "words"),
    [
        ("pip", True, "uv", "`python -m pip install"),
        ("pip", False, "uv", "`uv pip install --python python"),
        ("uv", True, "uv", "`uv pip install --python python"),
        ("uv", False, "other", TOOLS_PIP),
        ("conda", False, "micromamba", "`micromamba install --prefix"),
        ("rpm", True, "uv", "with the system's package manager"),
    ],
)
def test_a_reinstall_uses_an_installer_that_is_there(tmp_path, on_path, installer, has_pip, program, words):
    on_path(program)
    desk = Desk(tmp_path).add("numpy", "2.0", by=installer)
    if has_pip:
        desk.add("pip", "25.0")
    assert words in fix_for(desk, "numpy")


@posix_only
def test_a_version_from_the_projects_own_index_is_reinstalled_from_its_lock(tmp_path, on_path):
    on_path("uv")
    (tmp_path / "uv.lock").touch()
    assert "`uv sync " in fix_for(Desk(tmp_path).add("torch", "2.10.0+cu128", by="uv"), "torch")


def test_an_externally_managed_python_gets_no_command_that_pip_refuses(tmp_path, on_path):
    desk = Desk(tmp_path).add("numpy", "2.0").add("protobuf", "7.0", by="")
    desk.python = replace(desk.python, externally_managed=True)
    assert "--break-system-packages" in fix_for(desk, "numpy")
    assert "pip" not in fix_for(desk, "protobuf")


def test_the_way_to_stay_on_an_old_python_needs_no_pip_there(tmp_path, on_path):
    with pytest.raises(SetupError) as error:
        Desk(tmp_path, python="3.10").choose()
    assert TOOLS_PIP in error.value.fix


@pytest.mark.parametrize(
    ("name", "version", "capability", "words"),
    [
        ("nvidia-cublas", "13.5.0", "12.0", "Fixed in 13.6.1"),
        ("nvidia-cublas-cu12", "12.9.2.10", "12.0", "No release for CUDA 12"),
        ("onnxruntime-gpu", "1.27.0", "8.9", "Fixed in 1.29.0"),
        ("nvidia-cudnn-cu12", "9.10.2.21", "8.9", "Fixed in 9.11.0"),
        ("nvidia-cudnn-cu11", "8.9.4.25", "12.0", "that is built for cuDNN 9"),
        ("nvidia-cudnn-cu12", "9.10.2.21", "6.1", "No release for this GPU"),
    ],
)
def test_a_defect_is_called_fixed_only_in_a_release_that_can_be_used(name, version, capability, words):
    [finding] = findings_for({name: version}, [capability])
    assert words in finding.fix
