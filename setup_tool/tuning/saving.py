"""Turns findings into entries of `tuned.json`, and writes that file."""

from collections.abc import Callable, Sequence

from .._plumbing import signals
from ..diagnose.measure import Measured
from ..documents.stored import TunedModel, TunedModels
from ..engine.record import data_folder_locked
from ..engine.survey import Snapshot
from ..engine.tuned import read_tuned
from ..messages import now
from ..packages import OPTIONAL, RUNTIMES, left_out, nvidia_library
from ..target.imprint_runtime.decision import Decision
from ..target.imprint_runtime.names import ON_CUDA
from ..target.imprint_runtime.tuned import gpu_in_force, packages_in_force, why_lapsed
from .finding import Finding

_NEEDS_CUFFT = ("DFT", "STFT", "Rfft", "Irfft")


def with_findings(models: Sequence[TunedModel], findings: Sequence[Finding], decision: Decision) -> list[TunedModel]:
    kept = [model for model in models if not any(is_ended_by(model, finding, decision) for finding in findings)]
    return kept + [_entry(finding, decision) for finding in findings if finding.is_settled and finding.winner]


def is_ended_by(model: TunedModel, finding: Finding, decision: Decision) -> bool:
    """Whether this earlier setting goes: a winner replaces it, it has lapsed, or it may harm the program just tuned."""
    if not (finding.is_settled and is_of(model, finding)):
        return False
    if finding.winner or why_lapsed(model.model_dump(), decision):
        return True
    return harmless_run(model, finding) is None


def harmless_run(model: TunedModel, finding: Finding) -> Measured | None:
    """The measurement which shows that this earlier setting does the program no harm. Its own options hold in both."""
    own = finding.recording.options
    for run in finding.harmless:
        if run.provider.name == model.provider and {**own, **run.options} == {**own, **model.options}:
            return run
    return None


def is_of(model: TunedModel, finding: Finding) -> bool:
    return model.model_dump(include={"size", "checksum", "external"}) == finding.recording.identity


def change_tuned(snapshot: Snapshot, change: Callable[[Sequence[TunedModel]], list[TunedModel]]) -> list[str]:
    """Returns warnings."""
    with data_folder_locked(snapshot):
        file = read_tuned(snapshot.settings.data_dir)
        models = change(file.document.models)
        if models == file.document.models and not (file.unreadable or file.flaw):
            return []
        signals.past_undoing()
        return file.write(TunedModels(models=models))


def unneeded_libraries(finding: Finding) -> set[str]:
    """Those of --without that this model is known to do without."""
    on_cuda = [run for run in finding.runs if run.provider.is_cuda]
    if finding.provider not in ON_CUDA:
        return set(OPTIONAL)
    if not on_cuda:
        return set()
    unneeded = set()
    if on_cuda[0].runs_without_cudnn:
        unneeded.add("cudnn")
    if on_cuda[0].on_gpu is not None and set(_NEEDS_CUFFT).isdisjoint(on_cuda[0].on_gpu):
        unneeded.add("cufft")
    return unneeded


def _entry(finding: Finding, decision: Decision) -> TunedModel:
    winner = finding.winner
    assert winner
    unneeded, packages = tuple(unneeded_libraries(finding)), {}
    for name, version in packages_in_force(decision).items():
        is_its_library = winner.provider.is_cuda and nvidia_library(name) and not left_out(name, unneeded)
        if name in (*RUNTIMES, winner.provider.distribution) or is_its_library:
            packages[name] = version
    return TunedModel(
        model=finding.recording.name,
        **finding.recording.identity,
        provider=winner.provider.name,
        options=winner.options,
        gpu=gpu_in_force(decision),
        packages=packages,
        time=now(),
    )
