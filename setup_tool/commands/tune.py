"""`tune`: runs a command once, replays its models with each setting, and saves the best for later programs."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .._plumbing import signals
from .._plumbing.words import count
from ..diagnose.advice import with_this_environment
from ..documents.runs import Result
from ..documents.stored import TunedModels
from ..documents.tuning import ModelResult, Tuned, Verification
from ..engine.current import current
from ..engine.record import require_data_folder
from ..engine.start import prepared
from ..engine.survey import Snapshot, survey
from ..engine.tuned import read_tuned
from ..environment import launch
from ..environment.activation import Activation
from ..environment.launch import Ended
from ..environment.locate import locate_unchecked
from ..errors import SetupError
from ..messages import Event, Progress, Reason
from ..options import Options
from ..target.imprint_runtime.records import RECORDING_VARIABLE
from ..target.imprint_runtime.tuned import why_lapsed
from ..tuning import report, saving
from ..tuning.choice import Replayed, decide
from ..tuning.finding import Finding
from ..tuning.folder import delete_abandoned, recording_folder
from ..tuning.gpus import Gpus
from ..tuning.recordings import Recording, read_recordings
from ..tuning.replay import replay, why_not_replayed
from ..tuning.verify import verification
from ..wheels.cache import Cache
from .setup import set_up

_NEARLY_FULL = 1_000_000  # bytes
_SHARE_FOR_SECOND_MEASUREMENTS = 0.2  # of --timeout


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    long_running: bool
    verify: bool
    timeout: float  # for what follows the command, which is never cut short
    stdout_to_stderr: bool


def tune(request: Request, options: Options, progress: Progress) -> Tuned:
    cache = Cache(options.cache_dir).folder
    delete_abandoned(cache)
    result, snapshot = _set_up(options, progress)
    reply = Tuned(
        command=list(request.command),
        environment=result.environment,
        gpu=result.gpu,
        reason=result.reason,
        has_gpu=not result.gpu_ruled_out,
        judged_by="later_calls" if request.long_running else "whole_run",
        warnings=result.warnings if result.changed or result.gpu_ruled_out else [],
    )
    if result.gpu_ruled_out:
        return reply
    if not snapshot.settings.autoload:
        message = "tune needs the start-up hook, which --no-autoload leaves out."
        raise SetupError("no_autoload", message, "Add --autoload.")
    require_data_folder(snapshot)
    gpus = Gpus(snapshot, _set_up, progress)
    try:
        return _Tuning(request, gpus, cache, progress).run(reply)
    finally:
        gpus.remove_unused_plugins()


def _set_up(options: Options, progress: Progress) -> tuple[Result, Snapshot]:
    """A run, and the environment as it leaves it."""
    with prepared(options, progress) as (environment, probe):
        result = set_up(options, environment, probe, progress)
        signals.interruptible_again()
        return result, survey(options, environment if environment.exists else locate_unchecked(options), probe)


class _Tuning:
    def __init__(self, request: Request, gpus: Gpus, cache: Path, progress: Progress) -> None:
        self._request, self._gpus, self._cache, self._progress = request, gpus, cache, progress
        self._is_long_running = request.long_running

    @property
    def _snapshot(self) -> Snapshot:
        return self._gpus.snapshot

    def run(self, reply: Tuned) -> Tuned:
        with recording_folder(self._cache) as folder:
            first, recordings = self._record(folder, "Running the command, and recording its models")
            if first.has_failed:
                message = f"The command failed with {first.in_words}, so nothing was tuned."
                raise SetupError("command_failed", message, "Make it work by itself, then tune it.")
            self._is_long_running |= first.was_stopped
            started = time.monotonic()
            findings = self._replay(recordings, deadline=started + self._request.timeout)
            added_seconds = time.monotonic() - started

        warnings = []
        reason, verified = report.reason_of(findings), self._verify(findings, first)
        if verified and not verified.kept:
            may_lack_input = not verified.ended_as_before and launch.can_use_up_stdin()
            fix = "If it reads a pipe, the first run used that up: tune without --verify." if may_lack_input else None
            reason = Reason("verify_failed", f"The settings were not kept: {verified.why_not}.", fix)
            findings = [_without_winner(finding, Reason(reason.code, reason.message)) for finding in findings]
        elif findings:
            decision = self._snapshot.decision
            warnings += report.warnings_on_dropped(self._snapshot.settings.tuned.document.models, findings, decision)
            warnings += saving.change_tuned(
                self._snapshot, lambda models: saving.with_findings(models, findings, decision)
            )
        results = self._results(findings)
        changes = {
            "reason": with_this_environment(reason, self._snapshot.environment),
            "judged_by": "later_calls" if self._is_long_running else "whole_run",
            "command_seconds": first.seconds,
            "added_seconds": added_seconds,
            "models": results,
            "verification": verified,
            "unneeded": self._unneeded(findings, results),
            "warnings": [*reply.warnings, *self._gpus.warnings, *warnings, *report.warnings_of(findings)],
        }
        return reply.model_copy(update=changes)

    def _record(self, folder: Path, step: str) -> tuple[Ended, list[Recording]]:
        environment = self._snapshot.environment
        activation = Activation.of(environment, self._snapshot.settings.data_dir)
        variables = activation.variables()
        variables[RECORDING_VARIABLE] = str(folder)
        variables.pop("IMPRINT_TUNED", None)
        command = activation.resolved(self._request.command, variables)
        self._progress(Event("step", f"{step}. Stop a server with Ctrl-C once it has done some usual work."))
        ended = launch.run(command, variables, stdout_to_stderr=self._request.stdout_to_stderr)
        if shutil.disk_usage(folder).free < _NEARLY_FULL:
            message = f"The disk of {self._cache} is full, so the command could not be recorded. Nothing was tuned."
            raise SetupError("disk_full", message, "Free some space, or name another folder with --cache-dir.")
        return ended, read_recordings(folder)

    def _replay(self, recordings: Sequence[Recording], deadline: float) -> list[Finding]:
        not_replayed, waiting = [], []
        for recording in recordings:
            if finding := why_not_replayed(recording, self._gpus):
                not_replayed.append(finding)
            else:
                waiting.append(recording)

        names, replayed = report.short_names([recording.name for recording in recordings]), []
        replays_end = deadline - self._request.timeout * _SHARE_FOR_SECOND_MEASUREMENTS
        for done, recording in enumerate(waiting):
            name = names[recording.name]
            self._progress(Event("step", f"Model {done + 1} of {len(waiting)}: {name}, {_calls_of(recording)}"))
            its_deadline = _share_of(replays_end, models_to_come=len(waiting) - done)
            replayed.append(Replayed(recording, replay(recording, name, self._gpus, its_deadline, self._progress)))

        for model in replayed:
            model.series.bench = replace(self._gpus.bench(deadline), workload=model.series.bench.workload)
        others = [finding.recording for finding in not_replayed]
        findings = [*decide(replayed, others, self._gpus, self._is_long_running), *not_replayed]
        return sorted(findings, key=lambda finding: -finding.recording.total_seconds)

    def _verify(self, findings: Sequence[Finding], first: Ended) -> Verification | None:
        """The settings on trial lie in the recording's folder, so that no other program gets them yet."""
        if not (self._request.verify and any(finding.winner for finding in findings)):
            return None
        earlier = read_tuned(self._snapshot.settings.data_dir).document.models
        with recording_folder(self._cache) as folder:
            read_tuned(folder).write(
                TunedModels(models=saving.with_findings(earlier, findings, self._snapshot.decision))
            )
            second, recordings = self._record(folder, "Running the command again, with the new settings")
        return verification(findings, first, second, recordings, is_long_running=self._is_long_running)

    def _results(self, findings: Sequence[Finding]) -> list[ModelResult]:
        saved = read_tuned(self._snapshot.settings.data_dir).document.models
        in_force = [model for model in saved if not why_lapsed(model.model_dump(), self._snapshot.decision)]
        results = []
        for finding in findings:
            results.append(
                report.result_of(finding, next((each for each in in_force if saving.is_of(each, finding)), None))
            )
        return results

    def _unneeded(self, findings: Sequence[Finding], results: Sequence[ModelResult]) -> list[str]:
        """Only libraries that we download can be left out."""
        if not any(package.ours for package in current(self._snapshot).libraries):
            return []
        for finding, result in zip(findings, results, strict=True):
            if result.provider != finding.provider:  # it keeps an earlier setting, which may need them
                return []
        return report.unneeded_by_all(findings, self._snapshot.settings.without)


def _share_of(deadline: float, models_to_come: int) -> float:
    """A model may take twice its equal share of the time: the first ones matter most, and most need far less."""
    now = time.monotonic()
    return now + (deadline - now) * 2 / (1 + models_to_come)


def _calls_of(recording: Recording) -> str:
    calls = count(recording.calls, "call")
    if len(recording.kept) < recording.calls_in_this_way:
        return f"{calls}, of which the first {len(recording.kept)} were kept"
    return calls


def _without_winner(finding: Finding, reason: Reason) -> Finding:
    if finding.winner is None:
        return finding
    return replace(finding, winner=None, after_ms=finding.before_ms, calls_to_pay=None, reason=reason)
