"""Which settings are measured, and in which order: the CPU, then the few that each provider's descriptor lists."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from .._plumbing.words import setting_in_words
from ..messages import Event, Progress
from ..providers import ON_CPU, Provider, TimedSetting
from . import answers
from .measure import Bench, Measured, Trial

_GIVE_UP_FACTOR, _GIVE_UP_MS = 1.5, 1000  # of and beyond the quickest first pass so far
_UNOPTIMISED_MS = 500


@dataclass
class Series:
    """Each setting gets an equal share of the time that is left."""

    bench: Bench
    name: str  # of the model
    providers: Sequence[Provider]  # those on the GPU that are expected, in order
    progress: Progress
    is_cudnn_optional: bool
    # The provider that a program has for this model, with its options. Then a setting that is far behind is cut short.
    own: tuple[Provider, Mapping[str, str]] | None = None
    shapes_keep_changing: bool = False

    runs: list[Measured] = field(default_factory=list)  # the CPU's first
    # The outputs in which the CPU differs from itself: in a second run, and with graph optimisations off.
    random: set[str] = field(default_factory=set)
    chaotic: set[str] = field(default_factory=set)
    _tried_unoptimised: bool = False
    _second_runs: list[Measured] = field(default_factory=list)

    @property
    def reference(self) -> Measured:
        return self.runs[0]

    def on_cpu(self) -> Measured:
        self.runs = [self._measure(Trial(ON_CPU, {}, "reference"), _number_of_settings(self.providers))]
        self.random = self._differing_outputs(self.reference)
        self.runs = [answers.judged(self.reference, self.reference.precision, self.random)]
        return self.reference

    def once_more(self, run: Measured, to_come: int) -> Measured:
        """The setting's second measurement, in a new process. It is made when it is first asked for."""
        for second in self._second_runs:
            if second.provider == run.provider and second.options == run.options:
                return second
        self._second_runs.append(self._measure(Trial(run.provider, run.options, "time", self._calls), to_come))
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
            run = self._compare(provider, options, len(waiting) + later, is_first)
            if is_first and not (run.ms or run.gave_up):
                return
            if run.agrees is False and provider.precise_options and not precise:
                precise = provider.precise_options
                could_win = waiting[0] in candidates and not run.gave_up
                if could_win:
                    continue
            waiting.pop(0)

    def _candidates(self, provider: Provider) -> list[dict[str, str]]:
        """The options that could win, the plainest first."""
        settings = _settings_for(provider, self.reference.operators)
        options = [dict(setting.options) for setting in settings]
        if self.shapes_keep_changing and any(setting.beats_defaults_on_new_shapes for setting in settings):
            return options
        return [{}, *options]

    def _is_own(self, provider: Provider) -> bool:
        return self.own is not None and self.own[0] == provider

    def _compare(self, provider: Provider, options: dict[str, str], to_come: int, is_first: bool) -> Measured:
        is_own = is_first and self._is_own(provider)
        without_cudnn = is_first and provider.is_cuda and self.is_cudnn_optional
        trial = Trial(provider, options, "compare", self._calls, None if is_own else self._give_up_ms(), without_cudnn)
        run = self._measure(trial, to_come)
        self._try_unoptimised(run, to_come)
        self.runs.append(answers.judged(run, self.reference.precision, self._unstable_in(run)))
        return self.runs[-1]

    def _try_unoptimised(self, run: Measured, to_come: int) -> None:
        """Before the GPU is blamed: in some models any change in rounding, on the CPU too, gives other answers."""
        differing, unstable = answers.differing(run, self.reference.precision), self._unstable_in(run)
        calls = list(dict.fromkeys(each["call"] for each in differing if each["name"] not in unstable))
        if self._tried_unoptimised or not calls:
            return
        self._tried_unoptimised = True
        trial = Trial(ON_CPU, {}, "unoptimised", self._calls_to_repeat(calls))
        self.chaotic = self._differing_outputs(self.bench.measure(trial, 1 / (1 + to_come)))

    def _calls_to_repeat(self, worst_first: Sequence[int]) -> list[int]:
        if self.random:  # a call gets the same random numbers only after the same calls
            return list(range(min(worst_first) + 1))
        calls, ms = [], 0.0
        for call in worst_first:
            calls.append(call)
            ms += self.reference.first_pass[call]
            if ms > _UNOPTIMISED_MS:
                break
        return calls

    def _unstable_in(self, run: Measured) -> set[str]:
        """The outputs that cannot be compared with the CPU's."""
        return self.chaotic if run.has_the_cpus_random_numbers else self.chaotic | self.random

    def _differing_outputs(self, on_cpu: Measured) -> set[str]:
        return {each["name"] for each in answers.differing(on_cpu, self.reference.precision)}

    def _measure(self, trial: Trial, to_come: int) -> Measured:
        setting = setting_in_words(trial.provider.name, trial.options)
        self.progress(Event("step", f"Timing {self.name} on {setting}{' again' if trial.purpose == 'time' else ''}"))
        run = self.bench.measure(
            replace(trial, options=self._with_own(trial.provider, trial.options)), 1 / (1 + to_come)
        )
        return replace(run, options=trial.options)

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
    def _calls(self) -> list[int]:
        """Those that the CPU had time for."""
        return list(range(len(self.reference.first_pass)))


def _number_of_settings(providers: Sequence[Provider]) -> int:
    return sum(1 + len(provider.settings) for provider in providers)


def _settings_for(provider: Provider, operators: Sequence[str]) -> list[TimedSetting]:
    """All of them where the runtime is too old to tell a model's operators."""
    settings = []
    for setting in provider.settings:
        if not operators or any(setting.only_for in operator for operator in operators):
            settings.append(setting)
    return settings
