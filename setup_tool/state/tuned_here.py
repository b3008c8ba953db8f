"""What holds on this machine of its own entries and of its project's, and what --require-tuned makes of that."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._plumbing import reads
from .._plumbing.words import listed
from ..documents import storage
from ..documents.runs import ModelSetting
from ..documents.stored import SessionOutcome, SessionOutcomes, TunedModel
from ..environment.locate import Environment
from ..errors import SetupError
from ..messages import Reason
from ..user_python.imprint_runtime import cores, records
from ..user_python.imprint_runtime.decision import Decision
from ..user_python.imprint_runtime.tuned import identity, outcomes, store
from ..user_python.imprint_runtime.tuned.shared import in_force, machine_of
from .settings import Settings
from .shared import is_a_path

TUNE_AGAIN = "Tune its program again, or run `imprint-setup tune --forget`."
_NO_SHARED_COPY = "its rewritten copy has not been made here, which takes a run that has the model and can fetch onnx"


class TunedHere:
    def __init__(self, settings: Settings, environment: Environment, decision: Decision) -> None:
        self._settings, self._environment, self._decision = settings, environment, decision
        self._digests = identity.Digests(str(settings.data_dir), may_write=False)
        self.folders = [str(settings.data_dir), *records.shared_folders(str(environment.home), str(settings.data_dir))]

    @property
    def roots(self) -> list[str]:
        """The folders in which the paths of the project's file start."""
        file = self._settings.shared.file
        return [*self._environment.python.own_sites_first, *([str(file.parent)] if file else [])]

    def wanted(self) -> list[TunedModel]:
        """The project's entries for every kind of machine. A model that is found here has its full path."""
        shared = self._settings.shared
        if shared.file is None:
            return list(shared.wanted)
        return [model.model_copy(update={"model": self._place_of(model) or model.model}) for model in shared.wanted]

    def _place_of(self, model: TunedModel) -> str | None:
        """One outside the project is where a program has loaded it."""
        if is_a_path(model.model):
            paths = [os.path.normpath(os.path.join(root, model.model)) for root in reversed(self.roots)]
            return next(filter(reads.is_file, paths), None)
        for session in sessions_in(self._settings.data_dir) if model.rewrites else ():
            if identity.matching([model.entry], identity.Source(session.model), self._digests):
                return session.model
        return None

    def shared(self, own: Sequence[TunedModel], taken: Sequence[TunedModel]) -> list[TunedModel]:
        """Those of `taken` that programs go by."""
        entries = in_force([model.entry for model in taken], [model.entry for model in own], self._decision)
        return [model for model in taken if model.entry in entries]

    def models(self) -> list[ModelSetting]:
        """A count of tries is of interest only while its model has no entry."""
        entries = self._entries()
        settled = {model.sha256 for model in entries if not (model.tries or self.why_lapsed(model))}
        return self.as_settings([model for model in entries if not (model.tries and model.sha256 in settled)])

    def _entries(self) -> list[TunedModel]:
        own = self._settings.tuned.document.models if self._environment.exists else []
        return [*own, *self.shared(own, self._settings.shared.taken)]

    def as_settings(self, models: Sequence[TunedModel]) -> list[ModelSetting]:
        settings = []
        for model in models:
            lapsed = self.why_lapsed(model)
            state: dict[str, Any] = {"applies": not (lapsed or model.tries), "source": "tune", "lapsed": lapsed}
            state |= {"holds_for": model.holds_for, "shared": bool(model.machine)}
            as_is = store.why_as_is(model.entry) if model.as_is else None
            settings.append(ModelSetting(model=model.model, **model.setting._asdict(), as_is=as_is, **state))
        return settings

    def why_lapsed(self, model: TunedModel) -> str | None:
        lapsed = store.why_lapsed(model.entry, self._decision) or self.why_replaced(model)
        if lapsed or not model.rewrites or self.copy_of(model, self.folders):
            return lapsed
        return _NO_SHARED_COPY if model.machine else store.NO_COPY

    def copy_of(self, model: TunedModel, folders: Sequence[str]) -> str | None:
        """Its rewritten copy, if one of the folders has that whole."""
        for folder in folders:
            path = store.copy_path(folder, str(model.copy_sha256))
            with reads.about("records"):
                reads.note(path)
            if store.has_its_copy(model.entry, folder, self._digests):
                return path
        return None

    def why_replaced(self, model: TunedModel) -> str | None:
        """A file that is gone may have been moved, and programs know it anywhere."""
        with suppress(ValueError):  # it is no path
            if not (os.path.isabs(model.model) and model.sha256):
                return None
            source = identity.Source(model.model)
            with reads.about("records"):
                reads.note(model.model, *map(source.data_file, model.data_files))
            if os.path.isfile(model.model) and not identity.matching([model.entry], source, self._digests):
                return store.IS_REPLACED
        return None

    def why_not_tuned(self, why_no_hook: str | None) -> Reason | None:
        """A model that the project has lost since another machine tuned it is not asked for."""
        entries = [model for model in self._entries() if not model.tries]
        faults = [why_no_hook or self._why_of_no_use(model) for model in entries]
        live = [model for model, fault in zip(entries, faults, strict=True) if fault is None]
        wanted = self.wanted()
        needed = [model for model in wanted if os.path.isabs(model.model) or not is_a_path(model.model)]
        lacking = {}
        for model in needed if live else [*wanted, *entries]:
            if not any(_is_about(other, model) for other in live):
                own_faults = [fault for other, fault in zip(entries, faults, strict=True) if _is_about(other, model)]
                kinds = sorted({other.machine for other in wanted if _is_about(other, model)})
                lacking[model.model] = own_faults[-1] if own_faults else self._why_none_of(kinds)
        if live and not lacking:
            return None
        message = " ".join(f"{name} is not tuned here: {why}." for name, why in lacking.items())
        fix = "Run `imprint-setup tune -- COMMAND`, or a bare `imprint-setup tune` if the project has a tune-command."
        if wanted:
            fix += f" Do that on such a machine, and commit {records.SHARED_FILE}."
        if wanted != list(self._settings.shared.taken) or _NO_SHARED_COPY in lacking.values():
            fix = "Run `imprint-setup` in the project, with its models in place. For an image, do so in the build."
        return Reason("not_tuned", message or "No model is tuned here.", fix)

    def _why_of_no_use(self, model: TunedModel) -> str | None:
        """Only a session can tell its workers and its own threads."""
        why = self.why_lapsed(model) or store.why_switched_off(model.provider)
        if not why and model.holds_for and model.holds_for["cores"] != cores.usable():
            return f"it was tuned for {store.in_words(model.holds_for)}, and programs may use {cores.usable()}"
        return why

    def _why_none_of(self, kinds: list[str]) -> str:
        here = machine_of(self._decision)
        if here in kinds:
            return f"no run has read the new {records.SHARED_FILE}"
        return f"it was tuned on {listed(kinds)}, and this is {here}"


def _is_about(entry: TunedModel, model: TunedModel) -> bool:
    return entry.model == model.model or (entry.sha256, entry.data_files) == (model.sha256, model.data_files)


def sessions_in(data_dir: Path) -> list[SessionOutcome]:
    with reads.about("records"), suppress(SetupError):  # it is only a note
        return storage.read(data_dir / outcomes.FILE, SessionOutcomes).document.sessions
    return []


def warnings_on_lapsed(settings: Sequence[ModelSetting]) -> list[str]:
    """None for a model that has been tuned since, as on this machine's GPU. Threads make up for no provider."""
    tuned = {(each.model, not each.holds_for) for each in settings if each.applies and each.source == "tune"}
    warnings = []
    for setting in settings:
        if setting.lapsed and not setting.as_is and (setting.model, not setting.holds_for) not in tuned:
            warnings.append(f"The tuned setting of {setting.model} has lapsed: {setting.lapsed}.")
    return list(dict.fromkeys(warnings))
