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
    forgotten = [] if names else saved
    for name in names:
        forgotten += _without(forgotten, _named(name, saved))
    warnings = []
    if forgotten or file.unreadable or file.flaw:
        warnings = change_tuned(snapshot, partial(_without, forgotten))
    return Forgotten(
        forgotten=as_settings(forgotten, snapshot.decision),
        models=as_settings(_without(forgotten, saved), snapshot.decision),
        warnings=warnings,
    )


def _without(unwanted: Sequence[TunedModel], models: Sequence[TunedModel]) -> list[TunedModel]:
    return [model for model in models if model not in unwanted]


def _named(name: str, saved: Sequence[TunedModel]) -> list[TunedModel]:
    """A file goes by its content. Any other name is the end of one that `status` shows."""
    named = [model for model in saved if os.path.isfile(name) and matching([model.model_dump()], name)]
    if not named:
        named = [model for model in saved if model.model in (name, os.path.abspath(name))]
    if not named:
        named = [model for model in saved if model.model.endswith(os.sep + os.path.normpath(name))]
    if not named:
        raise SetupError("not_tuned", f"{name} has no tuned setting.", "`imprint-setup status` lists those that have.")
    return named
