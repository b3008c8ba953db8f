"""All that we say inside a program goes to stderr, since its stdout may carry a protocol."""

from __future__ import annotations

import os
import sys

from .records import SITE, find_home


def print_to_stderr(*values: object, **_: object) -> None:
    """Has the signature of `print`, so that it can stand in for it in one of ONNX Runtime's modules."""
    try:
        sys.stderr.write(" ".join(map(str, values)) + "\n")
    except (AttributeError, OSError, ValueError):  # a program may have no stderr
        return


def warn(message: str) -> None:
    """A model's name can hold anything, and must not steer a terminal."""
    text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in message)
    print_to_stderr(f"imprint-setup: {text}")


def advice(command: str, home: str) -> str:
    python = _python_of(home)
    tool = f"{python} -m setup_tool" if _came_with_an_application() else "imprint-setup"
    return f"Run `{tool} {command} --python {python}`."


def short_command(command: str) -> str:
    """One of our commands, for a hint. It names the environment only where it has to name its Python anyway."""
    if not _came_with_an_application():
        return f"`imprint-setup {command}`"
    python = _python_of(find_home())
    return f"`{python} -m setup_tool {command} --python {python}`"


def _came_with_an_application() -> bool:
    """Such an install does not put the command on PATH."""
    return os.path.isdir(os.path.join(SITE, "setup_tool"))


def _python_of(home: str) -> str:
    """That of our environment. Under `uv run --with`, the program's own is a temporary one."""
    python = os.path.join(os.path.dirname(home), "Scripts\\python.exe" if sys.platform == "win32" else "bin/python")
    if not os.path.isfile(os.path.join(os.path.dirname(home), "pyvenv.cfg")):
        python = sys.executable
    return f'"{python}"' if " " in python else python
