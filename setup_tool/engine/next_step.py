"""The one thing for a user to do after a run."""

import os
from pathlib import Path

from .._plumbing.words import quoted
from ..diagnose.advice import for_this_environment
from ..documents.runs import Result
from .survey import Snapshot

_TUNE = "`imprint-setup tune -- python app.py`"


def next_step(result: Result, snapshot: Snapshot, *, is_new_environment: bool) -> str | None:
    if result.device in (None, "cpu"):
        return result.reason.fix
    if snapshot.options.host:  # an application runs its own models
        return None

    environment = snapshot.environment
    if is_new_environment and not snapshot.has_own_locks:
        step = f"Install your program's packages with `{_install_command(snapshot)}`, then run {_TUNE}."
    elif any(model.applies for model in snapshot.models):
        step = "Run your program as you always do."
    elif snapshot.settings.autoload:
        step = f"Most libraries stay on the CPU until you tune your program: {_TUNE}"
    else:
        step = "With no start-up hook, call imprint_runtime.preload() before you import onnxruntime."
    return for_this_environment(step, environment)


def _install_command(snapshot: Snapshot) -> str:
    environment = snapshot.environment
    if environment.search and environment.search.tool:
        return environment.search.tool.install_command()
    python = Path(environment.python.executable)
    if environment.search and environment.root.parent == Path(os.getcwd()):
        python = python.relative_to(environment.root.parent)
    return f"{quoted(python)} -m pip install NAME"
