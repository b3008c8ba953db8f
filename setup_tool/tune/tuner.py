"""Measures recorded models, chooses their settings and saves those: for `tune`, and for programs that tune themselves.

Providers come first. The threads of the models that stay on the CPU are measured and chosen after them.
A plugin of --fallback is added beside CUDA on trial, and stays only while a model uses it.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from .._plumbing import signals
from .._plumbing.words import count, sentences
from ..documents.runs import Result
from ..documents.stored import TunedModel
from ..environment.access import prepared, recovered
from ..errors import SetupError
from ..host.driver import detect
from ..install.set_up import set_up
from ..messages import Event, Progress, Reason, silent
from ..options import Options
from ..providers import ON_CPU, Provider, allowed_fallbacks, provider_named
from ..state.current_runtime import current
from ..state.settings import resolve
from ..state.survey import Snapshot, layout_of, survey
from ..state.tuned import plugins_in_use, read_tuned
from ..user_python.imprint_runtime.decision import decide, is_same_folder
from ..user_python.imprint_runtime.names import CPU, CUDA
from ..user_python.imprint_runtime.record.recorder import AFTER_A_FORK
from ..user_python.imprint_runtime.tuned import identity
from ..user_python.imprint_runtime.tuned.setting import Setting
from ..user_python.imprint_runtime.tuned.store import IS_SEEDED, NEVER_RUN, packages_in_force
from . import reply, save
from .choose.choice import Finding, choose
from .choose.cpu_threads import NO_GPU, with_threads
from .measure.bench import Bench
from .measure.search import measure_candidates
from .measure.series import Series, not_moved
from .record import FREE_SOME_SPACE, Recording
from .save import Change

_MOST_MODELS = 32
BEYOND_THE_LIMIT = Reason("not_recorded", f"Only the {_MOST_MODELS} costliest models of a run are measured.")
_FILE_HAS_CHANGED = Reason("not_recorded", "Its file has gone or changed since it was loaded.", "Leave it in place.")
_LOAD_IN_EACH_WORKER = "Load it in each worker instead: start them with `spawn`, or gunicorn without --preload."
_SAME = {*identity.KEYS, *Setting._fields, "conditions", "holds_for", "gpu"}  # in two copies of one entry
_SHARE_FOR_SECOND_MEASUREMENTS = 0.2  # of --timeout, and for threads
_SECONDS_TO_ADD = 5  # with less time left, a plugin could not be timed after its smoke test


def set_up_to_tune(options: Options, progress: Progress) -> tuple[Result, Snapshot]:
    """A run, and the environment as it leaves it."""
    with prepared(options, progress) as environment:
        if not resolve(options, environment).autoload:
            message = "tune needs the start-up hook, which --no-autoload leaves out."
            raise SetupError("no_autoload", message, "Add --autoload.")
        result = set_up(options, environment, progress)
        signals.interruptible_again()
        return result, survey(options, environment if environment.exists else recovered(options, progress))


class Tuner:
    def __init__(self, snapshot: Snapshot, timeout: float, progress: Progress, shared_file: Path | None = None) -> None:
        self.snapshot, self._timeout, self.progress, self.shared_file = snapshot, timeout, progress, shared_file
        self.warnings: list[str] = []
        self._options = replace(snapshot.options, retry_gpu=False, replace=False)
        self._to_add: list[Provider] = []  # plugins, until they have been added
        is_asked_for = bool(snapshot.options.command)  # in the background, nothing is installed
        if is_asked_for and snapshot.settings.may_add_plugins and snapshot.is_writable:
            plugins = [each for each in allowed_fallbacks(snapshot.settings.fallback) if each.plugin]
            self._to_add = [each for each in plugins if each not in self.gpus and each.lock in snapshot.locks]
        self._on_trial: set[str] = set()  # those added, as --beside names them

    @property
    def gpus(self) -> list[Provider]:
        """The providers that are proven, but for the CPU."""
        decision = self.snapshot.decision
        names = [decision.provider, *(plugin.name for plugin in decision.beside if not plugin.is_damaged)]
        return [provider for provider in map(provider_named, names) if provider and not provider.is_cpu]

    def find(self, recordings: list[Recording], folder: Path, is_long_running: bool) -> list[Finding]:
        """The costliest model's first, as in `recordings`."""
        deadline = time.monotonic() + self._timeout
        self.require_the_same_runtime()
        waiting: list[Recording] = []
        findings = []
        for recording in recordings:
            self._stop_moving_to_cuda(recording)
            reason = self._why_not_replayed(recording)
            if reason or len(waiting) == _MOST_MODELS:
                findings.append(Finding(recording, reason or BEYOND_THE_LIMIT))
            else:
                waiting.append(recording)
        bench = Bench(self.snapshot, self.snapshot.driver or detect(), deadline, folder, self.progress)
        if self.gpus or self._to_add:
            measured, passed_over = self._measure(waiting, bench)
            findings = choose(measured, findings + passed_over, is_long_running)
        else:
            findings += [Finding(recording, NO_GPU) for recording in waiting]

        staying = [each for each in findings if each.recording in waiting and self._stays_on_the_cpu(each)]
        findings = [each for each in findings if each not in staying]
        findings += with_threads(staying, bench, is_long_running)
        digests = identity.Digests(str(self.snapshot.settings.data_dir))
        for place, recording in enumerate(each.recording for each in findings):
            file = identity.Source(recording.model_file or "")
            if recording in waiting and not identity.matching([recording.identity], file, digests):
                findings[place] = Finding(recording, _FILE_HAS_CHANGED)  # while it was measured
        return sorted(findings, key=lambda each: recordings.index(each.recording))

    def _why_not_replayed(self, recording: Recording) -> Reason | None:
        if not is_same_folder(recording.home, str(self.snapshot.environment.home)):
            message = f"It ran in another environment, {Path(recording.home).parent}."
            return Reason("left_alone", message, "Name that one with --venv.")
        if recording.left_alone:
            fix = _LOAD_IN_EACH_WORKER if recording.left_alone == AFTER_A_FORK else None
            return Reason("left_alone", f"It is left as it is: {recording.left_alone}.", fix)
        if recording.has_begun and not recording.calls:
            return Reason(NEVER_RUN, "Each of its calls failed or hung.", "Make the command work by itself.")
        if not recording.calls:
            return Reason(NEVER_RUN, "It was loaded, and never run.", "Tune a command that runs it.")
        if not recording.timed or recording.lacks_extremes:
            fix = None if recording.bound == "bytes" else FREE_SOME_SPACE
            return Reason("not_recorded", "There was no room to keep its largest inputs.", fix)
        if recording.model_file is None:
            return _FILE_HAS_CHANGED
        if provider_named(recording.provider) not in (ON_CPU, *self.gpus):
            return Reason("left_alone", f"It is left as it is: {recording.provider} is not proven here.")
        return None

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
            self.progress(Event("step", f"Model {done + 1} of {len(waiting)}: {recording.short_name}, {calls}"))
            # A model may take twice its equal share of the time: the first ones matter most, and most need far less.
            bench.deadline = time.monotonic() + (end - time.monotonic()) * 2 / (1 + len(waiting) - done)
            series = Series(recording, bench)
            reason = self._replay(series)
            if reason:
                passed_over.append(Finding(recording, reason))
            else:
                measured.append(series)
                self._judge_earlier_settings(series)
        bench.deadline = deadline
        return measured, passed_over

    def _replay(self, series: Series) -> Reason | None:
        """Measures the candidates, and the model's earlier settings. Returns why that would be in vain, if it would."""
        recording = series.recording
        series.earlier = [model.setting for model in save.live_entries(recording, self.snapshot) if not model.holds_for]
        if recording.would_lose_cuda_in_children:
            why = "its program forks once it is loaded, and a child cannot use the CUDA that its parent has started"
            return not_moved(why, _LOAD_IN_EACH_WORKER)
        series.read_graph()
        if series.graph.is_random and (series.graph.is_seeded or recording.is_seeded):
            return not_moved(IS_SEEDED)
        if series.measure_reference().ms:
            measure_candidates(series, ON_CPU)
            for provider in sorted([*self.gpus, *self._to_add], key=lambda each: each.name != recording.provider):
                self._replay_on(provider, series)
            for setting in series.earlier:
                if provider_named(setting.provider) in (ON_CPU, *self.gpus):
                    series.compare(setting)
        series.free_disk()
        return None

    def _replay_on(self, provider: Provider, series: Series) -> None:
        if (
            provider in self._to_add
            and not series.why_barred(provider)
            and series.bench.seconds_left >= _SECONDS_TO_ADD
        ):
            self._add_plugins(series.bench)
        why_barred = series.why_barred(provider)  # a plugin's defects are known only once its version is
        if why_barred:
            series.barred[provider.name] = why_barred
        if provider in self.gpus and not why_barred:
            measure_candidates(series, provider)
        elif provider.name == series.recording.provider:
            series.compare(Setting(provider.name))

    def _add_plugins(self, bench: Bench) -> None:
        """Never before the command has run, since it would see them among its providers."""
        self._on_trial = {plugin.lock for plugin in self._to_add}.difference(self.snapshot.settings.beside)
        self._to_add = []
        timeout = min(self._options.smoke_timeout, bench.seconds_left)
        options = replace(self._options, try_plugins=True, smoke_timeout=timeout)
        try:
            result, self.snapshot = set_up_to_tune(options, self.progress)
        except SetupError as error:
            self.warnings.append(f"No plugin was tried. {error}")
            return
        bench.runtime = current(self.snapshot)
        for attempt in result.beside:
            if attempt.outcome != "chosen":
                reason = attempt.reason
                self.warnings.append(sentences(f"{attempt.backend} was not tried.", reason.message, reason.fix))

    def remove_unused_plugins(self) -> None:
        """If this fails, the next run does it."""
        with suppress(SetupError):
            if self._on_trial - plugins_in_use(read_tuned(self.snapshot.settings.data_dir).document.models):
                set_up_to_tune(self._options, silent)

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
                self.warnings += save.change_shared(self.snapshot, self.shared_file, change, self.progress)
        except SetupError as error:
            message = f"What was found is saved for this machine, and is not shared. {error.message}"
            raise SetupError(error.code, message, f"{error.fix} Then run `imprint-setup tune --share`.") from None
