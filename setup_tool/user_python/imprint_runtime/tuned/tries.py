"""How often a model has been tuned in the background, with this runtime and GPU. `tries.json` has that."""

from __future__ import annotations

import os
from typing import Any

from .. import records
from ..decision import Decision
from . import identity, store

FILE = "tries.json"
MOST = 2  # that succeed too. Otherwise a session that cannot take its setting would be tuned at every start
_MOST_MODELS = 256
_FORM = {"size": int, "sha256": str, "data_files": {str: {"size": int, "sha256": str}}, "count": int, "ended": str}


def _runtime_of(decision: Decision) -> list[str | None]:
    return [os.path.basename(decision.build or ""), store.proven_gpu(decision)]


def stored(folder: str) -> list[dict[str, Any]]:
    return [each for each in records.as_list(records.read(folder, FILE).get("models")) if store.has_form(each, _FORM)]


def of_session(folder: str, source: identity.Source, decision: Decision, digests: identity.Digests) -> dict[str, Any]:
    """A model whose file was gone before the tuner came is known by its size alone."""
    alike = [
        each for each in identity.of_this_size(stored(folder), source) if each.get("with") == _runtime_of(decision)
    ]
    its_own = [each for each in alike if not each["sha256"]] or identity.matching(alike, source, digests)
    return its_own[0] if its_own else {"count": 0}


def count(folder: str, model: dict[str, Any], decision: Decision) -> int:
    """`model` is an identity."""
    subject = {**model, "with": _runtime_of(decision)}
    return sum(each["count"] for each in stored(folder) if subject.items() <= each.items())


def note(folder: str, model: dict[str, Any], decision: Decision, number: int, ended: str) -> None:
    subject = {**model, "with": _runtime_of(decision)}
    others = [each for each in stored(folder) if not subject.items() <= each.items()]
    identity.write(folder, FILE, models=[*others, {**subject, "count": number, "ended": ended}][-_MOST_MODELS:])
