"""Changes this kind of machine's entries in the project's `imprint-tuned.json`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._plumbing.files import writable
from ..documents.stored import TunedModel
from ..errors import SetupError
from ..install.shared_settings import take_shared
from ..messages import Progress
from ..packages import RUNTIMES
from ..state.shared import Lines, entries_of, is_a_place, line_of, name_of, read_lines, write_lines
from ..state.survey import Snapshot, surveyed_again
from ..user_python.imprint_runtime.folders import numbers_of
from ..user_python.imprint_runtime.records import SHARED_FILE
from ..user_python.imprint_runtime.tuned.store import machine_of, packages_in_force, proven_gpu

Change = Callable[[list[TunedModel]], list[TunedModel]]
_ORDER = ("model", "sha256", "conditions", "holds_for", "provider")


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


def change_shared(snapshot: Snapshot, file: Path, change: Change, progress: Progress) -> list[str]:
    """Changes this kind of machine's entries, and gives programs the result. Returns warnings."""
    lines: Lines = read_lines(file) if file.exists() else {"cpu": {}, "gpu": {}}  # again: a pull may have come since
    device, machine = "gpu" if proven_gpu(snapshot.decision) else "cpu", machine_of(snapshot.decision)
    before = lines[device].get(machine, [])
    roots = [*snapshot.environment.python.own_sites_first, str(file.parent)]  # the first may lie in the last
    after, warnings = [line for line in before if _is_for_a_newer_runtime(line, snapshot)], []
    ours = [line for line in before if line not in after]
    for model in change(snapshot.tuned_here.located(entries_of({device: {machine: ours}}), file)):
        if any(map(is_a_place, model.conditions.values())):
            warnings.append(f"{model.model} is not shared, since its options have a path of this machine.")
        else:
            after.append(line_of(model, name_of(model.model, roots)))
    after.sort(key=lambda line: json.dumps([line.get(key) for key in _ORDER], sort_keys=True))
    if after != before:
        lines[device][machine] = after
        write_lines(file, lines)
    return warnings + take_shared(surveyed_again(snapshot), progress)[1]


def _is_for_a_newer_runtime(line: dict[str, Any], snapshot: Snapshot) -> bool:
    """It has lapsed here, but a teammate who is behind must not take it from the fleet."""
    here = packages_in_force(snapshot.decision)
    names = set(RUNTIMES).intersection(here, line["packages"])
    return any(numbers_of(line["packages"][name]) > numbers_of(here[name]) for name in names)
