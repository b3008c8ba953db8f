"""Writes what a run leaves behind: the verdict, the saved profile, and what the environment remembers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import SetupError, file_errors
from ..state import State
from ..storage import JsonFile, writable
from .survey import Survey


class Records:
    def __init__(self, survey: Survey) -> None:
        self._survey, self._settings = survey, survey.settings

    @property
    def ran_on_cpu(self) -> bool:
        return self._settings.memory.content.get("ran_on_cpu") == self._survey.fingerprint()

    def require_writable(self) -> None:
        if not writable(self._settings.data_dir):
            raise SetupError(
                "not_writable",
                f"Cannot write to the data folder {self._settings.data_dir}.",
                "Run as a user who may write there, or name another folder with --data-dir.",
            )

    def unsaved(self) -> bool:
        state, settings = self._survey.state, self._settings
        unreadable = state.file.unreadable or settings.saved.unreadable
        return bool(state.unsaved or unreadable or settings.to_save or self._to_remember())

    def save(self) -> list[str]:
        """Returns warnings."""
        warnings = self.save_verdicts()
        if self._settings.to_save or self._settings.saved.unreadable:
            with self._exclusive():
                warnings += _update(JsonFile.read(self._settings.saved.path), self._settings.to_save)
        if remember := self._to_remember():
            warnings += _update(self._settings.memory, remember)
        return warnings

    def save_verdicts(self) -> list[str]:
        state = self._survey.state
        if not (state.unsaved or state.file.unreadable):
            return []
        with self._exclusive():
            current = State(self._settings.data_dir).file
            return _update(current, state.onto(current) if state.unsaved else {})

    def _to_remember(self) -> dict[str, Any]:
        if not writable(self._survey.environment.home):
            return {}
        return self._settings.to_remember | ({} if self.ran_on_cpu else {"ran_on_cpu": self._survey.fingerprint()})

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Several environments can share a data folder."""
        from filelock import FileLock

        folder = self._settings.data_dir
        with file_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / ".data.lock"):
                yield


def _update(file: JsonFile, changes: dict[str, Any]) -> list[str]:
    with file_errors(file.path):
        why = file.unreadable
        warnings = [f"{file.path} was unreadable ({why}), and is kept as {file.set_aside().name}."] if why else []
    if changes:
        file.write(changes)
    return warnings
