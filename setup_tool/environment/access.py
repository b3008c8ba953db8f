"""Gives one run at a time an environment that is whole: recovered if need be, and created if missing."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from .._plumbing.children import Child
from .._plumbing.files import make_folder, nearest_existing, prune, share_like, writable
from .._plumbing.system import uninterrupted
from .._plumbing.words import quoted
from ..errors import SetupError, file_errors
from ..messages import Event, Progress
from ..options import Options
from ..project.tools import POETRY, ToolError
from . import journal
from .interpreter import describe
from .locate import UNFINISHED, Environment, config_stamp, locate_for_run, of_interpreter, venv_python

LOCK_FILE = "lock"


@contextmanager
def prepared(options: Options, progress: Progress) -> Iterator[Environment]:
    with file_errors():
        yield recovered(options, progress)


def recovered(options: Options, progress: Progress) -> Environment:
    """The environment that a run may change, after undoing whatever a killed run left.

    Call this before importing `install`: if we live in the target, its libraries may be half moved out of it.
    """
    environment = locate_for_run(options)
    if environment.exists and environment.python.externally_managed:
        message = f"{environment.python.executable} is managed by its distributor (EXTERNALLY-MANAGED)."
        raise SetupError("externally_managed", message, "Use a virtual environment: --venv DIR creates one.")
    if journal.leftovers(environment.home) and writable(environment.home) and not options.dry_run:
        with locked(environment, progress):
            return locate_for_run(options)
    return environment


@contextmanager
def made_by_its_tool(environment: Environment, options: Options, progress: Progress) -> Iterator[Environment]:
    """Has the project's tool make a missing environment. If the run is then refused, it is removed again."""
    search = environment.search
    if environment.exists or environment.unfinished or search is None or search.tool is None:
        yield environment
        return
    tool, started = search.tool, time.time_ns()
    progress(Event("step", f"Asking {tool.name} to make the environment"))
    try:
        python = tool.make_environment(search.folder, offline=options.offline)
    except ToolError as error:
        message = f"{tool.name} could not make the environment: {error}."
        raise SetupError("no_environment", message, f"Run `{tool.install_command()}`, and then this again.") from None
    made = of_interpreter(str(python or venv_python(search.place)))
    if made.is_the_systems and not made.home.is_dir():
        fix = f"To give it one, run {tool.to_get_a_venv or f'`{tool.install_command()}`'}."
        if tool is POETRY and not made.python.externally_managed:  # as in many images
            fix = f"To set that one up, run `imprint-setup --python {quoted(made.python.executable)}`. {fix}"
        message = f"{tool.name} has no environment for this project, and runs it with {made.python.executable}."
        raise SetupError("environment_unclear", message, fix)
    made = replace(made, stands_apart=environment.stands_apart, is_a_scripts=environment.is_a_scripts)
    try:
        yield replace(made, search=replace(search, place=made.root, warnings=()))
    except SetupError as error:
        is_new = made.config_stamp is not None and made.config_stamp[1] >= started
        is_in_use = (made.home / "runtime.json").exists()  # another run has set it up meanwhile
        if error.code in ("python_unsupported", "command_missing") and is_new and not is_in_use:
            shutil.rmtree(made.root, ignore_errors=True)
        raise


@contextmanager
def locked(environment: Environment, progress: Progress) -> Iterator[None]:
    """Holds the environment's file lock."""
    from filelock import FileLock, Timeout

    home = environment.home
    lock = FileLock(home / LOCK_FILE)
    has_waited = False
    with file_errors(home):
        while not lock.is_locked:
            try:
                if environment.exists:
                    require_unchanged(environment)
                make_folder(home)
                lock.acquire(timeout=0.2)
            except FileNotFoundError:  # another run has just removed the folder
                continue
            except Timeout:
                if not has_waited:
                    progress(Event("step", f"Waiting for another imprint-setup to finish in {environment.root}"))
                has_waited = True
    try:
        with suppress(OSError):
            share_like(home / LOCK_FILE, home.stat())
        if journal.recover(home):
            progress(Event("step", "Undid the changes of a run that was cut short"))
        yield
    finally:
        lock.release()
        if environment.config_stamp and not (environment.root / "pyvenv.cfg").exists():
            # It was deleted, and we have made folders again. No installer makes an environment in what is not empty.
            _remove_empty(home, short_of=environment.root.parent)


def require_unchanged(environment: Environment) -> None:
    """A project's installer deletes an environment, and makes it again, without a word to us."""
    if environment.config_stamp not in (None, config_stamp(environment.root)):
        message = f"{environment.root} was deleted or made again during the run."
        raise SetupError("no_environment", message, "Run again once it is there.")


@contextmanager
def locked_and_created(environment: Environment, progress: Progress) -> Iterator[Environment]:
    """Creates the environment if it is missing. If the run then fails, only what it created is removed."""
    if environment.exists:
        with locked(environment, progress):
            yield environment
        return
    root, home = environment.root, environment.home
    outermost = nearest_existing(home)
    try:
        with locked(environment, progress):
            before, created = {*root.iterdir(), *home.iterdir()}, None
            try:
                if environment.unfinished or not (root / "pyvenv.cfg").exists():
                    progress(Event("step", f"Creating {root}"))
                    _create(environment)
                created = config_stamp(root)
                yield replace(environment, python=describe(venv_python(root)), exists=True, config_stamp=created)
            except BaseException:
                is_still_ours = created in (None, config_stamp(root))  # and not one that has taken its place
                if is_still_ours and before.isdisjoint([root / "pyvenv.cfg", home / UNFINISHED]):
                    uninterrupted(lambda: _remove_all_but(before, environment))
                raise
            (home / UNFINISHED).unlink(missing_ok=True)
    except BaseException:
        if outermost != home:
            _remove_empty(home, short_of=outermost)
        raise


def _remove_empty(home: Path, short_of: Path) -> None:
    """Removes `.imprint` if it has nothing but the file lock, and then the folders that this leaves empty."""
    with suppress(OSError):
        if not home.is_symlink() and os.listdir(home) in ([], [LOCK_FILE]):
            (home / LOCK_FILE).unlink(missing_ok=True)
            prune([str(home)], keep=[str(short_of)])


def _create(environment: Environment) -> None:
    (environment.home / UNFINISHED).touch()
    command = [environment.python.executable, "-I", "-m", "venv", "--without-pip", str(environment.root)]
    run = Child(command, timeout=120, with_stderr=True).wait()
    if run.code != 0:
        cause = run.text.strip().rpartition("\n")[2].removeprefix("Error: ")
        raise SetupError("not_an_environment", f"Could not create {environment.root}: {cause}", "Name another folder.")


def _remove_all_but(before: set[Path], environment: Environment) -> None:
    """The marker goes last, in case we are killed on the way."""
    marker = environment.home / UNFINISHED
    for path in {*environment.root.iterdir(), *environment.home.iterdir()} - before - {marker}:
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()
    marker.unlink(missing_ok=True)
