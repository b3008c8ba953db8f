"""Keeps this kind of machine's entries in the project's `imprint-tuned.json` as its own are."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._plumbing.files import writable
from ..documents.stored import TunedModel
from ..errors import SetupError
from ..install.shared_settings import take_shared
from ..messages import Progress
from ..state.rewritten import add_copy
from ..state.shared import Lines, is_a_path, is_a_place, line_of, name_of, read_lines, write_lines
from ..state.survey import Snapshot, surveyed_again
from ..user_python.imprint_runtime.records import SHARED_FILE
from ..user_python.imprint_runtime.tuned import identity, store
from ..user_python.imprint_runtime.tuned.shared import machine_of
from .record import Recording
from .save import changing, is_the_model


def file_to_keep(snapshot: Snapshot, *, may_make: bool) -> Path | None:
    """The project's file, if it has one; or with `may_make`, in any case."""
    project = snapshot.settings.defaults.project
    if not may_make:
        return snapshot.settings.shared.file
    if project is None:
        message = f"{SHARED_FILE} belongs beside pyproject.toml, and {snapshot.environment.root} is no project's."
        fix = "Run this in your project. A pyproject.toml with the one line `[tool.imprint-setup]` makes a folder one."
        raise SetupError("usage", message, fix)
    if not writable(project.folder):
        raise SetupError("not_writable", f"Cannot write to {project.folder}.", "Share from a clone that is yours.")
    return project.folder / SHARED_FILE


def adopt(snapshot: Snapshot, recordings: Sequence[Recording], warnings: list[str]) -> None:
    """Makes the project's live entries for these models the machine's own, so that they are judged as those are."""
    here, taken = snapshot.tuned_here, snapshot.settings.shared.taken
    recorded = [model for model in taken if any(is_the_model(model, recording) for recording in recordings)]
    if not recorded:
        return
    with changing(snapshot, warnings) as own:
        for model in here.shared(own.models, recorded):
            if not store.why_lapsed(model.entry, snapshot.decision):
                own.models.append(model.model_copy(update={"machine": ""}))
                copy = model.rewrites and here.copy_of(model, here.folders[1:])
                if copy:
                    add_copy(snapshot.settings.data_dir, copy, str(model.copy_sha256))


def share(snapshot: Snapshot, file: Path, own: Sequence[TunedModel], about: Sequence[dict[str, Any]]) -> list[str]:
    """Replaces this machine's lines for some models. Returns warnings.

    Each of `about` has a model's path, its identity and its conditions, as an entry does.
    """
    decision, roots = snapshot.decision, [*snapshot.environment.python.own_sites_first, str(file.parent)]
    lines: Lines = read_lines(file) if file.exists() else {"cpu": {}, "gpu": {}}  # again: a pull may have come since
    kinds, machine = lines["gpu" if store.proven_gpu(decision) else "cpu"], machine_of(decision)
    subjects = {_subject(each) for each in about}
    paths = {(name_of(each["model"], roots), each["sha256"]) for each in about}
    new, warnings = [], []
    for line in kinds.get(machine, []):
        at_its_path = {sha256 for name, sha256 in paths if name == line["model"] and is_a_path(name)}
        is_replaced = at_its_path and line["sha256"] not in at_its_path
        if not (is_replaced or _subject(line) in subjects):
            new.append(line)
    for model in own:
        if _subject(model.entry) not in subjects or model.tries or store.why_lapsed(model.entry, decision):
            continue
        if any(map(is_a_place, model.conditions.values())):
            warnings.append(f"{model.model} is not shared, since its options have a path of this machine.")
        else:
            new.append(line_of(model, name_of(model.model, roots)))
    new.sort(key=lambda line: (line["model"], _subject(line), json.dumps([line.get("holds_for"), line["provider"]])))
    if new != kinds.get(machine, []) or not file.exists():
        kinds[machine] = new
        write_lines(file, lines)
    return warnings


def take_again(before: Snapshot, progress: Progress) -> list[str]:
    """Gives programs what the file has now. Returns warnings."""
    return take_shared(surveyed_again(before), progress)[1]


def _subject(entry: dict[str, Any]) -> str:
    return json.dumps([entry.get(key) or None for key in (*identity.KEYS, "conditions")], sort_keys=True)
