"""The ways onto the GPU that `tune` tries. A plugin of --fallback is added on trial, and stays if a model uses it."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from .._plumbing.words import sentences
from ..documents.runs import Result
from ..errors import SetupError
from ..host.driver import detect
from ..messages import Progress, silent
from ..options import Options
from ..providers import Provider, allowed_fallbacks, provider_named
from ..state.current_runtime import current, gpu_build, is_cudnn_optional
from ..state.survey import Snapshot
from ..state.tuned import plugins_in_use, read_tuned
from .measure.bench import Bench

SetUp = Callable[[Options, Progress], tuple[Result, Snapshot]]  # a run, and the environment as it leaves it

_SECONDS_TO_ADD = 5  # with less time left, a plugin could not be timed after its test


class Gpus:
    def __init__(self, snapshot: Snapshot, set_up: SetUp, progress: Progress) -> None:
        self.snapshot = snapshot
        self.warnings: list[str] = []
        self._options = replace(snapshot.options, retry_gpu=False, replace=False)
        self._set_up, self._progress = set_up, progress
        self._on_trial: set[str] | None = None  # the plugins that were added, as --beside names them

    @property
    def proven(self) -> list[Provider]:
        decision = self.snapshot.decision
        names = [decision.provider, *(plugin.name for plugin in decision.beside if not plugin.is_damaged)]
        return [provider for provider in map(provider_named, names) if provider and not provider.is_cpu]

    @property
    def addable(self) -> list[Provider]:
        snapshot = self.snapshot
        if self._on_trial is not None or not (snapshot.settings.may_add_plugins and snapshot.is_writable):
            return []
        chosen = [provider for provider in allowed_fallbacks(snapshot.settings.fallback) if provider.plugin]
        return [plugin for plugin in chosen if plugin not in self.proven and plugin.lock in snapshot.locks]

    @property
    def is_cudnn_optional(self) -> bool:
        return is_cudnn_optional(current(self.snapshot))

    def bench(self, deadline: float) -> Bench:
        snapshot = self.snapshot
        runtime, driver = current(snapshot), snapshot.machine.driver or detect()
        gpu = gpu_build(snapshot, runtime).gpu_to_test(driver)
        return Bench(snapshot.environment.python, runtime.view, driver, gpu, deadline, runtime.kernel_versions)

    def add_plugins(self, deadline: float) -> None:
        """Never before the command has run, since it would see them among its providers."""
        seconds_left = deadline - time.monotonic()
        if not self.addable or seconds_left < _SECONDS_TO_ADD:
            return
        self._on_trial = {plugin.lock for plugin in self.addable}.difference(self.snapshot.settings.beside)
        options = replace(self._options, try_plugins=True, smoke_timeout=min(self._options.smoke_timeout, seconds_left))
        try:
            result, self.snapshot = self._set_up(options, self._progress)
        except SetupError as error:
            self.warnings.append(f"No plugin was tried. {error}")
            return
        for attempt in result.beside:
            if attempt.outcome != "chosen":
                reason = attempt.reason
                self.warnings.append(sentences(f"{attempt.backend} was not tried.", reason.message, reason.fix))

    def remove_unused_plugins(self) -> None:
        """If this fails, the next run does it."""
        with suppress(SetupError):
            in_use = plugins_in_use(read_tuned(self.snapshot.settings.data_dir).document.models)
            if self._on_trial and self._on_trial - in_use:
                self._set_up(self._options, silent)
