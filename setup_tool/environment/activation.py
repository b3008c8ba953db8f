"""What a user's command gets from an environment: its variables, and the program that its first word means.

`run` needs this when there is nothing to do, so it imports next to nothing.
"""

import os
import shutil
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .._plumbing.words import quoted
from ..errors import SetupError

if TYPE_CHECKING:
    from pathlib import Path

    from .locate import Environment


def means_python(name: str) -> bool:
    """Whether a command's first word stands for the environment's Python."""
    return name in ("python", "python3") or (name.endswith(".py") and os.path.isfile(name))


class Activation(NamedTuple):
    root: str
    python: str
    scripts: str
    is_venv: bool
    data_dir: str
    has_usual_data_dir: bool
    is_a_scripts: bool

    @classmethod
    def of(cls, environment: "Environment", data_dir: "Path") -> "Activation":
        python = environment.python
        return cls(
            root=str(environment.root),
            python=python.executable,
            scripts=python.scheme["scripts"],
            is_venv=python.is_venv,
            data_dir=str(data_dir),
            has_usual_data_dir=data_dir == environment.home,
            is_a_scripts=environment.is_a_scripts,
        )

    def variables(self) -> dict[str, str]:
        """Our own variables, as activating the environment would change them."""
        folders = [os.path.dirname(self.python), self.scripts]
        variables = dict(os.environ)
        variables.pop("VIRTUAL_ENV", None)
        if self.is_venv:
            variables["VIRTUAL_ENV"] = self.root
            variables.pop("PYTHONHOME", None)
        elif os.path.isdir(os.path.join(self.root, "conda-meta")):
            variables["CONDA_PREFIX"] = self.root
            if os.name == "nt":
                folders.append(os.path.join(self.root, "Library", "bin"))
        variables["PATH"] = os.pathsep.join([*dict.fromkeys(folders), os.environ.get("PATH", os.defpath)])
        if not self.has_usual_data_dir or "IMPRINT_DATA_DIR" in variables:
            variables["IMPRINT_DATA_DIR"] = self.data_dir
        return variables

    def resolved(self, command: Sequence[str], variables: Mapping[str, str]) -> list[str]:
        """The command with its program's full path. `python`, and a script's name, mean the environment's Python."""
        name = command[0]
        if means_python(name):
            arguments = command if name.endswith(".py") else command[1:]
            if arguments and arguments[0].endswith(".py") and not os.path.isfile(arguments[0]):
                raise SetupError("command_missing", f"There is no script {arguments[0]}.", "Check its path.")
            uv = shutil.which("uv") if self.is_a_scripts else None  # which installs what the script has come to need
            return [uv, "run", "--quiet", "--script", *arguments] if uv else [self.python, *arguments]
        if name.endswith(".ipynb") and os.path.isfile(name):
            fix = f"Give `jupyter execute {quoted(name)}` as the command."
            raise SetupError("command_missing", f"{name!r} is a notebook.", fix)
        program = shutil.which(name, path=variables["PATH"])
        if program is None and "=" in name:
            message = f"{name!r} sets a variable, which only a shell understands."
            raise SetupError("command_missing", message, "Put it before `imprint-setup`, and the command gets it too.")
        if program is None and os.path.isfile(name):
            fix = f"Give it as {quoted(os.path.abspath(name))}, or put its interpreter first. It may need `chmod +x`."
            raise SetupError("command_missing", f"{name!r} is a file, but no program that can be started.", fix)
        if program is None:
            message = f"{name!r} is no script here, and no program in {self.root} or on PATH."
            raise SetupError("command_missing", message, "Give the command as you would type it, after `--`.")
        return [program, *command[1:]]
