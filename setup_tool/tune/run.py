"""One `tune`, top to bottom.

record -> Recording -> measure -> Series -> choose -> Finding -> save
"""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from ..documents.reports import Tuned
from ..documents.stored import TunedModels
from ..environment import launch, overlays
from ..environment.advice import with_this_environment
from ..errors import SetupError
from ..install.apply.records import require_data_folder
from ..messages import Event, Progress
from ..options import Options
from ..state.current_runtime import current
from ..state.tuned import read_tuned
from ..wheels.cache import Cache
from . import reply, save
from .record import Recording, delete_abandoned, record, recording_folder
from .tuner import Tuner, set_up_to_tune


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    long_running: bool
    verify: bool
    share: bool
    timeout: float  # for what follows the command, which is never cut short
    stdout_to_stderr: bool


def tune(request: Request, options: Options, progress: Progress) -> Tuned:
    cache = Cache(options.cache_dir).folder
    delete_abandoned(cache)
    result, snapshot = set_up_to_tune(replace(options, command=tuple(request.command)), progress)
    is_refused = options.require_gpu and result.gpu_ruled_out
    before = Tuned(
        command=list(request.command),
        environment=result.environment,
        gpu=result.gpu,
        reason=result.reason,
        has_gpu=not result.gpu_ruled_out,
        judged_by="later_calls" if request.long_running else "whole_run",
        warnings=result.warnings if result.changed or is_refused else [],
    )
    if is_refused:
        return before
    if options.tune == "auto":  # which is saved, however the command ends
        progress(Event("step", "Programs now keep a few inputs in the cache, to tune themselves. --no-auto ends that."))
    require_data_folder(snapshot)
    tuner = Tuner(snapshot, request.timeout, progress, save.file_to_keep(snapshot, may_make=request.share))
    if not tuner.gpus:
        progress(Event("step", f"Only the CPU is tuned. {result.reason.message}"))
    try:
        with overlays.held(snapshot.decision.overlay):
            return _tune(request, tuner, cache, before)
    finally:
        tuner.remove_unused_plugins()


def _tune(request: Request, tuner: Tuner, cache: Path, before: Tuned) -> Tuned:
    """The settings on trial and their copies lie in a folder of their own, so that no other program gets them yet."""
    environment, settings = tuner.snapshot.environment, tuner.snapshot.settings

    def run_command(folder: Path, step: str) -> tuple[launch.Ended, list[Recording]]:
        tuner.progress(Event("step", f"{step}. Stop a server with Ctrl-C once it has done some usual work."))
        return record(tuner.snapshot, folder, stdout_to_stderr=request.stdout_to_stderr)

    with ExitStack() as until_saved:
        with recording_folder(cache) as folder:
            first, recordings = run_command(folder, "Running the command, and recording its models")
            if first.has_failed:
                message = f"The command failed with {first.in_words}, so nothing was tuned."
                raise SetupError("command_failed", message, "Make it work by itself, then tune it.")
            is_long_running = request.long_running or first.was_stopped
            started = time.monotonic()
            findings = tuner.find(recordings, folder, is_long_running)
            on_trial = until_saved.enter_context(recording_folder(cache))
            findings = save.with_copies_in(on_trial, findings)
            added_seconds = time.monotonic() - started
        reason, verified = reply.reason_of(findings, str(environment.home)), None
        if request.verify and any(finding.winner for finding in findings):
            earlier = read_tuned(settings.data_dir).document.models
            models = save.with_findings(earlier, findings, tuner.snapshot.decision)
            read_tuned(on_trial).write(TunedModels(models=models))
            second, recordings = run_command(on_trial, "Running the command again, with the new settings")
            verified = reply.verification(findings, first, second, recordings, is_long_running=is_long_running)
        tuner.require_the_same_runtime()
        if verified and not verified.kept:
            reason = reply.not_kept(verified, may_lack_input=launch.can_use_up_stdin())
            findings = [reply.without_its_winner(finding, reason) for finding in findings]
            if verified.ended_as_before:
                tuner.save([replace(each, is_settled=False, thread_runs=()) for each in findings])
        else:
            tuner.save(findings)

    results, unneeded, shared_file = [], [], tuner.shared_file
    for finding in findings:
        saved = save.live_entries(finding.recording, tuner.snapshot)
        results.append(reply.result_of(finding, saved, settings.data_dir))
    if any(package.ours for package in current(tuner.snapshot).libraries):  # only those can be left out
        unneeded = reply.unneeded_by_all(findings, results, settings.without)
    after = {
        "reason": with_this_environment(reason, environment),
        "judged_by": "later_calls" if is_long_running else "whole_run",
        "command_seconds": first.seconds,
        "added_seconds": added_seconds,
        "models": results,
        "verification": verified,
        "unneeded": unneeded,
        "shared_file": str(shared_file) if shared_file and shared_file.exists() else None,
        "warnings": [*before.warnings, *tuner.warnings, *reply.warnings_of(findings, bool(shared_file))],
    }
    return before.model_copy(update=after)
