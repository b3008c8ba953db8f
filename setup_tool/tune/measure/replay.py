"""Replays one recorded model with each setting that it could have."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..._plumbing.words import listed
from ...documents.stored import TunedModel
from ...errors import file_errors
from ...messages import Progress, Reason
from ...providers import ON_CPU, Provider
from ...user_python.imprint_runtime.decision import is_same_folder
from ...user_python.imprint_runtime.record.recorder import AFTER_A_FORK
from ...user_python.imprint_runtime.tuned import identity
from ...user_python.imprint_runtime.tuned.lookup import IS_SEEDED
from ..gpus import Gpus
from ..record.recordings import Recording
from ..save import why_harmful
from .bench import Subject
from .graphs import Graphs
from .series import Series

_FILE_HAS_CHANGED = Reason("not_recorded", "Its file has gone or changed since the program loaded it.")
_LOAD_IN_EACH_WORKER = "Load it in each worker instead: start them with `spawn`, or gunicorn without --preload."


@dataclass(frozen=True)
class Replayed:
    recording: Recording
    series: Series
    is_corrected: bool = False  # by an earlier setting, which is right on these calls too
    barred: dict[str, Reason] = field(default_factory=dict)  # by provider: why it may not get the model


def why_not_replayed(recording: Recording, gpus: Gpus) -> Reason | None:
    if not is_same_folder(recording.home, str(gpus.snapshot.environment.home)):
        message = f"It ran in another environment, {Path(recording.home).parent}."
        return Reason("left_alone", message, "Name that one with --venv.")
    if recording.left_alone:
        fix = _LOAD_IN_EACH_WORKER if recording.left_alone == AFTER_A_FORK else None
        return left_alone(recording.left_alone, fix)
    if recording.would_lose_cuda_in_children:
        why = "its program forks once it is loaded, and the children of a process that has started CUDA cannot use it"
        return left_alone(why, _LOAD_IN_EACH_WORKER)
    if recording.has_begun and not recording.calls:
        return Reason("never_run", "None of its calls ended: each failed or hung.", "Make the command work by itself.")
    if not recording.calls:
        return Reason("never_run", "It was loaded, and never run.", "Tune a command that runs it.")
    if not recording.timed or recording.lacks_extremes:
        message = "There was no room to keep its largest inputs."
        return Reason("not_recorded", message, "Free some space, or name another folder with --cache-dir.")
    if recording.model_file is None:
        return _FILE_HAS_CHANGED
    if _provider_of(recording, gpus) is None:
        return left_alone(f"{recording.provider} is not proven here")
    return None


def left_alone(why: str, fix: str | None = None) -> Reason:
    return Reason("left_alone", f"It is left as it is: {why}.", fix)


class Replayer:
    def __init__(self, gpus: Gpus, folder: Path, digests: identity.Digests, progress: Progress) -> None:
        """`folder` is the recording's."""
        self._gpus, self._folder, self._digests, self._progress = gpus, folder, digests, progress
        self._graphs = Graphs(gpus.snapshot, folder, progress)

    def replay(
        self, recording: Recording, name: str, earlier: Sequence[TunedModel], deadline: float
    ) -> Replayed | Reason:
        """`earlier` are its live entries, whose settings are compared too."""
        gpus = self._gpus
        own = _provider_of(recording, gpus) or ON_CPU
        with file_errors(self._folder):
            subject = _subject(recording, Path(tempfile.mkdtemp(dir=self._folder)))
        series = Series(
            gpus.bench(deadline),
            subject,
            self._graphs,
            name,
            sorted([*gpus.proven, *gpus.addable], key=lambda provider: provider != own),
            self._progress,
            gpus.is_cudnn_optional,
            own=(own, recording.options),
            shapes_keep_changing=recording.shapes_keep_changing,
        )
        series.read_graph()
        if series.graph and series.graph.is_random and (series.graph.is_seeded or recording.is_seeded):
            return left_alone(IS_SEEDED)
        replayed = Replayed(recording, series)
        if series.on_cpu().ms:
            for provider in series.providers:
                _replay_on(provider, replayed, earlier, gpus)
        shutil.rmtree(subject.folder, ignore_errors=True)  # the answers and copies of many models would fill the disk
        if not identity.matching([recording.identity], identity.Source(subject.model), self._digests):
            return _FILE_HAS_CHANGED
        is_corrected = any(model.corrects and not why_harmful(model, recording, series) for model in earlier)
        return replace(replayed, is_corrected=is_corrected)


def _replay_on(provider: Provider, replayed: Replayed, earlier: Sequence[TunedModel], gpus: Gpus) -> None:
    series = replayed.series
    if provider not in gpus.proven and not _why_barred(provider, series):
        gpus.add_plugins(series.bench.deadline)
        series.bench = gpus.bench(series.bench.deadline)
    why_barred = _why_barred(provider, series)
    if why_barred:
        replayed.barred[provider.name] = why_barred
    if provider not in gpus.proven:
        return
    if not why_barred:
        series.on_gpu(provider)
    elif provider.name == replayed.recording.provider:
        series.compare(provider, {}, to_come=1, is_first=True)
    for model in earlier:
        is_measured = any(run.provider == provider and run.options == model.options for run in series.runs)
        if model.provider == provider.name and not is_measured:
            series.compare(provider, model.options, to_come=1)


def _why_barred(provider: Provider, series: Series) -> Reason | None:
    """The program's own provider needs no guards to be as safe as it is, so its other settings are tried."""
    is_a_move = series.own is None or series.own[0] != provider
    if series.graph_error and is_a_move:
        message = f"No GPU was tried, since {series.graph_error.why}."
        return Reason("not_compared", message, series.graph_error.fix)
    defect = series.defect_of(provider)
    if defect:
        return Reason("known_defect", f"{provider.title} was not tried. {defect}")
    if series.graph and series.graph.unguarded and is_a_move:
        operators = listed(series.graph.unguarded)
        return left_alone(
            f"the indices of its {operators} cannot be checked, and a GPU answers one that is out of range"
        )
    return series.why_not_compared()


def _subject(recording: Recording, folder: Path) -> Subject:
    extremes, others = recording.to_compare()
    numbers = sorted({*range(len(recording.timed)), *extremes, *others})
    kept = recording.kept
    workload = {
        "kind": "recorded",
        "folder": str(folder.parent),
        "files": [kept[number].file for number in numbers],
        "timed": len(recording.timed),
        "to_compare": [numbers.index(number) for number in (*extremes, *others)],
        "needed": len(extremes),
        "makes_sessions_again": recording.counts["sessions"] > recording.processes,
    }
    return Subject(recording.model_file or "", workload, folder, recording.session_options)


def _provider_of(recording: Recording, gpus: Gpus) -> Provider | None:
    return next((each for each in (ON_CPU, *gpus.proven) if each.name == recording.provider), None)
