"""Which of a program's models `tune` replays, and on which providers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..._plumbing import signals
from ..._plumbing.words import listed, sentences
from ...documents.runs import Result
from ...environment.access import prepared, recovered
from ...errors import SetupError
from ...install.set_up import set_up
from ...messages import Progress, Reason, silent
from ...options import Options
from ...providers import ON_CPU, Provider, allowed_fallbacks, provider_named
from ...state.current_runtime import current
from ...state.settings import resolve
from ...state.survey import Snapshot, survey
from ...state.tuned import plugins_in_use, read_tuned
from ...user_python.imprint_runtime.decision import is_same_folder
from ...user_python.imprint_runtime.record.recorder import AFTER_A_FORK
from ...user_python.imprint_runtime.tuned import identity
from ...user_python.imprint_runtime.tuned.setting import Setting
from ...user_python.imprint_runtime.tuned.store import IS_SEEDED
from ..record import FREE_SOME_SPACE, Recording
from .bench import Bench
from .search import measure_candidates
from .series import Series

_SECONDS_TO_ADD = 5  # with less time left, a plugin could not be timed after its test
_FILE_HAS_CHANGED = Reason("not_recorded", "Its file has gone or changed since it was loaded.", "Leave it in place.")
_LOAD_IN_EACH_WORKER = "Load it in each worker instead: start them with `spawn`, or gunicorn without --preload."


class Gpus:
    """The providers to try. A plugin of --fallback is added on trial, and stays if a model uses it."""

    def __init__(self, snapshot: Snapshot, progress: Progress = silent, *, may_add_plugins: bool = False) -> None:
        self.snapshot, self._progress = snapshot, progress
        self.warnings: list[str] = []
        self._options = replace(snapshot.options, retry_gpu=False, replace=False)
        self._on_trial: set[str] | None = None if may_add_plugins else set()  # those added, as --beside names them

    @classmethod
    def set_up(cls, options: Options, progress: Progress) -> tuple[Result, "Gpus"]:
        """After a run."""
        result, snapshot = _set_up(options, progress)
        return result, cls(snapshot, progress, may_add_plugins=True)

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
        chosen = allowed_fallbacks(snapshot.settings.fallback)
        return [each for each in chosen if each.plugin and each not in self.proven and each.lock in snapshot.locks]

    def can_run(self, provider: str) -> bool:
        return provider_named(provider) in (ON_CPU, *self.proven)

    def add_plugins(self, bench: Bench) -> None:
        """Never before the command has run, since it would see them among its providers."""
        seconds_left = bench.seconds_left
        if not self.addable or seconds_left < _SECONDS_TO_ADD:
            return
        self._on_trial = {plugin.lock for plugin in self.addable}.difference(self.snapshot.settings.beside)
        options = replace(self._options, try_plugins=True, smoke_timeout=min(self._options.smoke_timeout, seconds_left))
        try:
            result, self.snapshot = _set_up(options, self._progress)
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


def why_not_replayed(recording: Recording, gpus: Gpus) -> Reason | None:
    if not is_same_folder(recording.home, str(gpus.snapshot.environment.home)):
        message = f"It ran in another environment, {Path(recording.home).parent}."
        return Reason("left_alone", message, "Name that one with --venv.")
    if recording.left_alone:
        fix = _LOAD_IN_EACH_WORKER if recording.left_alone == AFTER_A_FORK else None
        return _left_alone(recording.left_alone, fix)
    if recording.has_begun and not recording.calls:
        return Reason("never_run", "None of its calls ended: each failed or hung.", "Make the command work by itself.")
    if not recording.calls:
        return Reason("never_run", "It was loaded, and never run.", "Tune a command that runs it.")
    if not recording.timed or recording.lacks_extremes:
        fix = None if recording.bound == "bytes" else FREE_SOME_SPACE
        return Reason("not_recorded", "There was no room to keep its largest inputs.", fix)
    if recording.model_file is None:
        return _FILE_HAS_CHANGED
    if not gpus.can_run(recording.provider):
        return _left_alone(f"{recording.provider} is not proven here")
    return None


def replay(series: Series, earlier: Sequence[Setting], gpus: Gpus) -> Reason | None:
    """Measures the candidates, and the model's `earlier` settings. Returns why that was in vain, if it was."""
    recording, series.earlier = series.recording, earlier
    if recording.would_lose_cuda_in_children:
        why = "its program forks once it is loaded, and the children of a process that has started CUDA cannot use it"
        return _not_moved(why, _LOAD_IN_EACH_WORKER)
    series.read_graph()
    if series.graph.is_random and (series.graph.is_seeded or recording.is_seeded):
        return _not_moved(IS_SEEDED)
    providers = sorted([*gpus.proven, *gpus.addable], key=lambda provider: provider.name != recording.provider)
    if series.measure_reference().ms:
        measure_candidates(series, ON_CPU)
        for provider in providers:
            _replay_on(provider, series, gpus)
        for setting in earlier:
            if gpus.can_run(setting.provider):
                series.compare(setting)
    series.free_disk()
    return None


def why_outdated(recording: Recording, snapshot: Snapshot) -> Reason | None:
    """Of all that has been measured with its file."""
    digests = identity.Digests(str(snapshot.settings.data_dir))
    is_the_same = identity.matching([recording.identity], identity.Source(recording.model_file or ""), digests)
    return None if is_the_same else _FILE_HAS_CHANGED


def _replay_on(provider: Provider, series: Series, gpus: Gpus) -> None:
    if provider not in gpus.proven and not _why_barred(provider, series):
        gpus.add_plugins(series.bench)
    why_barred = _why_barred(provider, series)  # a plugin's defects are known only once its version is
    if why_barred:
        series.barred[provider.name] = why_barred
    if provider in gpus.proven and not why_barred:
        measure_candidates(series, provider)
    elif provider.name == series.recording.provider:
        series.compare(Setting(provider.name))


def _why_barred(provider: Provider, series: Series) -> Reason | None:
    """The program's own provider needs no guards to be as safe as it is, so its other settings are tried."""
    is_a_move = provider.name != series.recording.provider
    if series.graph.error and is_a_move:
        message = f"No GPU was tried, since {series.graph.error.message}."
        return Reason("not_compared", message, series.graph.error.fix)
    defect = series.defect_of(provider)
    if defect:
        return Reason("known_defect", f"{provider.title} was not tried. {defect}")
    if series.graph.unguarded and is_a_move:
        indices = f"the indices of its {listed(series.graph.unguarded)}"
        return _not_moved(f"{indices} cannot be checked, and a GPU answers one that is out of range")
    return series.why_not_compared()


def _left_alone(why: str, fix: str | None = None) -> Reason:
    return Reason("left_alone", f"It is left as it is: {why}.", fix)


def _not_moved(why: str, fix: str | None = None) -> Reason:
    return Reason("left_alone", f"It keeps its providers: {why}.", fix)
