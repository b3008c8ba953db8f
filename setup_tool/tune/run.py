"""One `tune`, top to bottom.

record -> Recording -> measure -> Series -> choose -> Finding -> save

Providers come first. The threads of the models that stay on the CPU are measured and chosen after them.
"""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from .._plumbing import signals
from .._plumbing.words import count
from ..documents.reports import Tuned, Verification
from ..documents.stored import TunedModel, TunedModels
from ..environment import launch, overlays
from ..environment.advice import with_this_environment
from ..errors import SetupError
from ..host.driver import detect
from ..install.apply.records import require_data_folder
from ..messages import Event, Progress, Reason
from ..options import Options
from ..state.current_runtime import current
from ..state.survey import Snapshot, layout_of
from ..state.tuned import read_tuned
from ..user_python.imprint_runtime.decision import decide
from ..user_python.imprint_runtime.names import CPU, CUDA
from ..user_python.imprint_runtime.tuned.store import packages_in_force
from ..wheels.cache import Cache
from . import reply, save
from .choose.choice import Finding, choose
from .choose.cpu_threads import NO_GPU, with_threads
from .measure.bench import Bench
from .measure.replay import Gpus, replay, why_not_replayed, why_outdated
from .measure.series import Series
from .record import Recording, delete_abandoned, record, recording_folder

_MOST_MODELS = 32
_SHARE_FOR_SECOND_MEASUREMENTS = 0.2  # of --timeout, and for threads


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
    gpus = Gpus(replace(options, command=tuple(request.command)), progress)
    result = gpus.result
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
    try:
        with overlays.held(gpus.snapshot.decision.overlay), ExitStack() as until_the_end:
            return _Tuning(request, gpus, cache, progress).run(before, until_the_end)
    finally:
        gpus.remove_unused_plugins()


class _Tuning:
    def __init__(self, request: Request, gpus: Gpus, cache: Path, progress: Progress) -> None:
        self._request, self._gpus, self._cache, self._progress = request, gpus, cache, progress
        self._warnings = gpus.warnings

    @property
    def _snapshot(self) -> Snapshot:
        return self._gpus.snapshot

    def run(self, before: Tuned, until_the_end: ExitStack) -> Tuned:
        with recording_folder(self._cache) as folder:
            first, recordings = self._record(folder, "Running the command, and recording its models")
            if first.has_failed:
                message = f"The command failed with {first.in_words}, so nothing was tuned."
                raise SetupError("command_failed", message, "Make it work by itself, then tune it.")
            is_long_running = self._request.long_running or first.was_stopped
            started = time.monotonic()
            findings = self._find(recordings, folder, is_long_running)
            for_copies = until_the_end.enter_context(recording_folder(self._cache))  # which outlast the user's inputs
            findings = save.with_copies_in(for_copies, findings)
            added_seconds = time.monotonic() - started
        reason = reply.reason_of(findings, str(self._snapshot.environment.home))
        verified = self._verify(findings, first, is_long_running)
        self._require_the_same_runtime()
        if verified and not verified.kept:
            reason = reply.not_kept(verified, may_lack_input=launch.can_use_up_stdin())
            findings = [reply.without_its_winner(finding, reason) for finding in findings]
        elif findings:
            with save.changing(self._snapshot, self._warnings) as store:
                self._warnings += reply.warnings_on_dropped(store.models, findings, self._snapshot.decision)
                save.with_copies_in(self._snapshot.settings.data_dir, findings)
                store.models[:] = save.with_findings(store.models, findings, self._snapshot.decision)

        results, unneeded = [], []
        for finding in findings:
            saved = save.live_entries(finding.recording, self._snapshot)
            results.append(reply.result_of(finding, saved, self._snapshot.settings.data_dir))
        if any(package.ours for package in current(self._snapshot).libraries):  # only those can be left out
            unneeded = reply.unneeded_by_all(findings, results, self._snapshot.settings.without)
        after = {
            "reason": with_this_environment(reason, self._snapshot.environment),
            "judged_by": "later_calls" if is_long_running else "whole_run",
            "command_seconds": first.seconds,
            "added_seconds": added_seconds,
            "models": results,
            "verification": verified,
            "unneeded": unneeded,
            "warnings": [*before.warnings, *self._warnings, *reply.warnings_of(findings)],
        }
        return before.model_copy(update=after)

    def _record(self, folder: Path, step: str) -> tuple[launch.Ended, list[Recording]]:
        self._progress(Event("step", f"{step}. Stop a server with Ctrl-C once it has done some usual work."))
        return record(self._snapshot, folder, stdout_to_stderr=self._request.stdout_to_stderr)

    def _find(self, recordings: list[Recording], folder: Path, is_long_running: bool) -> list[Finding]:
        """The costliest model's first, as in `recordings`."""
        deadline = time.monotonic() + self._request.timeout
        self._require_the_same_runtime()
        waiting: list[Recording] = []
        findings = []
        for recording in recordings:
            self._stop_moving_to_cuda(recording)
            reason = why_not_replayed(recording, self._gpus)
            if reason is None and len(waiting) == _MOST_MODELS:
                reason = Reason("not_recorded", f"Only the {_MOST_MODELS} costliest models of a run are measured.")
            if reason:
                findings.append(Finding(recording, reason))
            else:
                waiting.append(recording)
        bench = Bench(self._snapshot, self._snapshot.machine.driver or detect(), deadline, folder, self._progress)
        if self._gpus.proven or self._gpus.addable:
            measured, passed_over = self._measure(waiting, bench)
            findings = choose(measured, findings + passed_over, is_long_running)
        else:
            findings += [Finding(recording, NO_GPU) for recording in waiting]

        staying = [each for each in findings if each.recording in waiting and self._stays_on_the_cpu(each)]
        findings = [each for each in findings if each not in staying]
        findings += with_threads(staying, bench, is_long_running)
        for place, finding in enumerate(findings):
            reason = why_outdated(finding.recording, self._snapshot) if finding.recording in waiting else None
            if reason:
                findings[place] = Finding(finding.recording, reason)
        return sorted(findings, key=lambda each: recordings.index(each.recording))

    def _stays_on_the_cpu(self, finding: Finding) -> bool:
        if finding.winner or finding.recording.provider != CPU:
            return False
        for model in save.live_entries(finding.recording, self._snapshot):
            is_kept = not save.is_ended_by(model, finding, self._snapshot.decision)
            if is_kept and model.reaches(CPU) and model.provider != CPU:
                return False
        return True

    def _measure(self, waiting: list[Recording], bench: Bench) -> tuple[list[Series], list[Finding]]:
        """The models that were replayed on the providers, and why each of the others was not."""
        measured, passed_over, deadline = [], [], bench.deadline
        end = deadline - self._request.timeout * _SHARE_FOR_SECOND_MEASUREMENTS
        for done, recording in enumerate(waiting):
            calls = count(recording.calls, "call")
            if len(recording.kept) < recording.calls:
                calls += f", of which {len(recording.kept)} were kept"
            self._progress(Event("step", f"Model {done + 1} of {len(waiting)}: {recording.short_name}, {calls}"))
            # A model may take twice its equal share of the time: the first ones matter most, and most need far less.
            bench.deadline = time.monotonic() + (end - time.monotonic()) * 2 / (1 + len(waiting) - done)
            series, earlier = Series(recording, bench), save.live_entries(recording, self._snapshot)
            reason = replay(series, [model.setting for model in earlier if not model.holds_for], self._gpus)
            if reason:
                passed_over.append(Finding(recording, reason))
            else:
                measured.append(series)
                self._judge_earlier_settings(series)
        bench.deadline = deadline
        return measured, passed_over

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

    def _stop_moving_to_cuda(self, recording: Recording) -> None:
        for model in save.live_entries(recording, self._snapshot):
            if model.provider == CUDA and model.moves and recording.would_lose_cuda_in_children:
                warning = f"The earlier setting of {recording.name} now reaches only programs that name CUDA."
                self._replace_now(model, [model.model_copy(update={"moves": False})], f"{warning} This one forks.")

    def _judge_earlier_settings(self, series: Series) -> None:
        for model in save.live_entries(series.recording, self._snapshot):
            run = series.run_of(model.setting)
            why = run and save.why_harmful(run)
            if why:
                self._replace_now(model, [], f"{series.recording.name} loses its earlier setting: {why}.")
            elif model.corrects:
                series.is_corrected = True

    def _replace_now(self, model: TunedModel, successors: list[TunedModel], warning: str) -> None:
        """At once, so that a harmful setting is gone whatever fails later."""
        with save.changing(self._snapshot, self._warnings) as store:
            store.models[:] = [other for other in store.models if other != model] + successors
        self._warnings.append(warning)
        signals.interruptible_again()

    def _require_the_same_runtime(self) -> None:
        """Another run can change it at any time, and what was measured holds only for this one."""
        before = self._snapshot.decision
        now = decide(layout_of(self._snapshot.environment, self._snapshot.settings.data_dir))
        if (now.provider, packages_in_force(now)) != (before.provider, packages_in_force(before)):
            message = "Another run changed the environment's runtime meanwhile, so nothing was tuned."
            raise SetupError("runtime_changed", message, "Tune again.")
