"""Measures recorded models, chooses their settings and saves those: for `tune`, and for programs that tune themselves.

Providers come first. The threads of the models that stay on the CPU are measured and chosen after them.
"""

import time
from collections.abc import Sequence
from pathlib import Path

from .._plumbing import signals
from .._plumbing.words import count
from ..documents.stored import TunedModel
from ..errors import SetupError
from ..host.driver import detect
from ..messages import Event, Progress, Reason
from ..state.survey import Snapshot, layout_of
from ..user_python.imprint_runtime.decision import decide, is_same_folder
from ..user_python.imprint_runtime.names import CPU, CUDA
from ..user_python.imprint_runtime.tuned import identity
from ..user_python.imprint_runtime.tuned.setting import Setting
from ..user_python.imprint_runtime.tuned.store import NEVER_RUN, packages_in_force
from . import reply, save
from .choose.choice import Finding, choose
from .choose.cpu_threads import NO_GPU, with_threads
from .measure.bench import Bench
from .measure.replay import Gpus, replay, why_not_replayed, why_outdated
from .measure.series import Series
from .record import Recording
from .share import Change, change_shared

_MOST_MODELS = 32
BEYOND_THE_LIMIT = Reason("not_recorded", f"Only the {_MOST_MODELS} costliest models of a run are measured.")
_SAME = {*identity.KEYS, *Setting._fields, "conditions", "holds_for", "gpu"}  # in two copies of one entry
_SHARE_FOR_SECOND_MEASUREMENTS = 0.2  # of --timeout, and for threads


class Tuner:
    def __init__(self, gpus: Gpus, timeout: float, progress: Progress, shared_file: Path | None = None) -> None:
        self._gpus, self._timeout, self._progress, self.shared_file = gpus, timeout, progress, shared_file
        self.warnings = gpus.warnings

    @property
    def snapshot(self) -> Snapshot:
        return self._gpus.snapshot

    def save(self, findings: Sequence[Finding]) -> None:
        """A command that has run no model says nothing of those that it has loaded."""
        snapshot, decision = self.snapshot, self.snapshot.decision
        findings = [each for each in findings if is_same_folder(each.recording.home, str(snapshot.environment.home))]
        if all(finding.reason.code == NEVER_RUN for finding in findings):
            return
        with save.changing(snapshot, self.warnings) as store:
            earlier = save.with_shared(store.models, snapshot)
            self.warnings += reply.warnings_on_dropped(earlier, findings, decision)
            save.with_copies_in(snapshot.settings.data_dir, findings)
            store.models[:] = [model for model in save.with_findings(earlier, findings, decision) if not model.machine]
        self._share(lambda models: save.with_findings(models, findings, decision))

    def _share(self, change: Change) -> None:
        try:
            if self.shared_file:
                self.warnings += change_shared(self.snapshot, self.shared_file, change, self._progress)
        except SetupError as error:
            message = f"What was found is saved for this machine, and is not shared. {error.message}"
            raise SetupError(error.code, message, f"{error.fix} Then run `imprint-setup tune --share`.") from None

    def find(self, recordings: list[Recording], folder: Path, is_long_running: bool) -> list[Finding]:
        """The costliest model's first, as in `recordings`."""
        deadline = time.monotonic() + self._timeout
        self.require_the_same_runtime()
        waiting: list[Recording] = []
        findings = []
        for recording in recordings:
            self._stop_moving_to_cuda(recording)
            reason = why_not_replayed(recording, self._gpus)
            if reason is None and len(waiting) == _MOST_MODELS:
                reason = BEYOND_THE_LIMIT
            if reason:
                findings.append(Finding(recording, reason))
            else:
                waiting.append(recording)
        bench = Bench(self.snapshot, self.snapshot.driver or detect(), deadline, folder, self._progress)
        if self._gpus.proven or self._gpus.addable:
            measured, passed_over = self._measure(waiting, bench)
            findings = choose(measured, findings + passed_over, is_long_running)
        else:
            findings += [Finding(recording, NO_GPU) for recording in waiting]

        staying = [each for each in findings if each.recording in waiting and self._stays_on_the_cpu(each)]
        findings = [each for each in findings if each not in staying]
        findings += with_threads(staying, bench, is_long_running)
        for place, finding in enumerate(findings):
            reason = why_outdated(finding.recording, self.snapshot) if finding.recording in waiting else None
            if reason:
                findings[place] = Finding(finding.recording, reason)
        return sorted(findings, key=lambda each: recordings.index(each.recording))

    def _stays_on_the_cpu(self, finding: Finding) -> bool:
        if finding.winner or finding.recording.provider != CPU:
            return False
        for model in save.live_entries(finding.recording, self.snapshot):
            is_kept = not save.is_ended_by(model, finding, self.snapshot.decision)
            if is_kept and model.reaches(CPU) and model.provider != CPU:
                return False
        return True

    def _measure(self, waiting: list[Recording], bench: Bench) -> tuple[list[Series], list[Finding]]:
        """The models that were replayed on the providers, and why each of the others was not."""
        measured, passed_over, deadline = [], [], bench.deadline
        end = deadline - self._timeout * _SHARE_FOR_SECOND_MEASUREMENTS
        for done, recording in enumerate(waiting):
            calls = count(recording.calls, "call")
            if len(recording.kept) < recording.calls:
                calls += f", of which {len(recording.kept)} were kept"
            self._progress(Event("step", f"Model {done + 1} of {len(waiting)}: {recording.short_name}, {calls}"))
            # A model may take twice its equal share of the time: the first ones matter most, and most need far less.
            bench.deadline = time.monotonic() + (end - time.monotonic()) * 2 / (1 + len(waiting) - done)
            series, earlier = Series(recording, bench), save.live_entries(recording, self.snapshot)
            reason = replay(series, [model.setting for model in earlier if not model.holds_for], self._gpus)
            if reason:
                passed_over.append(Finding(recording, reason))
            else:
                measured.append(series)
                self._judge_earlier_settings(series)
        bench.deadline = deadline
        return measured, passed_over

    def _stop_moving_to_cuda(self, recording: Recording) -> None:
        for model in save.live_entries(recording, self.snapshot):
            if model.provider == CUDA and model.moves and recording.would_lose_cuda_in_children:
                warning = f"The earlier setting of {recording.name} now reaches only programs that name CUDA."
                self._replace_now(model, [model.model_copy(update={"moves": False})], f"{warning} This one forks.")

    def _judge_earlier_settings(self, series: Series) -> None:
        for model in save.live_entries(series.recording, self.snapshot):
            run = series.run_of(model.setting)
            why = run and save.why_harmful(run)
            if why:
                self._replace_now(model, [], f"{series.recording.name} loses its earlier setting: {why}.")
            elif model.corrects:
                series.is_corrected = True

    def _replace_now(self, model: TunedModel, successors: list[TunedModel], warning: str) -> None:
        """At once, so that a harmful setting is gone whatever fails later. The project's file may have it too."""

        def change(models: list[TunedModel]) -> list[TunedModel]:
            others = [each for each in models if each.model_dump(include=_SAME) != model.model_dump(include=_SAME)]
            return others + successors if others != models else models

        with save.changing(self.snapshot, self.warnings) as store:
            store.models[:] = change(store.models)
        self._share(change)
        self.warnings.append(warning)
        signals.interruptible_again()

    def require_the_same_runtime(self) -> None:
        """Another run can change it at any time, and what was measured holds only for this one."""
        before = self.snapshot.decision
        now = decide(layout_of(self.snapshot.environment, self.snapshot.settings.data_dir))
        if (now.provider, packages_in_force(now)) != (before.provider, packages_in_force(before)):
            message = "Another run changed the environment's runtime meanwhile, so nothing was tuned."
            raise SetupError("runtime_changed", message, "Tune again.")
