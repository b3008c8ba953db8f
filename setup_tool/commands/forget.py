"""`tune --forget`: gives a model, or every model, back the providers that its programs name."""

import os
from collections.abc import Sequence
from functools import partial

from ..documents.stored import TunedModel
from ..documents.tuning import Forgotten
from ..environment.locate import locate_to_look
from ..errors import SetupError
from ..host.driver import Probe
from ..options import Options
from ..state.survey import survey
from ..state.tuned import as_settings
from ..tune.record.folder import delete_abandoned
from ..tune.save import change_tuned, without
from ..user_python.imprint_runtime.tuned.identity import Digests, Source, matching
from ..wheels.cache import Cache


def forget(names: Sequence[str], options: Options) -> Forgotten:
    """With no names, all of them."""
    delete_abandoned(Cache(options.cache_dir).folder)
    environment = locate_to_look(options)
    environment.require()
    with Probe() as probe:
        snapshot = survey(options, environment, probe)
    file, data_dir = snapshot.settings.tuned, snapshot.settings.data_dir
    saved = file.document.models
    forgotten = _chosen(names, saved, Digests(str(data_dir), may_write=False))
    warnings = []
    if forgotten or file.unreadable or file.flaw:
        warnings = change_tuned(snapshot, partial(without, forgotten))
    return Forgotten(
        forgotten=as_settings(forgotten, snapshot.decision, data_dir),
        models=as_settings(without(forgotten, saved), snapshot.decision, data_dir),
        warnings=warnings,
    )


def _chosen(names: Sequence[str], saved: Sequence[TunedModel], digests: Digests) -> list[TunedModel]:
    if not names:
        return list(saved)
    chosen: list[TunedModel] = []
    for name in names:
        chosen += without(chosen, _named(name, saved, digests))
    return chosen


def _named(name: str, saved: Sequence[TunedModel], digests: Digests) -> list[TunedModel]:
    """Those with that content or that path; or else those whose path ends so."""
    named = [model for model in saved if _has_same_content(model, name, digests) or _has_whole_name(model, name)]
    named = named or [model for model in saved if _has_name_ending(model, name)]
    if not named:
        raise SetupError("not_tuned", f"{name} has no tuned setting.", "`imprint-setup status` lists those that have.")
    return named


def _has_same_content(model: TunedModel, name: str, digests: Digests) -> bool:
    return os.path.isfile(name) and bool(matching([model.entry], Source(name), digests))


def _has_whole_name(model: TunedModel, name: str) -> bool:
    return model.model in (name, os.path.abspath(name))


def _has_name_ending(model: TunedModel, name: str) -> bool:
    return model.model.endswith(os.sep + name.replace("/", os.sep))
