"""Which settings `check` times, and in which order: the CPU, then the few that each provider's descriptor lists."""

from collections.abc import Sequence

from .._plumbing.words import setting_in_words
from ..messages import Event, Progress
from ..providers import ON_CPU, Provider
from .judge import setting_of
from .measure import Bench, Measured


class Series:
    """Each setting gets an equal share of the time that is left."""

    def __init__(self, bench: Bench, providers: Sequence[Provider], progress: Progress) -> None:
        self._bench, self._providers, self._progress = bench, providers, progress

    def on_cpu(self) -> Measured:
        return self._measure(ON_CPU, {}, to_come=_number_of_settings(self._providers))

    def on_gpu(self, on_cpu: Measured, *, is_cudnn_optional: bool) -> list[Measured]:
        runs = []
        for place, provider in enumerate(self._providers):
            later = _number_of_settings(self._providers[place + 1 :])
            runs += self._on_provider(provider, on_cpu, later, without_cudnn=provider.is_cuda and is_cudnn_optional)
        return runs

    def _on_provider(self, provider: Provider, on_cpu: Measured, later: int, *, without_cudnn: bool) -> list[Measured]:
        """Times its defaults; its other settings, if those ran; and, more precisely, each that gave other answers."""
        waiting = _settings_for(provider, on_cpu.operators)
        if provider.precise_options:
            later += 1
        runs = [self._measure(provider, {}, len(waiting) + later, without_cudnn)]
        while waiting and runs[0].ms:
            runs.append(self._measure(provider, waiting.pop(0), len(waiting) + later))
        if not provider.precise_options:
            return runs
        differing = [run for run in runs if setting_of(run, on_cpu.is_repeated_exactly).agrees is False]
        while differing:
            options = {**differing.pop(0).options, **provider.precise_options}
            runs.append(self._measure(provider, options, len(differing) + later - 1))
        return runs

    def _measure(
        self, provider: Provider, options: dict[str, str], to_come: int, without_cudnn: bool = False
    ) -> Measured:
        self._progress(Event("step", f"Timing {self._bench.model.name} on {setting_in_words(provider.name, options)}"))
        return self._bench.measure(provider, options, 1 / (1 + to_come), without_cudnn)


def _number_of_settings(providers: Sequence[Provider]) -> int:
    return sum(1 + len(provider.settings) for provider in providers)


def _settings_for(provider: Provider, operators: Sequence[str]) -> list[dict[str, str]]:
    """All of them where the runtime is too old to tell a model's operators."""
    settings = []
    for setting in provider.settings:
        if not operators or any(setting.only_for in operator for operator in operators):
            settings.append(dict(setting.options))
    return settings
