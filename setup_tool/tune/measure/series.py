"""Which settings are measured, and in which order: the CPU, then the few that each provider's descriptor lists."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from ..._plumbing.words import listed, setting_in_words
from ...host.advisories import wrong_results_in
from ...messages import Event, Progress, Reason
from ...providers import ON_CPU, Provider, TimedSetting
from . import answers
from .bench import Bench, Measured, Subject, Trial
from .graphs import Graph, GraphError, Graphs

_GIVE_UP_FACTOR, _GIVE_UP_MS = 1.5, 1000  # of and beyond the quickest first pass so far


@dataclass
class Series:
    """Each setting gets an equal share of the time that is left."""

    bench: Bench
    subject: Subject
    graphs: Graphs
    name: str  # of the model
    providers: Sequence[Provider]  # those on the GPU that are expected, in order
    progress: Progress
    is_cudnn_optional: bool
    # The provider that a program has for this model, with its options. Then a setting that is far behind is cut short.
    own: tuple[Provider, Mapping[str, str]] | None = None
    shapes_keep_changing: bool = False

    runs: list[Measured] = field(default_factory=list)  # the CPU's first
    graph: Graph | None = None
    graph_error: GraphError | None = None
    _copy: str | None = None  # of the model, with fixed numbers in place of random ones
    _rounding: list[Measured] | None = None  # the runs that show the CPU's distance from itself
    _why_rounding_is_unknown: str | None = None
    _second_runs: list[Measured] = field(default_factory=list)

    @property
    def reference(self) -> Measured:
        return self.runs[0]

    def read_graph(self) -> None:
        try:
            self.graph = self.graphs.read(self.subject.model, self.subject.folder / "fixed", self.bench.seconds_left)
        except GraphError as error:
            self.graph_error = error
        else:
            self._copy = self.graph.with_fixed_numbers

    def on_cpu(self) -> Measured:
        run = self._measure(Trial(ON_CPU, {}, "reference"), _number_of_settings(self.providers))
        if self._copy and not (run.ms or run.timed_out):  # the copy may be at fault
            self._copy = None
            return self.on_cpu()
        self.runs = [replace(run, agrees=None if answers.unrepeatable_outputs(run) else True)]
        return self.reference

    def once_more(self, run: Measured, to_come: int) -> Measured:
        """The setting's second measurement, of the model itself. It is made when it is first asked for."""
        for second in self._second_runs:
            if second.provider == run.provider and second.options == run.options:
                return second
        self._second_runs.append(self._measure(Trial(run.provider, run.options, "time", self._timed), to_come))
        return self._second_runs[-1]

    def on_gpu(self, provider: Provider) -> None:
        """Times its first setting, and the others if that ran. Once answers differ, all go on more precisely."""
        later = _number_of_settings(self.providers[self.providers.index(provider) + 1 :])
        candidates = self._candidates(provider)
        waiting = list(candidates)
        if self._is_own(provider) and {} not in candidates:
            waiting.insert(0, {})  # only to learn what the program has now
        precise: Mapping[str, str] = {}
        tried: list[dict[str, str]] = []
        while waiting:
            options = {**waiting[0], **precise}
            if self._with_own(provider, options) in tried:
                waiting.pop(0)
                continue
            is_first = not tried
            tried.append(self._with_own(provider, options))
            run = self.compare(provider, options, len(waiting) + later, is_first=is_first)
            if is_first and not (run.ms or run.gave_up):
                return
            if (run.fault or run.doubt) and provider.precise_options and not precise:
                precise = provider.precise_options
                could_win = waiting[0] in candidates and not run.gave_up
                if could_win:
                    continue
            waiting.pop(0)

    def compare(self, provider: Provider, options: dict[str, str], to_come: int, *, is_first: bool = False) -> Measured:
        """Times one setting, and judges its answers."""
        trial = Trial(provider, options, "compare", self._timed, self.reference.answered)
        if not (is_first and self._is_own(provider)):
            trial = replace(trial, give_up_ms=self._give_up_ms())
        if is_first and provider.is_cuda and self.is_cudnn_optional:
            trial = replace(trial, try_without_cudnn=True)
        run = replace(self._measure(trial, to_come), defect=self.defect_of(provider))
        if self._rounding is None and answers.judged(run, self.reference).agrees is False:
            self._rounding = self._measure_rounding(to_come)
        run = answers.judged(run, self.reference, self._rounding or ())
        if run.fault and math.isfinite(run.fault.share) and self._why_rounding_is_unknown:
            doubt = f"{run.fault.words}, but its rounding could not be measured: {self._why_rounding_is_unknown}"
            run = replace(run, agrees=None, fault=None, doubt=doubt)
        self.runs.append(run)
        return run

    def defect_of(self, provider: Provider) -> str | None:
        if provider.needs_ordinary_inputs and self.graph and self.graph.partial_operators:
            partial = listed(self.graph.partial_operators)
            return f"This model's {partial} could give NaN or infinity, of which {provider.title} makes a number."
        version = self.bench.versions.get(provider.distribution)
        operators = {*self.reference.operators, *(self.graph.operators if self.graph else ())}
        return wrong_results_in(provider.distribution, version, operators) if version else None

    def why_not_compared(self) -> Reason | None:
        """Why no run on a GPU could show that it is right."""
        if not self.reference.varied:
            message = "Its inputs were all empty or constant, so a GPU's answers to them prove nothing."
            return Reason("not_compared", message, "Try it on real inputs.")
        if self.reference.agrees is None:
            message = "Its answers vary from run to run on the CPU too, so a GPU's cannot be compared."
            if self.graph_error:
                message += f" Its random numbers could not be fixed, since {self.graph_error.why}."
                return Reason("not_compared", message, self.graph_error.fix)
            return Reason("not_compared", message)
        return None

    def _candidates(self, provider: Provider) -> list[dict[str, str]]:
        """The options that could win, the plainest first."""
        settings = _settings_for(provider, self.reference.operators)
        options = [dict(setting.options) for setting in settings]
        if self.shapes_keep_changing and any(setting.beats_defaults_on_new_shapes for setting in settings):
            return options
        return [{}, *options]

    def _is_own(self, provider: Provider) -> bool:
        return self.own is not None and self.own[0] == provider

    def _measure_rounding(self, to_come: int) -> list[Measured]:
        """Before the GPU is blamed: in some models any change in rounding, on the CPU too, gives other answers."""
        self.progress(Event("step", f"Measuring how far rounding moves {self.name} on the CPU"))
        subject, share = self._subject_to_compare, 1 / (1 + to_come)
        trial = Trial(ON_CPU, {}, "unoptimised", timed=0, compared=self.reference.answered)
        runs = [self.bench.measure(subject, trial, share)]
        try:
            nudged = self.graphs.nudged(subject.model, subject.folder / "nudged", self.bench.seconds_left)
        except GraphError as error:
            self._why_rounding_is_unknown = error.why
            return runs
        runs.append(self.bench.measure(replace(subject, model=nudged), replace(trial, purpose="compare"), share))
        if not answers.is_whole(runs[-1], self.reference):
            self._why_rounding_is_unknown = runs[-1].cause
        return runs

    def _measure(self, trial: Trial, to_come: int) -> Measured:
        provider, options = trial.provider, trial.options
        setting = setting_in_words(provider.name, options)
        self.progress(Event("step", f"Timing {self.name} on {setting}{' again' if trial.purpose == 'time' else ''}"))
        is_as_the_program_has_it = self.own is None or (self._is_own(provider) and not options)
        if self.graph and not is_as_the_program_has_it:
            trial = replace(trial, guards=self.graph.guards_on(provider))
        subject = self.subject if trial.purpose == "time" else self._subject_to_compare
        run = self.bench.measure(subject, replace(trial, options=self._with_own(provider, options)), 1 / (1 + to_come))
        return replace(run, options=options)

    @property
    def _subject_to_compare(self) -> Subject:
        return replace(self.subject, model=self._copy or self.subject.model)

    def _with_own(self, provider: Provider, options: dict[str, str]) -> dict[str, str]:
        if self.own and self.own[0] == provider:
            return {**self.own[1], **options}
        return options

    def _give_up_ms(self) -> list[float] | None:
        if self.own is None:
            return None
        right = [run for run in self.runs if run.ms and run.agrees is not False]
        quickest = min((run.first_pass[1:] for run in right), key=sum, default=self.reference.first_pass[1:])
        return [_GIVE_UP_FACTOR * ms + _GIVE_UP_MS for ms in accumulate(quickest, initial=0)]

    @property
    def _timed(self) -> int:
        """As many calls as the CPU had time for."""
        return len(self.reference.first_pass)


def _number_of_settings(providers: Sequence[Provider]) -> int:
    return sum(1 + len(provider.settings) for provider in providers)


def _settings_for(provider: Provider, operators: Sequence[str]) -> list[TimedSetting]:
    """All of them where the runtime is too old to tell a model's operators."""
    settings = []
    for setting in provider.settings:
        if not operators or any(setting.only_for in operator for operator in operators):
            settings.append(setting)
    return settings
