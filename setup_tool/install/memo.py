"""The answer to "nothing has changed", from the standard library alone.

A run that found nothing to do leaves its reply in the cache, with the driver's answer and a stamp of every file that
it read. The same request gets that reply again while all of those are the same. On any doubt there is no answer here.
"""

import hashlib
import json
import os
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .._plumbing.system import boot_id, default_cache_folder, stamp
from ..environment.program import Program, ask_program
from ..host.driver import Driver, detect

FOLDER = "runs-v1"
# The starts of the names of the variables that a reply can rest on.
_OF_THE_GPU = ("CUDA_", "VK_", "ORT_", "LD_")
_OF_PYTHON = ("PYTHON", "PATH", "HOME", "XDG_", "VIRTUAL_ENV", "CONDA_")
_OF_PROJECTS = ("UV_", "POETRY_", "PDM_", "PIPENV_", "WORKON_HOME", "PIXI_", "HATCH_")
_OF_NOTEBOOKS = ("JPY_", "MPLBACKEND")
_VARIABLES = ("IMPRINT_", *_OF_THE_GPU, *_OF_PYTHON, *_OF_PROJECTS, *_OF_NOTEBOOKS)
_CLOCK_TICK = 20_000_000  # nanoseconds by which a file's time can lag the clock
_MOST_KEPT = 64

Stamps = dict[str, list[int] | None]


class Asked(NamedTuple):
    """What a plainly started interpreter said."""

    python: str
    program: Program
    always: bool  # it is asked again even if no file has changed: start-up code can go by anything


class Memo:
    def __init__(
        self, request: Sequence[str], cache: str | os.PathLike[str] | None, *, for_any_folder: bool = False
    ) -> None:
        """With `for_any_folder`, the reply does not rest on the working folder."""
        self.cache = cache
        self._for_any_folder = for_any_folder
        self._started = time.time_ns()
        self._path: str | None = None
        self.context: dict[str, Any] = {}  # what the caller needs besides the document to answer again
        variables = sorted((name, value) for name, value in os.environ.items() if name.startswith(_VARIABLES))
        user = getattr(os, "geteuid", int)()  # Windows has none
        with suppress(OSError):  # the working folder may be gone
            folder = None if for_any_folder else os.getcwd()
            asked = json.dumps([list(request), variables, folder, sys.executable, __file__, user, boot_id()])
            name = hashlib.sha256(asked.encode()).hexdigest()
            self._path = os.path.join(cache or default_cache_folder(), FOLDER, f"{name}.json")

    @classmethod
    def of_command_line(cls) -> "Memo":
        """The commands of `run` share a reply if they have the same words that can decide the environment."""
        words, cache = our_arguments(), os.environ.get("IMPRINT_CACHE_DIR")
        for before, word in zip(["", *words], words, strict=False):
            if before == "--cache-dir" or word.startswith("--cache-dir="):
                cache = word.removeprefix("--cache-dir=")
        command = sys.argv[len(words) + 1 :]  # from `--` on
        if "run" not in command:  # only after `uv run` and the like does more than the first word decide
            command = command[:2]
        return cls([*words, *command], cache)

    def switch_off(self) -> None:
        self._path = None

    def recall(self) -> Any:
        """The `document` that was kept, with its context; or None."""
        if not (self._path and os.path.isfile(self._path)):
            return None
        with suppress(OSError, ValueError, RecursionError, KeyError):
            kept = json.loads(_checked_content(self._path))
            if not (_are_unchanged(kept["files"]) and self._has_the_same_answer(**kept["asked"])):
                return None
            if kept["driver"] is None or kept["driver"] == json.dumps(detect()):
                return kept["reply"]
        return None

    def keep(self, document: object, files: Iterable[str], driver: Driver | None, asked: Asked) -> None:
        paths = list(files)
        for name, module in list(sys.modules.items()):  # our own code, too
            if name.startswith(__name__.partition(".")[0]) and getattr(module, "__file__", None):
                paths.append(str(module.__file__))
        stamps = self._stamps(paths)
        if stamps is None or self._path is None:
            return
        places = None if asked.always else self._stamps([os.path.dirname(asked.python), *asked.program.places_read])
        kept = {
            "reply": {**self.context, "document": document},
            "files": stamps,
            "driver": driver and json.dumps(driver),
            "asked": {"python": asked.python, "answer": _essentials(asked.program), "places": places},
        }
        content = json.dumps(kept).encode()
        with suppress(OSError):
            folder = os.path.dirname(self._path)
            os.makedirs(folder, exist_ok=True)
            _forget_oldest(folder, _MOST_KEPT)
            draft = f"{self._path}.{os.urandom(4).hex()}"
            with open(draft, "xb") as file:
                file.write(hashlib.sha256(content).hexdigest().encode() + b"\n" + content)
            os.replace(draft, self._path)

    def _stamps(self, paths: Iterable[str]) -> Stamps | None:
        """None if a file has changed during this run, which may have read it before that."""
        stamps = {path: stamp(path) for path in paths}
        if any(each and max(each[:2]) > self._started - _CLOCK_TICK for each in stamps.values()):
            return None
        return stamps

    def _has_the_same_answer(self, python: str, answer: list[object], places: Stamps | None) -> bool:
        """The working folder is among the places, and changes often. So a change costs a question, and not a run."""
        if places and _are_unchanged(places):
            return True
        program = ask_program(python, for_any_folder=self._for_any_folder)
        return program is not None and _essentials(program) == answer


def our_arguments() -> list[str]:
    words = sys.argv[1:]
    return words[: words.index("--")] if "--" in words else words


def forget(cache: str | os.PathLike[str]) -> None:
    folder = os.path.join(cache, FOLDER)
    with suppress(OSError):
        _forget_oldest(folder, 0)
        os.rmdir(folder)


def _forget_oldest(folder: str, kept: int) -> None:
    """Only a file that starts with its own checksum is ours."""
    named_as_ours = []
    for name in os.listdir(folder):
        if name[64:].startswith(".json") and os.path.isfile(os.path.join(folder, name)):
            named_as_ours.append(os.path.join(folder, name))
    for path in sorted(named_as_ours, key=os.path.getmtime, reverse=True)[kept:]:
        if _checked_content(path):
            os.unlink(path)


def _checked_content(path: str) -> bytes:
    """Empty if the checksum is wrong."""
    with open(path, "rb") as file:
        checksum, _, content = file.read().partition(b"\n")
    return content if checksum == hashlib.sha256(content).hexdigest().encode() else b""


def _are_unchanged(stamps: Stamps) -> bool:
    return all(stamp(path) == before for path, before in stamps.items())


def _essentials(program: Program) -> list[object]:
    return [program.file, program.hook_ran, program.path]
