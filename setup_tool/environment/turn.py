"""Gives one run at a time an environment that is whole: recovered if need be, and created if missing."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import SetupError, file_errors
from ..messages import Event, Progress
from ..storage import nearest_existing
from . import journal
from .interpreter import describe
from .locate import UNFINISHED, Environment, venv_python

_LOCK = "lock"
_HOLDER = "holder"


@contextmanager
def take_turn(environment: Environment, progress: Progress) -> Iterator[None]:
    from filelock import FileLock, Timeout

    home = environment.home
    lock = FileLock(home / _LOCK)
    announced = None
    with file_errors(home):
        while not lock.is_locked:
            home.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0.2)
            except FileNotFoundError:  # a run that failed to create the environment has just removed it
                continue
            except Timeout:
                if (holder := _holder(home)) and holder != announced:
                    progress(Event("step", f"Waiting for imprint-setup (pid {holder}) to finish here"))
                    announced = holder
    try:
        with suppress(OSError):  # only a courtesy, and a full disk must not stop recovery
            (home / _HOLDER).write_text(str(os.getpid()))
        if journal.recover(home):
            progress(Event("step", "Undid the changes of a run that was cut short"))
        yield
    finally:
        with suppress(OSError):
            (home / _HOLDER).unlink()
        lock.release()


@contextmanager
def own(environment: Environment, progress: Progress) -> Iterator[Environment]:
    """A turn on the environment, which is created if missing and removed again if that run fails."""
    root = environment.root
    outermost = nearest_existing(root)
    fresh = False
    try:
        with take_turn(environment, progress):
            if environment.exists:
                yield environment
                return
            fresh = os.listdir(root) == [environment.home.name]
            try:
                if environment.unfinished or not (root / "pyvenv.cfg").exists():
                    progress(Event("step", f"Creating {root}"))
                    _create(environment)
                yield Environment(root, environment.home, describe(venv_python(root)), exists=True)
            except BaseException:
                if fresh:
                    _empty(environment)
                raise
            (environment.home / UNFINISHED).unlink(missing_ok=True)
    except BaseException:
        with suppress(OSError):
            if fresh:
                (environment.home / _LOCK).unlink(missing_ok=True)
                for folder in (environment.home, root, *root.parents):
                    if folder == outermost:
                        break
                    folder.rmdir()
        raise


def _holder(home: Path) -> str | None:
    try:
        return (home / _HOLDER).read_text()
    except OSError:
        return None


def _create(environment: Environment) -> None:
    import venv

    with file_errors(environment.root):
        (environment.home / UNFINISHED).touch()
        try:
            venv.EnvBuilder(symlinks=os.name != "nt").create(environment.root)
        except ValueError as error:
            raise SetupError("not_an_environment", str(error), "Give --venv another folder.") from error


def _empty(environment: Environment) -> None:
    """Everything but the lock that we hold. The marker goes last, in case we are killed on the way."""
    marker = environment.home / UNFINISHED
    for path in (*environment.root.iterdir(), *environment.home.iterdir()):
        if path not in (environment.home, environment.home / _LOCK, marker):
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):
                path.unlink()
    marker.unlink(missing_ok=True)
