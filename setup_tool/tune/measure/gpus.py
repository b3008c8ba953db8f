"""The ways onto the GPU that `tune` tries. A plugin of --fallback is added on trial, and stays if a model uses it."""

from contextlib import suppress
from dataclasses import replace

from ..._plumbing import signals
from ..._plumbing.words import sentences
from ...documents.runs import Result
from ...environment.access import prepared, recovered
from ...errors import SetupError
from ...host.driver import detect
from ...install.set_up import set_up
from ...messages import Progress, silent
from ...options import Options
from ...providers import Provider, allowed_fallbacks, provider_named
from ...state.settings import resolve
from ...state.survey import Snapshot, survey
from ...state.tuned import plugins_in_use, read_tuned
from .bench import Bench

_SECONDS_TO_ADD = 5  # with less time left, a plugin could not be timed after its test


class Gpus:
    def __init__(self, options: Options, progress: Progress) -> None:
        """Sets the environment up, if need be."""
        self.result, self.snapshot = _set_up(options, progress)
        self.warnings: list[str] = []
        self._options, self._progress = replace(options, retry_gpu=False, replace=False), progress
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

    def bench(self, deadline: float) -> Bench:
        return Bench(self.snapshot, self.snapshot.machine.driver or detect(), deadline)

    def add_plugins(self, seconds_left: float) -> None:
        """Never before the command has run, since it would see them among its providers."""
        if not self.addable or seconds_left < _SECONDS_TO_ADD:
            return
        self._on_trial = {plugin.lock for plugin in self.addable}.difference(self.snapshot.settings.beside)
        options = replace(self._options, try_plugins=True, smoke_timeout=min(self._options.smoke_timeout, seconds_left))
        try:
            result, self.snapshot = _set_up(options, self._progress)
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
                _set_up(self._options, silent)


def _set_up(options: Options, progress: Progress) -> tuple[Result, Snapshot]:
    """A run, and the environment as it leaves it."""
    with prepared(options, progress) as (environment, probe):
        if not resolve(options, environment).autoload:
            message = "tune needs the start-up hook, which --no-autoload leaves out."
            raise SetupError("no_autoload", message, "Add --autoload.")
        result = set_up(options, environment, probe, progress)
        signals.interruptible_again()
        return result, survey(options, environment if environment.exists else recovered(options, progress), probe)
