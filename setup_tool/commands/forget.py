"""`tune --forget`: gives a model, or every model, back the providers that its programs name."""

import os
from collections.abc import Sequence
from functools import partial

from ..documents.stored import TunedModel
from ..documents.tuning import Forgotten
from ..engine.survey import survey
from ..engine.tuned import as_settings
from ..environment.locate import locate_to_look
from ..errors import SetupError
from ..host.driver import Probe
from ..options import Options
from ..target.imprint_runtime.identity import matching
from ..tuning.folder import delete_abandoned
from ..tuning.saving import change_tuned
from ..wheels.cache import Cache


def forget(names: Sequence[str], options: Options) -> Forgotten:
    """With no names, all of them."""
    delete_abandoned(Cache(options.cache_dir).folder)
    environment = locate_to_look(options)
    environment.require()
    with Probe() as probe:
        snapshot = survey(options, environment, probe)
    file = snapshot.settings.tuned
    saved = file.document.models
    forgotten = _chosen(names, saved)
    warnings = []
    if forgotten or file.unreadable or file.flaw:
        warnings = change_tuned(snapshot, partial(_without, forgotten))
    return Forgotten(
        forgotten=as_settings(forgotten, snapshot.decision),
        models=as_settings(_without(forgotten, saved), snapshot.decision),
        warnings=warnings,
    )


def _chosen(names: Sequence[str], saved: Sequence[TunedModel]) -> list[TunedModel]:
    if not names:
        return list(saved)
    chosen: list[TunedModel] = []
    for name in names:
        chosen += _without(chosen, _named(name, saved))
    return chosen


def _without(unwanted: Sequence[TunedModel], models: Sequence[TunedModel]) -> list[TunedModel]:
    return [model for model in models if model not in unwanted]


def _named(name: str, saved: Sequence[TunedModel]) -> list[TunedModel]:
    """The models that pass the first of these tests that any model passes."""
    for fits in (_has_same_content, _has_whole_name, _has_name_ending):
        named = [model for model in saved if fits(model, name)]
        if named:
            return named
    raise SetupError("not_tuned", f"{name} has no tuned setting.", "`imprint-setup status` lists those that have.")


def _has_same_content(model: TunedModel, name: str) -> bool:
    return os.path.isfile(name) and matching([model.model_dump()], name) is not None


def _has_whole_name(model: TunedModel, name: str) -> bool:
    return model.model in (name, os.path.abspath(name))


def _has_name_ending(model: TunedModel, name: str) -> bool:
    return model.model.endswith(os.sep + name.replace("/", os.sep))
