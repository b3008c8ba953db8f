"""The one thing for a user to do after a run."""

import os
from pathlib import Path

from .._plumbing.words import quoted
from ..diagnose.advice import for_this_environment
from ..documents.runs import Result
from ..target.imprint_runtime.decision import decide
from .survey import Snapshot, layout_of
from .tuned import as_settings

_TUNE = "`imprint-setup tune -- python app.py`"


def next_step(result: Result, snapshot: Snapshot, *, is_new_environment: bool) -> str | None:
    is_on_gpu = result.device not in (None, "cpu")
    if result.reason.fix and not is_on_gpu:
        return result.reason.fix
    if result.dry_run and not snapshot.options.command and (result.changes or result.device is None):
        return "Run the same command without --dry-run."
    if snapshot.options.host:  # an application runs its own models
        return None
    if result.reason.code == "profile_cpu":
        return for_this_environment("To use a GPU, run `imprint-setup --profile auto`.", snapshot.environment)
    if not is_on_gpu:
        return None

    if not snapshot.settings.autoload:
        step = "With no start-up hook, call imprint_runtime.preload() before you import onnxruntime."
    elif is_new_environment and not snapshot.has_own_locks:
        then = "your program" if _has_a_tuned_model(snapshot) else _TUNE
        step = f"Install your program's packages with `{_install_command(snapshot)}`, then run {then}."
    elif _has_a_tuned_model(snapshot):
        step = "Run your program as you always do."
    else:
        step = f"Most libraries stay on the CPU until you tune your program: {_TUNE}"
    return for_this_environment(step, snapshot.environment)


def _has_a_tuned_model(before: Snapshot) -> bool:
    """Reads the environment afresh, since the run may have made a setting lapse."""
    models = before.settings.tuned.document.models
    if not models:
        return False
    decision = decide(layout_of(before.environment, before.settings.data_dir))
    return any(setting.applies for setting in as_settings(models, decision, before.settings.data_dir))


def _install_command(snapshot: Snapshot) -> str:
    environment = snapshot.environment
    if environment.search and environment.search.tool:
        return environment.search.tool.install_command()
    python = Path(environment.python.executable)
    if environment.search and environment.root.parent == Path(os.getcwd()):
        python = python.relative_to(environment.root.parent)
    project = environment.search and environment.search.project
    return f"{quoted(python)} -m pip install {f'-e {quoted(project.folder)}' if project else 'NAME'}"
