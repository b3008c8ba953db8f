"""`tune`: runs a command once, replays its models with each setting, and saves the best for later programs."""

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from .._plumbing import signals
from .._plumbing.words import count
from ..documents.runs import Result
from ..documents.stored import TunedModel, TunedModels
from ..documents.tuning import ModelResult, Tuned, Verification
from ..environment import launch, overlays
from ..environment.access import prepared, recovered
from ..environment.advice import with_this_environment
from ..environment.launch import Activation, Ended
from ..errors import SetupError
from ..install.apply.records import require_data_folder
from ..install.set_up import set_up
from ..messages import Event, Progress, Reason
from ..options import Options
from ..state.current_runtime import current
from ..state.settings import resolve
from ..state.survey import Snapshot, layout_of, survey
from ..state.tuned import read_tuned
from ..user_python.imprint_runtime.decision import decide as decide_for_programs
from ..user_python.imprint_runtime.names import CUDA
from ..user_python.imprint_runtime.records import RECORDING_VARIABLE
from ..user_python.imprint_runtime.tuned import identity
from ..user_python.imprint_runtime.tuned.lookup import packages_in_force, why_lapsed
from ..wheels.cache import Cache
from . import reply as report
from . import save
from .choose.choice import Finding, decide
from .gpus import Gpus
from .measure.replay import Replayer, why_not_replayed
from .measure.series import Series
from .record.folder import delete_abandoned, recording_folder
from .record.recordings import Recording, read_recordings
from .reply import verification

_NEARLY_FULL = 1_000_000  # bytes
_MOST_MODELS = 32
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
    options = replace(options, command=tuple(request.command))
    result, snapshot = _set_up(replace(options, require_gpu=True), progress)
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
    require_data_folder(snapshot)
    gpus = Gpus(snapshot, _set_up, progress)
    try:
        with overlays.held(snapshot.decision.overlay):
            return _Tuning(request, gpus, cache, progress).run(reply)
    finally:
        gpus.remove_unused_plugins()


def _set_up(options: Options, progress: Progress) -> tuple[Result, Snapshot]:
    """A run, and the environment as it leaves it."""
    with prepared(options, progress) as (environment, probe):
        if not resolve(options, environment).autoload:
            message = "tune needs the start-up hook, which --no-autoload leaves out."
            raise SetupError("no_autoload", message, "Add --autoload.")
        result = set_up(options, environment, probe, progress)
        signals.interruptible_again()
        return result, survey(options, environment if environment.exists else recovered(options, progress), probe)


class _Tuning:
    def __init__(self, request: Request, gpus: Gpus, cache: Path, progress: Progress) -> None:
        self._request, self._gpus, self._cache, self._progress = request, gpus, cache, progress
        self._is_long_running = request.long_running
        self._digests = identity.Digests(str(self._snapshot.settings.data_dir))
        self._warnings: list[str] = []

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
            findings = self._replay(recordings, folder, deadline=started + self._request.timeout)
            added_seconds = time.monotonic() - started

        warnings = self._warnings
        reason, verified = (
            report.reason_of(findings, str(self._snapshot.environment.home)),
            self._verify(findings, first),
        )
        self._require_the_same_runtime()
        if verified and not verified.kept:
            may_lack_input = not verified.ended_as_before and launch.can_use_up_stdin()
            fix = "If it reads a pipe, the first run used that up: tune without --verify." if may_lack_input else None
            reason = Reason("verify_failed", f"The settings were not kept: {verified.why_not}.", fix)
            findings = [_without_winner(finding, Reason(reason.code, reason.message)) for finding in findings]
        elif findings:
            decision = self._snapshot.decision
            warnings += report.warnings_on_dropped(self._saved(), findings, decision)
            warnings += save.change_tuned(self._snapshot, lambda models: save.with_findings(models, findings, decision))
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
        return ended, read_recordings(folder, self._digests)

    def _replay(self, recordings: Sequence[Recording], folder: Path, deadline: float) -> list[Finding]:
        """`recordings` have the costliest first."""
        self._require_the_same_runtime()
        reasons: list[tuple[Recording, Reason]] = []  # of those that are not measured
        waiting: list[Recording] = []
        for recording in recordings:
            self._drop_harmful(recording, None)
            reason = why_not_replayed(recording, self._gpus)
            if reason is None and len(waiting) == _MOST_MODELS:
                reason = Reason("not_recorded", f"Only the {_MOST_MODELS} costliest models of a run are measured.")
            if reason:
                reasons.append((recording, reason))
            else:
                waiting.append(recording)

        names, replayed = report.short_names([recording.name for recording in recordings]), []
        replays_end = deadline - self._request.timeout * _SHARE_FOR_SECOND_MEASUREMENTS
        replayer = Replayer(self._gpus, folder, self._digests, self._progress)
        for done, recording in enumerate(waiting):
            name = names[recording.name]
            self._progress(Event("step", f"Model {done + 1} of {len(waiting)}: {name}, {_calls_of(recording)}"))
            its_deadline = _share_of(replays_end, models_to_come=len(waiting) - done)
            result = replayer.replay(recording, name, self._live_entries(recording), its_deadline)
            if isinstance(result, Reason):
                reasons.append((recording, result))
            else:
                replayed.append(result)
                self._drop_harmful(recording, result.series)

        for model in replayed:
            model.series.bench = self._gpus.bench(deadline)
        findings = decide(replayed, [recording for recording, _ in reasons], self._gpus, self._is_long_running)
        findings += [Finding(recording=recording, reason=reason, is_settled=False) for recording, reason in reasons]
        return sorted(findings, key=lambda finding: -finding.recording.total_seconds)

    def _verify(self, findings: Sequence[Finding], first: Ended) -> Verification | None:
        """The settings on trial lie in the recording's folder, so that no other program gets them yet."""
        if not (self._request.verify and any(finding.winner for finding in findings)):
            return None
        earlier = self._saved()
        with recording_folder(self._cache) as folder:
            read_tuned(folder).write(TunedModels(models=save.with_findings(earlier, findings, self._snapshot.decision)))
            second, recordings = self._record(folder, "Running the command again, with the new settings")
        return verification(findings, first, second, recordings, is_long_running=self._is_long_running)

    def _results(self, findings: Sequence[Finding]) -> list[ModelResult]:
        return [report.result_of(each, next(iter(self._live_entries(each.recording)), None)) for each in findings]

    def _saved(self) -> list[TunedModel]:
        return read_tuned(self._snapshot.settings.data_dir).document.models

    def _live_entries(self, recording: Recording) -> list[TunedModel]:
        decision = self._snapshot.decision
        its_own = [model for model in self._saved() if save.is_of(model, recording, decision)]
        return [model for model in its_own if not why_lapsed(model.entry, decision)]

    def _drop_harmful(self, recording: Recording, series: Series | None) -> None:
        """At once, so that it is gone whatever fails later."""
        for model in self._live_entries(recording):
            why = save.why_harmful(model, recording, series)
            if why:
                self._change_now(partial(save.without, [model]), f"{recording.name} loses its earlier setting: {why}.")
            elif model.provider == CUDA and model.moves and recording.would_lose_cuda_in_children:
                warning = f"The earlier setting of {recording.name} now reaches only programs that name CUDA."
                self._change_now(partial(save.no_longer_moving, model), f"{warning} This one forks.")

    def _change_now(self, change: Callable[[Sequence[TunedModel]], list[TunedModel]], warning: str) -> None:
        self._warnings += [*save.change_tuned(self._snapshot, change), warning]
        signals.interruptible_again()

    def _require_the_same_runtime(self) -> None:
        """Another run can change it at any time, and what was measured holds only for this one."""
        snapshot = self._snapshot
        before, now = (
            snapshot.decision,
            decide_for_programs(layout_of(snapshot.environment, snapshot.settings.data_dir)),
        )
        if (now.provider, packages_in_force(now)) != (before.provider, packages_in_force(before)):
            message = "Another run changed the environment's runtime meanwhile, so nothing was tuned."
            raise SetupError("runtime_changed", message, "Tune again.")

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
    if len(recording.kept) < recording.calls:
        return f"{calls}, of which {len(recording.kept)} were kept"
    return calls


def _without_winner(finding: Finding, reason: Reason) -> Finding:
    if finding.winner is None:
        return finding
    return replace(
        finding, winner=None, is_a_correction=False, after_ms=finding.before_ms, calls_to_pay=None, reason=reason
    )
