"""What holds on this machine of its own entries and of its project's, and what --require-tuned makes of that."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from .._plumbing import reads
from .._plumbing.words import count, listed
from ..documents import storage
from ..documents.runs import ModelSetting
from ..documents.stored import SessionOutcome, SessionOutcomes, TunedModel
from ..environment.locate import Environment
from ..errors import SetupError
from ..messages import Reason
from ..packages import RUNTIMES
from ..user_python.imprint_runtime import cores, records
from ..user_python.imprint_runtime.decision import Decision
from ..user_python.imprint_runtime.tuned import identity, outcomes, store
from ..user_python.imprint_runtime.tuned.store import in_force, machine_of
from .settings import Settings
from .shared import OUTSIDE, is_a_path

TUNE_AGAIN = "Tune its program again, or drop the setting with `imprint-setup tune --forget MODEL`."
_NO_SHARED_COPY = "its rewritten copy has not been made here, which takes a run that has the model and can fetch onnx"


class TunedHere:
    def __init__(self, settings: Settings, environment: Environment, decision: Decision, *, may_write: bool) -> None:
        """`may_write` is about the digests of models, which the command that follows needs again."""
        self._settings, self._environment, self._decision = settings, environment, decision
        self._digests = identity.Digests(str(settings.data_dir), may_write=may_write)
        self.shared_folders = records.shared_folders(str(environment.home), str(settings.data_dir))

    def wanted(self) -> list[TunedModel]:
        """The project's entries for every kind of machine."""
        shared = self._settings.shared
        return self.located(shared.wanted, shared.file) if shared.file else list(shared.wanted)

    def located(self, models: Sequence[TunedModel], file: Path) -> list[TunedModel]:
        """That file's entries, with the full path of each model that is found here."""
        return [model.model_copy(update={"model": self._place_of(model, file) or model.model}) for model in models]

    def _place_of(self, model: TunedModel, file: Path) -> str | None:
        """One outside the project is where a program has loaded it."""
        if is_a_path(model.model):
            roots = [str(file.parent), *self._environment.python.own_sites_first]
            return next(filter(reads.is_file, (os.path.normpath(f"{root}/{model.model}") for root in roots)), None)
        for session in sessions_in(self._settings.data_dir) if model.rewrites else ():
            if identity.matching([model.entry], identity.Source(session.model), self._digests):
                return session.model
        return None

    def with_shared(self, own: Sequence[TunedModel], taken: Sequence[TunedModel]) -> list[TunedModel]:
        """The machine's own entries, and those of the project's that programs go by beside them."""
        entries = in_force([model.entry for model in taken], [model.entry for model in own], self._decision)
        return [*own, *(model for model in taken if model.entry in entries)]

    @cached_property
    def entries(self) -> list[TunedModel]:
        own = self._settings.tuned.document.models if self._environment.exists else []
        return self.with_shared(own, self._settings.shared.taken)

    def as_settings(self, models: Sequence[TunedModel]) -> list[ModelSetting]:
        settings = []
        for model in models:
            lapsed = self.why_lapsed(model)
            waits = model.gpu and self._settings.profile == "cpu"  # for another profile, so nothing is wrong with it
            state: dict[str, Any] = {"applies": not lapsed, "source": "tune", "lapsed": None if waits else lapsed}
            state |= {"holds_for": model.holds_for, "shared": bool(model.machine)}
            as_is = store.why_as_is(model.entry) if model.as_is else None
            settings.append(ModelSetting(model=model.model, **model.setting._asdict(), as_is=as_is, **state))
        return settings

    def why_lapsed(self, model: TunedModel) -> str | None:
        lapsed = store.why_lapsed(model.entry, self._decision) or self.why_replaced(model)
        if lapsed or not model.rewrites or self.copy_of(model):
            return lapsed
        return _NO_SHARED_COPY if model.machine else store.NO_COPY

    def copy_of(self, model: TunedModel, folders: Sequence[str] = ()) -> str | None:
        """Its rewritten copy, if one of these folders has that whole; by default, any that programs look in."""
        for folder in folders or [str(self._settings.data_dir), *self.shared_folders]:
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
        """The machine needs a live entry, and one for each model of the project's file that the project still has."""
        wanted, lacking = self.wanted(), {}
        has_any = not why_no_hook and not all(map(self._why_of_no_use, self.entries))
        for model in filter(self._is_still_needed, wanted) if has_any else [*wanted, *self.entries]:
            why = why_no_hook or self._why_lacking(model, wanted)
            if why:
                lacking[model.model] = why
        if has_any and not lacking:
            return None
        message = " ".join(f"{name} is not tuned here: {why}." for name, why in lacking.items())
        fix = "Run `imprint-setup tune -- COMMAND`, or a bare `imprint-setup tune` if the project has a tune-command."
        if wanted != list(self._settings.shared.taken) or _NO_SHARED_COPY in lacking.values():
            fix = "Run `imprint-setup` in the project, with its models in place. For an image, do so in the build."
        elif any(map(store.why_switched_off, (model.provider for model in self.entries))):
            fix = "Unset that variable."
        elif wanted:
            fix += f" Do that on such a machine, and commit {records.SHARED_FILE}. `tune --forget` drops a model."
        return Reason("not_tuned", message or "No model is tuned here.", fix)

    def _is_still_needed(self, model: TunedModel) -> bool:
        """As far as anything tells: its file is there; or it has no place, and was tuned with this version."""
        if is_a_path(model.model):
            return os.path.isabs(model.model)
        versions = {version for name, version in store.packages_in_force(self._decision).items() if name in RUNTIMES}
        return any(model.packages.get(name) in versions for name in RUNTIMES)

    def _why_lacking(self, model: TunedModel, wanted: Sequence[TunedModel]) -> str | None:
        faults = [self._why_of_no_use(entry) for entry in self.entries if _is_about(entry, model)]
        if faults:
            return faults[-1] if all(faults) else None
        here, kinds = machine_of(self._decision), sorted({each.machine for each in wanted if _is_about(each, model)})
        if here in kinds:
            return f"no run has read the new {records.SHARED_FILE}"
        return f"it was tuned on {listed(kinds)}, and this is {here}"

    def _why_of_no_use(self, model: TunedModel) -> str | None:
        """Only a session can tell its workers and its own threads."""
        why = self.why_lapsed(model) or store.why_switched_off(model.provider)
        if not why and model.holds_for and model.holds_for["cores"] != cores.usable():
            usable = count(cores.usable(), "core")
            return f"it was tuned for {store.in_words(model.holds_for)}, and programs may use {usable}"
        return why


def _is_about(entry: TunedModel, model: TunedModel) -> bool:
    has_its_path = entry.model == model.model and is_a_path(model.model)
    return has_its_path or (entry.sha256, entry.data_files) == (model.sha256, model.data_files)


def sessions_in(data_dir: Path) -> list[SessionOutcome]:
    with reads.about("records"), suppress(SetupError):  # it is only a note
        return storage.read(data_dir / outcomes.FILE, SessionOutcomes).document.sessions
    return []


def warnings_on_lapsed(settings: Sequence[ModelSetting]) -> list[str]:
    """None for a model that has been tuned since, as on this machine's GPU. Threads make up for no provider."""
    tuned = {(each.model, not each.holds_for) for each in settings if each.applies and each.source == "tune"}
    own = {(os.path.basename(each.model), each.lapsed) for each in settings if not each.shared}
    warnings = []
    for setting in settings:
        is_told = setting.shared and (os.path.basename(setting.model).removesuffix(OUTSIDE), setting.lapsed) in own
        if setting.lapsed and not (setting.as_is or is_told) and (setting.model, not setting.holds_for) not in tuned:
            warnings.append(f"The tuned setting of {setting.model} has lapsed: {setting.lapsed}.")
    return list(dict.fromkeys(warnings))
