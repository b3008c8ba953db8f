"""One `tune`, top to bottom.

record -> Recording -> measure -> Series -> choose -> Finding -> save
"""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from ..documents.reports import Tuned, Verification
from ..documents.stored import TunedModels
from ..environment import launch, overlays
from ..environment.advice import with_this_environment
from ..errors import SetupError
from ..install.apply.records import require_data_folder
from ..messages import Event, Progress
from ..options import Options
from ..state.current_runtime import current
from ..state.survey import Snapshot
from ..state.tuned import read_tuned
from ..wheels.cache import Cache
from . import reply, save
from .choose.choice import Finding
from .measure.replay import Gpus
from .record import Recording, delete_abandoned, record, recording_folder
from .share import file_to_keep
from .tuner import Tuner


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
    result, gpus = Gpus.set_up(replace(options, command=tuple(request.command)), progress)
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
    if not gpus.proven:
        progress(Event("step", f"Only the CPU is tuned. {result.reason.message}"))
    require_data_folder(gpus.snapshot)
    shared_file = file_to_keep(gpus.snapshot, may_make=request.share)
    try:
        with overlays.held(gpus.snapshot.decision.overlay), ExitStack() as until_the_end:
            tuner = Tuner(gpus, request.timeout, progress, shared_file)
            return _Tuning(request, tuner, cache, progress).run(before, until_the_end)
    finally:
        gpus.remove_unused_plugins()


class _Tuning:
    def __init__(self, request: Request, tuner: Tuner, cache: Path, progress: Progress) -> None:
        self._request, self._tuner, self._cache, self._progress = request, tuner, cache, progress

    @property
    def _snapshot(self) -> Snapshot:
        return self._tuner.snapshot

    def run(self, before: Tuned, until_the_end: ExitStack) -> Tuned:
        with recording_folder(self._cache) as folder:
            first, recordings = self._record(folder, "Running the command, and recording its models")
            if first.has_failed:
                message = f"The command failed with {first.in_words}, so nothing was tuned."
                raise SetupError("command_failed", message, "Make it work by itself, then tune it.")
            is_long_running = self._request.long_running or first.was_stopped
            started = time.monotonic()
            findings = self._tuner.find(recordings, folder, is_long_running)
            for_copies = until_the_end.enter_context(recording_folder(self._cache))  # which outlast the user's inputs
            findings = save.with_copies_in(for_copies, findings)
            added_seconds = time.monotonic() - started
        reason = reply.reason_of(findings, str(self._snapshot.environment.home))
        verified = self._verify(findings, first, is_long_running)
        self._tuner.require_the_same_runtime()
        if verified and not verified.kept:
            reason = reply.not_kept(verified, may_lack_input=launch.can_use_up_stdin())
            findings = [reply.without_its_winner(finding, reason) for finding in findings]
            if verified.ended_as_before:
                self._tuner.save([replace(each, is_settled=False, thread_runs=()) for each in findings])
        elif findings:
            self._tuner.save(findings)

        results, unneeded = [], []
        for finding in findings:
            saved = save.live_entries(finding.recording, self._snapshot)
            results.append(reply.result_of(finding, saved, self._snapshot.settings.data_dir))
        if any(package.ours for package in current(self._snapshot).libraries):  # only those can be left out
            unneeded = reply.unneeded_by_all(findings, results, self._snapshot.settings.without)
        shared_file = self._tuner.shared_file
        after = {
            "reason": with_this_environment(reason, self._snapshot.environment),
            "judged_by": "later_calls" if is_long_running else "whole_run",
            "command_seconds": first.seconds,
            "added_seconds": added_seconds,
            "models": results,
            "verification": verified,
            "unneeded": unneeded,
            "shared_file": str(shared_file) if shared_file and shared_file.exists() else None,
            "warnings": [*before.warnings, *self._tuner.warnings, *reply.warnings_of(findings, bool(shared_file))],
        }
        return before.model_copy(update=after)

    def _record(self, folder: Path, step: str) -> tuple[launch.Ended, list[Recording]]:
        self._progress(Event("step", f"{step}. Stop a server with Ctrl-C once it has done some usual work."))
        return record(self._snapshot, folder, stdout_to_stderr=self._request.stdout_to_stderr)

    def _verify(self, findings: Sequence[Finding], first: launch.Ended, is_long_running: bool) -> Verification | None:
        """The settings on trial lie in the recording's folder, so that no other program gets them yet."""
        if not (self._request.verify and any(finding.winner for finding in findings)):
            return None
        earlier = read_tuned(self._snapshot.settings.data_dir).document.models
        with recording_folder(self._cache) as folder:
            save.with_copies_in(folder, findings)
            read_tuned(folder).write(TunedModels(models=save.with_findings(earlier, findings, self._snapshot.decision)))
            second, recordings = self._record(folder, "Running the command again, with the new settings")
        return reply.verification(findings, first, second, recordings, is_long_running=is_long_running)
