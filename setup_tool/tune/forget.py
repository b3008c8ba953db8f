"""`tune --forget`, and `tune --share` with no command: they change entries, and measure nothing."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..documents.reports import Forgotten
from ..documents.runs import ModelSetting
from ..documents.stored import TunedModel
from ..environment.locate import locate_to_look
from ..errors import SetupError, file_errors
from ..messages import Progress
from ..options import Options
from ..state.survey import Snapshot, survey, surveyed_again
from ..state.tuned import copies_in
from ..user_python.imprint_runtime.tuned.identity import Digests, Source, matching
from ..user_python.imprint_runtime.tuned.outcomes import TRIES_FILE
from ..wheels.cache import Cache
from .record import delete_abandoned
from .save import change_shared, changing, file_to_keep


def forget(names: Sequence[str], options: Options, progress: Progress) -> Forgotten:
    """With no names, all of them. The project's file loses this kind of machine's entries for those."""
    delete_abandoned(Cache(options.cache_dir).folder)
    snapshot, warnings = _survey(options), list[str]()
    here, data_dir, shared_file = snapshot.tuned_here, snapshot.settings.data_dir, snapshot.settings.shared.file
    file, digests = snapshot.settings.tuned, Digests(str(data_dir), may_write=False)
    own = file.document.models
    forgotten = here.with_shared([], here.wanted()) + own if shared_file else own
    if names:
        named = [model for name in names for model in _named(name, forgotten, digests)]
        forgotten = [model for model in forgotten if model in named]
    listed = here.as_settings([model for model in here.with_shared(own, forgotten) if model in forgotten])
    with file_errors(data_dir):
        (data_dir / TRIES_FILE).unlink(missing_ok=True)

    def without_them(models: list[TunedModel]) -> list[TunedModel]:
        return [model for model in models if model not in forgotten]

    if forgotten or file.unreadable or file.flaw or (copies_in(data_dir) and not own):
        with changing(snapshot, warnings) as store:
            store.models[:] = without_them(store.models)
    if shared_file:
        warnings += change_shared(snapshot, shared_file, without_them, progress)
    return _reply(snapshot, shared_file, warnings, listed)


def share_all(options: Options, progress: Progress) -> Forgotten:
    """The machine's live entries take the place of those that they come before, and of those that have lapsed."""
    snapshot = _survey(options)
    file, here = file_to_keep(snapshot, may_make=True), snapshot.tuned_here
    live = [model for model in snapshot.settings.tuned.document.models if not here.why_lapsed(model)]
    if not (file and live):
        fix = "Give a command, as in `imprint-setup tune --share -- python app.py`."
        raise SetupError("not_tuned", "No model is tuned here, so there is nothing to share.", fix)

    def with_them(models: list[TunedModel]) -> list[TunedModel]:
        tuned_anew = {model.model for model in live} | {model.sha256 for model in live}
        lapsed = [model for model in models if {model.model, model.sha256} & tuned_anew and here.why_lapsed(model)]
        return [model for model in here.with_shared(live, models) if model not in lapsed]

    return _reply(snapshot, file, change_shared(snapshot, file, with_them, progress), [])


def _survey(options: Options) -> Snapshot:
    environment = locate_to_look(options)
    environment.require()
    snapshot = survey(options, environment)
    if snapshot.settings.shared.fault:
        raise snapshot.settings.shared.fault
    return snapshot


def _reply(before: Snapshot, shared_file: Path | None, warnings: list[str], forgotten: list[ModelSetting]) -> Forgotten:
    here, file = surveyed_again(before).tuned_here, str(shared_file) if shared_file else None
    return Forgotten(forgotten=forgotten, models=here.as_settings(here.entries), warnings=warnings, shared_file=file)


def _named(name: str, saved: Sequence[TunedModel], digests: Digests) -> list[TunedModel]:
    """Those with that content or that path; or else those whose path ends so."""
    named = []
    for model in saved:
        has_its_content = os.path.isfile(name) and matching([model.entry], Source(name), digests)
        if has_its_content or model.model in (name, os.path.abspath(name)):
            named.append(model)
    named = named or [model for model in saved if model.model.endswith(os.sep + name.replace("/", os.sep))]
    if not named:
        fix = "`imprint-setup status` lists them. For a program of pipx or `uv tool`, add `--python PROGRAM`."
        raise SetupError("not_tuned", f"{name} is no tuned model of this environment.", fix)
    return named
