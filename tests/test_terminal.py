"""What a person at a terminal sees."""

import os
import re
import subprocess
from contextlib import suppress

import pytest

from .kit.world import TOOL, posix_only

COLOUR = re.compile(r"\x1b\[[\d;]*3\dm")


def on_a_terminal(world, *arguments, **env):
    ours, theirs = os.openpty()
    env = {name: value for name, value in world.env.items() if "COLOR" not in name} | {"TERM": "xterm", **env}
    shown = b""
    with subprocess.Popen([*TOOL, *arguments], cwd=world.folder, env=env, stdout=theirs, stderr=theirs):
        os.close(theirs)
        with open(ours, "rb", buffering=0) as screen, suppress(OSError):  # Linux ends a terminal with EIO
            while block := screen.read(4096):
                shown += block
    return shown.decode()


@posix_only
def test_a_terminal_gets_a_bar_colour_and_wrapped_lines_and_a_pipe_gets_none(world):
    world.set_driver("12.8")
    first = on_a_terminal(world, COLUMNS="80")
    assert "━" in first and COLOUR.search(first)
    plain = on_a_terminal(world, COLUMNS="80", NO_COLOR="1")
    assert not COLOUR.search(plain)
    labels = [line[:13].strip() for line in plain.splitlines() if not line.startswith(" ")]
    assert labels == ["Environment", "Options", "CPU only", "Why", "Next"]
    assert "[driver_too_old]" in plain
    assert max(len(line) for line in plain.splitlines() if "/" not in line) <= 80
    piped = world.text("--venv", "other", "--cache-dir", "empty")
    assert "[driver_too_old]" in piped.err
    assert "Downloading" in piped.err and "\x1b" not in piped.out + piped.err


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_reader_that_leaves_changes_neither_the_work_nor_the_exit_code(world, stream):
    world.set_driver("12.8")
    for arguments, code in (([], 0), (["status", "--json"], 0), (["--require-gpu"], 3), (["--no-such-flag"], 2)):
        with world.start(*arguments) as process:
            getattr(process, stream).close()
            other = (process.stderr if stream == "stdout" else process.stdout).read()
        assert (process.returncode, "pipe" in other) == (code, False)
    assert "onnxruntime" in world.installed


@pytest.mark.parametrize(("typed", "offered"), [("up", ["update"]), ("update --profile g", ["gpu"])])
def test_the_shell_completes(world, typed, offered):
    words = f"imprint-setup {typed}"
    run = world.text(_IMPRINT_SETUP_COMPLETE="bash_complete", COMP_WORDS=words, COMP_CWORD=words.count(" "))
    assert run.out.split() == [f"plain,{word}" for word in offered]
