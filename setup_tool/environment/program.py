"""Asks a plainly started interpreter which onnxruntime it would import. No list of places could predict that."""

import os
from typing import NamedTuple

from .. import user_python
from .._plumbing.children import Child

_SCRIPT = os.path.join(os.path.dirname(user_python.__file__), "program.py")
_RUN_SCRIPT = "import sys; exec(open(sys.argv[1], 'rb').read())"


class Program(NamedTuple):
    file: str | None  # that `import onnxruntime` runs
    hook_ran: bool  # and did not fail
    path: list[str]  # sys.path
    start_up_files: list[str]  # the modules that ran before the program's first line

    @property
    def root(self) -> str | None:
        """The entry of its path that `file` is in."""
        if self.file is None:
            return None
        folder, name = os.path.split(self.file)
        return os.path.dirname(folder) if name.startswith("__init__.") else folder

    @property
    def places_read(self) -> list[str]:
        """The files and folders that the answer rests on."""
        return [*self.path, *self.start_up_files, *filter(None, [self.file])]


def ask_program(python: str, *, for_any_folder: bool = False) -> Program | None:
    """None if Python does not start with the user's variables.

    With `for_any_folder`, the working folder is not on its path, as it is not for an installed application.
    """
    import ast

    flags = ["-B", "-P"] if for_any_folder else ["-B"]
    try:
        output = Child([python, *flags, "-c", _RUN_SCRIPT, _SCRIPT, user_python.MARK], timeout=60).wait().text
    except OSError:
        return None
    _, mark, rest = output.rpartition(user_python.MARK)
    if not mark:
        return None
    said = ast.literal_eval(rest.partition("\n")[0])
    return Program(
        file=said["file"] and os.path.abspath(_respelt(said["file"])),
        hook_ran=said["hook_ran"],
        path=[_respelt(entry) or os.curdir for entry in said["path"]],
        start_up_files=list(map(_respelt, said["start_up_files"])),
    )


def _respelt(path: str) -> str:
    """A program in an ASCII locale has escapes for the letters that we decode."""
    return os.fsdecode(os.fsencode(path))
