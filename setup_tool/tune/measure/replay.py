"""Which of a program's models are replayed, and on which providers. The others are left as they are."""

from collections.abc import Sequence
from pathlib import Path

from ..._plumbing.words import listed
from ...messages import Reason
from ...providers import ON_CPU, Provider
from ...user_python.imprint_runtime.decision import is_same_folder
from ...user_python.imprint_runtime.record.recorder import AFTER_A_FORK
from ...user_python.imprint_runtime.tuned import identity
from ...user_python.imprint_runtime.tuned.lookup import IS_SEEDED
from ...user_python.imprint_runtime.tuned.setting import Setting
from ..record.recordings import Recording
from .gpus import Gpus
from .series import Series

_FILE_HAS_CHANGED = Reason("not_recorded", "Its file has gone or changed since the program loaded it.")
_LOAD_IN_EACH_WORKER = "Load it in each worker instead: start them with `spawn`, or gunicorn without --preload."


def why_not_replayed(recording: Recording, gpus: Gpus) -> Reason | None:
    if not is_same_folder(recording.home, str(gpus.snapshot.environment.home)):
        message = f"It ran in another environment, {Path(recording.home).parent}."
        return Reason("left_alone", message, "Name that one with --venv.")
    if recording.left_alone:
        fix = _LOAD_IN_EACH_WORKER if recording.left_alone == AFTER_A_FORK else None
        return _left_alone(recording.left_alone, fix)
    if recording.would_lose_cuda_in_children:
        why = "its program forks once it is loaded, and the children of a process that has started CUDA cannot use it"
        return _left_alone(why, _LOAD_IN_EACH_WORKER)
    if recording.has_begun and not recording.calls:
        return Reason("never_run", "None of its calls ended: each failed or hung.", "Make the command work by itself.")
    if not recording.calls:
        return Reason("never_run", "It was loaded, and never run.", "Tune a command that runs it.")
    if not recording.timed or recording.lacks_extremes:
        message = "There was no room to keep its largest inputs."
        return Reason("not_recorded", message, "Free some space, or name another folder with --cache-dir.")
    if recording.model_file is None:
        return _FILE_HAS_CHANGED
    if recording.provider not in [provider.name for provider in (ON_CPU, *gpus.proven)]:
        return _left_alone(f"{recording.provider} is not proven here")
    return None


def replay(series: Series, earlier: Sequence[Setting], gpus: Gpus) -> Reason | None:
    """Measures the candidates, and the model's `earlier` settings. Returns why that was in vain, if it was."""
    recording = series.recording
    series.read_graph()
    if series.graph and series.graph.is_random and (series.graph.is_seeded or recording.is_seeded):
        return _left_alone(IS_SEEDED)
    providers = sorted([*gpus.proven, *gpus.addable], key=lambda provider: provider.name != recording.provider)
    if series.measure_reference(providers).ms:
        series.measure_candidates(ON_CPU)
        for provider in providers:
            _replay_on(provider, series, gpus)
        for setting in earlier:
            if setting.provider in [provider.name for provider in (ON_CPU, *gpus.proven)]:
                series.compare(setting)
    series.free_disk()
    digests = identity.Digests(str(gpus.snapshot.settings.data_dir))
    if not identity.matching([recording.identity], identity.Source(recording.model_file or ""), digests):
        return _FILE_HAS_CHANGED
    return None


def _replay_on(provider: Provider, series: Series, gpus: Gpus) -> None:
    if provider not in gpus.proven and not _why_barred(provider, series):
        gpus.add_plugins(series.bench.seconds_left)
        series.bench = gpus.bench(series.bench.deadline)
    why_barred = _why_barred(provider, series)  # a plugin's defects are known only once its version is
    if why_barred:
        series.barred[provider.name] = why_barred
    if provider in gpus.proven and not why_barred:
        series.measure_candidates(provider)
    elif provider.name == series.recording.provider:
        series.compare(Setting(provider.name))


def _why_barred(provider: Provider, series: Series) -> Reason | None:
    """The program's own provider needs no guards to be as safe as it is, so its other settings are tried."""
    is_a_move = provider.name != series.recording.provider
    if series.graph_error and is_a_move:
        message = f"No GPU was tried, since {series.graph_error.why}."
        return Reason("not_compared", message, series.graph_error.fix)
    defect = series.defect_of(provider)
    if defect:
        return Reason("known_defect", f"{provider.title} was not tried. {defect}")
    if series.graph and series.graph.unguarded and is_a_move:
        operators = listed(series.graph.unguarded)
        return _left_alone(
            f"the indices of its {operators} cannot be checked, and a GPU answers one that is out of range"
        )
    return series.why_not_compared()


def _left_alone(why: str, fix: str | None = None) -> Reason:
    return Reason("left_alone", f"It is left as it is: {why}.", fix)
