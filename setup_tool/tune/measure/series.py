"""Measures one model: first on the CPU, which gives the right answers, and then with the settings that it is given."""

import math
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from ..._plumbing.threads import run_all
from ..._plumbing.words import listed
from ...errors import file_errors
from ...host.advisories import wrong_results_in
from ...messages import Event, Reason
from ...providers import MAIN, ON_CPU, PROVIDERS_BY_NAME, Provider
from ...state.current_runtime import is_cudnn_optional
from ...user_python.imprint_runtime import cores
from ...user_python.imprint_runtime.tuned import session_options
from ...user_python.imprint_runtime.tuned.setting import Setting
from ..record import Recording
from . import answers
from .bench import Bench, Copy, Graph, Measured, Purpose, Trial, calls_of

PLAIN_CPU = Setting(ON_CPU.name)
_MANY_CORES, _LARGE_MODEL = 8, 1e9  # the second is in bytes
_AMPLE_DISK = 20  # times the model's size. A copy of an int8 one takes four
_GIVE_UP_FACTOR, _GIVE_UP_MS = 1.5, 1000  # a setting this far behind the quickest first pass so far is cut short


def not_moved(why: str, fix: str | None = None) -> Reason:
    return Reason("left_alone", f"It keeps its providers: {why}.", fix)


class Series:
    """The measurements of one model."""

    def __init__(self, recording: Recording, bench: Bench) -> None:
        self.recording, self.bench = recording, bench
        self.reference = Measured(PLAIN_CPU)  # the run that gives the right answers
        self.runs: list[Measured] = []  # that one comes first
        self.barred: dict[str, Reason] = {}  # by provider: why it may not get the model
        self.is_corrected = False  # by an earlier setting, which is right on these calls too
        self.earlier: Sequence[Setting] = ()  # of its live entries
        self.to_rewrite: Sequence[str] = ()  # the rewrites that will be asked for
        self.graph = Graph()
        with file_errors(bench.folder):
            self._folder = Path(tempfile.mkdtemp(dir=bench.folder))
        self._calls = calls_of(recording, self._folder)
        self._model = self._model_to_compare = recording.model_file or ""
        self.rounding: Sequence[Measured] = ()  # the runs that show the CPU's distance from itself, once answers differ
        self._why_rounding_is_unknown: str | None = "it was not worth the time"
        self._copies: dict[tuple[str, ...], Copy] = {}  # by the rewrites that were asked for, and by those that it has
        self._second_runs: dict[str, Measured] = {}
        self._cores = cores.usable()
        self._runs_side_by_side = self._cores >= _MANY_CORES and 0 < recording.size < _LARGE_MODEL  # 0 if unknown

    def read_graph(self) -> None:
        self.graph = self.bench.ask_onnx("facts", self._model, self._folder / "fixed")
        self._model_to_compare = self.graph.copy or self._model

    def measure_reference(self) -> Measured:
        run = self._measure(Trial(PLAIN_CPU, "reference", timed=self.recording.most_to_time))
        if self._model_to_compare != self._model and not (run.ms or run.timed_out):  # the copy may be at fault
            self._model_to_compare = self._model
            return self.measure_reference()
        self.reference = replace(run, agrees=None if answers.unrepeatable_outputs(run) else True)
        self.runs = [self.reference]
        return self.reference

    def rewrite(self, names: Sequence[str]) -> list[str]:
        """Makes a copy of the model, and returns those of the rewrites that changed it."""
        if names and tuple(names) not in self._copies:
            self.bench.progress(Event("step", f"Rewriting {self.recording.short_name}"))
            folder = self._folder.with_name(f"{self._folder.name}-copy-{len(self._copies)}")
            copy = self.bench.rewrite(self._model, names, self.graph.guards_on(MAIN), folder)
            self._copies[tuple(names)] = copy
            self._copies.setdefault(tuple(copy.rewrites), copy)
            if copy.error:
                setting, is_late = Setting(MAIN.name, rewrites=list(names)), copy.error.code == "out_of_time"
                self.runs.append(Measured(setting, finished=True, timed_out=is_late, error=copy.error.message))
        return list(self._copies.get(tuple(names), Copy()).rewrites)

    def copy_for(self, setting: Setting) -> Copy | None:
        return self._copies[tuple(setting.rewrites)] if setting.rewrites else None

    def compare(self, setting: Setting, *, may_measure_rounding: bool = True) -> Measured:
        """Times one setting and judges its answers, unless that has been done. One in doubt is judged again."""
        run = self.run_of(setting)
        if run is None:
            run = self._first_run(setting)
            self.runs.append(run)
        elif run.agrees is not None or run is self.reference:
            return run
        place = self.runs.index(run)
        is_due = may_measure_rounding and not self.rounding
        if is_due and answers.judged(run, self.reference).agrees is False:
            self.rounding = self._measure_rounding()
        self.runs[place] = self._judged(run)
        return self.runs[place]

    def once_more(self, run: Measured) -> Measured:
        """A second measurement, of the model itself. It is made when it is first asked for."""
        key = str(run.setting)
        if key not in self._second_runs:
            self._second_runs[key] = self._measure(Trial(run.setting, "time", len(self.reference.first_pass)))
        return self._second_runs[key]

    def free_disk(self) -> None:
        """Ends the comparing. The answers and copies of many models would fill the disk."""
        shutil.rmtree(self._folder, ignore_errors=True)
        for copy in self._copies.values():
            if copy.to_compare != copy.file:
                Path(copy.to_compare).unlink(missing_ok=True)

    def run_of(self, setting: Setting) -> Measured | None:
        own = self.recording.own
        return next((run for run in self.runs if run.setting.over(own) == setting.over(own)), None)

    def first_on(self, provider: str) -> Measured | None:
        """With the model as it is."""
        plain = [run for run in self.runs if run.setting.is_only_providers]
        return next((run for run in plain if run.setting.provider == provider), None)

    def defect_of(self, provider: Provider) -> str | None:
        """A known one, in one of the model's operators."""
        if provider.is_cpu:
            return None
        if provider.needs_ordinary_inputs and self.graph.partial_operators:
            partial = listed(self.graph.partial_operators)
            return f"This model's {partial} could give NaN or infinity, of which {provider.title} makes a number."
        version = self.bench.runtime.kernel_versions.get(provider.distribution)
        operators = {*self.reference.operators, *self.graph.operators}
        return wrong_results_in(provider.distribution, version, operators) if version else None

    def why_barred(self, provider: Provider) -> Reason | None:
        """The program's own provider needs no guards to be as safe as it is, so its other settings are tried."""
        is_a_move = provider.name != self.recording.provider
        if self.graph.error and is_a_move:
            return Reason("not_compared", f"No GPU was tried, since {self.graph.error.message}.", self.graph.error.fix)
        defect = self.defect_of(provider)
        if defect:
            return Reason("known_defect", f"{provider.title} was not tried. {defect}")
        if self.graph.unguarded and is_a_move:
            indices = f"the indices of its {listed(self.graph.unguarded)}"
            return not_moved(f"{indices} cannot be checked, and a GPU answers one that is out of range")
        return self.why_not_compared()

    def why_not_compared(self) -> Reason | None:
        """Why no run on a GPU could show that it is right."""
        if not self.reference.varied:
            message = "Its inputs were all empty or constant, so a GPU's answers to them prove nothing."
            return Reason("not_compared", message, "Try it on real inputs.")
        if self.reference.agrees is None:
            message = "Its answers vary from run to run on the CPU too, so a GPU's cannot be compared."
            if self.graph.error:
                message += f" Its random numbers could not be fixed, since {self.graph.error.message}."
                return Reason("not_compared", message, self.graph.error.fix)
            return Reason("not_compared", message)
        return None

    def _is_a_tuned_one(self, setting: Setting) -> bool:
        return setting != Setting(self.recording.provider) and not self.recording.is_made_up

    def _first_run(self, setting: Setting) -> Measured:
        if setting.rewrites and self.rewrite(setting.rewrites) != setting.rewrites:  # an earlier entry's
            return Measured(setting, finished=True, error="it could not be rewritten as before")
        trial = self._trial_of(setting)
        is_first_on_a_gpu = setting.provider != ON_CPU.name and all(run.provider.is_cpu for run in self.runs)
        if is_first_on_a_gpu and self._runs_side_by_side and self._has_ample_disk():
            # Both copies may be needed next. Each takes one core, as a GPU's run does.
            jobs: list[Callable[[], Any]] = [partial(self._measure, trial), lambda: self._nudged]
            jobs.append(partial(self.rewrite, self.to_rewrite))
            run: Measured = run_all(lambda job: job(), jobs, len(jobs), self.bench.stop)[0]
        else:
            run = self._measure(trial)
        if setting.rewrites and run.ms and run.description != self.reference.description:
            return Measured(setting, finished=True, error="its copy would describe its outputs in another way")
        return replace(run, defect=self.defect_of(run.provider))

    def _judged(self, run: Measured) -> Measured:
        run = answers.judged(run, self.reference, self.rounding)
        if run.fault and math.isfinite(run.fault.share) and self._why_rounding_is_unknown:
            doubt = f"{run.fault.words}, but its rounding could not be measured: {self._why_rounding_is_unknown}"
            return replace(run, agrees=None, fault=None, doubt=doubt)
        return run

    def _trial_of(self, setting: Setting) -> Trial:
        trial = Trial(setting, "compare", len(self.reference.first_pass), self.reference.answered)
        if self._is_a_tuned_one(setting):  # `check` shows the time of each
            right = [run.first_pass[1:] for run in self.runs if run.ms and run.agrees is not False]
            quickest = accumulate(min(right, key=sum, default=self.reference.first_pass[1:]), initial=0)
            trial = replace(trial, give_up_ms=[_GIVE_UP_FACTOR * ms + _GIVE_UP_MS for ms in quickest])
        on_cuda = [run.setting.rewrites for run in self.runs if run.provider.is_cuda]
        if setting.provider == MAIN.name and setting.rewrites not in on_cuda:  # the model's first, or a copy's
            is_optional = is_cudnn_optional(self.bench.runtime)
            trial = replace(trial, try_without_cudnn=is_optional, shows_its_memory=not setting.rewrites)
        return trial

    def _measure(self, trial: Trial) -> Measured:
        setting, again = trial.setting, ""
        copy = self.copy_for(setting) or Copy(file=self._model, to_compare=self._model_to_compare)
        model = copy.to_compare
        if trial.purpose == "time":
            model, again = copy.file, " again"
        self.bench.progress(Event("step", f"Timing {self.recording.short_name} on {setting}{again}"))
        if self._is_a_tuned_one(setting):  # only a tuned session has guards
            trial = replace(trial, guards=self.graph.guards_on(PROVIDERS_BY_NAME[setting.provider]))
        trial = replace(trial, setting=setting.over(self.recording.own))
        return replace(self.bench.measure(model, self._calls, trial), setting=setting)

    def _has_ample_disk(self) -> bool:
        """So that a copy that is not needed cannot take the room of one that is."""
        with file_errors(self._folder):
            return shutil.disk_usage(self._folder).free > _AMPLE_DISK * self.recording.size

    @cached_property
    def _nudged(self) -> Graph:
        return self.bench.ask_onnx("nudge", self._model_to_compare, self._folder / "nudged")

    def _measure_rounding(self) -> list[Measured]:
        """Before the GPU is blamed: in some models any change in rounding, on the CPU too, gives other answers."""
        self.bench.progress(Event("step", f"Measuring how far rounding moves {self.recording.short_name} on the CPU"))
        calls, workers = self._calls, 1
        if self._runs_side_by_side:  # nothing is timed, so both run at once
            threads = self._cores // 2
            options = session_options.with_attributes(calls["session_options"], intra_op_num_threads=threads)
            calls, workers = {**calls, "session_options": options}, 2

        def measure(purpose: Purpose) -> Measured:
            model = self._model_to_compare
            if purpose == "compare":
                if self._nudged.error:
                    return Measured(PLAIN_CPU, error=self._nudged.error.message)
                model = str(self._nudged.copy)
            return self.bench.measure(model, calls, Trial(PLAIN_CPU, purpose, 0, self.reference.answered))

        purposes: list[Purpose] = ["unoptimised", "compare"]
        unoptimised, nudged = run_all(measure, purposes, workers, self.bench.stop)
        self._why_rounding_is_unknown = None if answers.is_whole(nudged, self.reference) else nudged.cause
        return [unoptimised, nudged]
