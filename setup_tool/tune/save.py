"""Step 4: turns findings into entries, and writes them to `tuned.json` and to the project's `imprint-tuned.json`."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._plumbing import signals
from .._plumbing.files import writable
from ..documents.stored import TunedModel, TunedModels
from ..errors import SetupError
from ..install.apply.records import data_folder_locked
from ..install.shared_settings import take_shared
from ..messages import Progress, now
from ..packages import OPTIONAL, RUNTIMES, left_out, nvidia_library
from ..state.shared import Lines, entries_of, is_a_place, line_of, name_of, read_lines, write_lines
from ..state.survey import Snapshot, surveyed_again
from ..state.tuned import add_copy, read_tuned, tidy_copies
from ..user_python.imprint_runtime.decision import Decision
from ..user_python.imprint_runtime.folders import numbers_of
from ..user_python.imprint_runtime.names import CPU, ON_CUDA
from ..user_python.imprint_runtime.records import SHARED_FILE, shared_folder
from ..user_python.imprint_runtime.tuned import identity, store
from ..user_python.imprint_runtime.tuned.setting import Setting
from .choose.choice import Finding
from .measure.bench import Measured
from .record import Recording

Change = Callable[[list[TunedModel]], list[TunedModel]]
_ORDER = ("model", "sha256", "conditions", "holds_for", "provider")  # of the shared file's lines
_MOST_WITHOUT_A_SETTING = 256
_NEEDS_CUFFT = {"DFT", "STFT", "Rfft", "Irfft"}


def with_findings(models: Sequence[TunedModel], findings: Sequence[Finding], decision: Decision) -> list[TunedModel]:
    """A model that is left with no setting gets an entry that says so, unless its measuring is unfinished."""
    kept = list(models)
    for finding in findings:
        recording = finding.recording
        kept = [model for model in kept if not is_ended_by(model, finding, decision)]
        has_won = finding.winner and (finding.is_settled or finding.thread_runs)
        if not has_won and (finding.is_unfinished or not recording.identity.get("sha256")):
            continue
        kept = [model for model in kept if not _is_outdated(model, finding, decision)]
        settings = [model for model in kept if _is_live(model, recording, decision)]
        if finding.winner and has_won:
            kept.append(_entry(finding, finding.winner, models, decision))
        elif not any(model.reaches(recording.provider) for model in settings):
            kept += [_as_is(finding, each, decision) for each in sorted({recording.provider, *recording.providers})]
    # A program that makes its models up as it goes would fill the file.
    oldest = [model for model in kept if model.as_is][:-_MOST_WITHOUT_A_SETTING]
    return [model for model in kept if model not in oldest]


def _as_is(finding: Finding, provider: str, decision: Decision) -> TunedModel:
    recording = finding.recording
    return TunedModel(
        model=recording.name,
        **recording.identity,
        conditions=recording.conditions,
        **Setting(provider)._asdict(),
        as_is=finding.reason.code,
        holds_for=recording.holds_for if finding.thread_runs and provider == CPU else None,
        guards={},
        moves=False,
        corrects=False,
        is_random=False,
        fork_signs=[],
        gpu=store.proven_gpu(decision),
        packages={name: version for name, version in store.packages_in_force(decision).items() if name in RUNTIMES},
        time=now(),
    )


def _entry(finding: Finding, winner: Measured, earlier: Sequence[TunedModel], decision: Decision) -> TunedModel:
    recording, graph = finding.recording, finding.graph
    signs = [model.fork_signs for model in earlier if is_of(model, recording, decision)]
    unneeded, packages = tuple(unneeded_libraries(finding)), {}
    for name, version in store.packages_in_force(decision).items():
        is_its_library = winner.provider.is_cuda and nvidia_library(name) and not left_out(name, unneeded)
        if name in (*RUNTIMES, winner.provider.distribution) or is_its_library:
            packages[name] = version
    return TunedModel(
        model=recording.name,
        **recording.identity,
        conditions=recording.conditions,
        **winner.setting._asdict(),
        copy_sha256=finding.copy.sha256 if finding.copy else None,
        guards=graph.guards_on(winner.provider),
        holds_for=recording.holds_for if finding.thread_runs else None,
        moves=not finding.thread_runs and (winner.provider.is_cpu or not (graph.error or graph.unguarded)),
        corrects=finding.is_a_correction,
        is_random=graph.is_random or graph.error is not None,
        fork_signs=sorted(set(recording.fork_signs).union(*signs)),
        gpu=None if finding.thread_runs else store.gpu_in_force(decision),
        packages=packages,
        time=now(),
    )


def unneeded_libraries(finding: Finding) -> set[str]:
    """Those of --without that this model is known to do without."""
    if finding.provider not in ON_CUDA:
        return set(OPTIONAL)
    models = [finding.winner.setting.rewrites if finding.winner else []]
    if finding.recording.provider in ON_CUDA:  # the session that it asks for can take over at any time
        models.append([])
    unneeded = set(OPTIONAL)
    for rewrites in models:
        run = next((run for run in finding.runs if run.provider.is_cuda and run.setting.rewrites == rewrites), None)
        if not (run and run.runs_without_cudnn):
            unneeded.discard("cudnn")
        if not (run and run.on_gpu is not None and _NEEDS_CUFFT.isdisjoint(run.on_gpu)):
            unneeded.discard("cufft")
    return unneeded


def _is_outdated(model: TunedModel, finding: Finding, decision: Decision) -> bool:
    """Whether it is the project's entry for a model that this one has replaced, or an `as_is` that no longer holds."""
    recording = finding.recording
    if not is_the_model(model, recording):
        return bool(model.as_is or model.machine) and model.model == recording.name and os.path.isabs(model.model)
    is_another_gpus = model.gpu not in (None, store.proven_gpu(decision))
    if not model.as_is or is_another_gpus or model.conditions != recording.conditions:
        return False
    if store.why_lapsed(model.entry, decision) or (finding.winner and not finding.thread_runs):
        return True
    is_for_other_threads = finding.thread_runs and model.holds_for not in (None, recording.holds_for)
    return model.provider in (recording.provider, *recording.providers) and not is_for_other_threads


def is_ended_by(model: TunedModel, finding: Finding, decision: Decision) -> bool:
    """Whether this earlier setting goes: a winner replaces it, it has lapsed, or it may slow the program just tuned."""
    if model.as_is:
        return False
    if model.holds_for:
        is_measured = bool(finding.winner or finding.thread_runs)
        has_lapsed = model.model == finding.recording.name and bool(store.why_lapsed(model.entry, decision))
        return is_measured and (has_lapsed or is_of(model, finding.recording, decision))
    if not finding.is_settled:
        return False
    if model.sha256 is None:  # release 0.3.0 did not know a model well enough to say more
        return model.model == finding.recording.name
    if not is_of(model, finding.recording, decision):
        is_replaced = model.model == finding.recording.name and not is_the_model(model, finding.recording)
        return is_replaced and bool(model.rewrites)  # or each release of a model would leave a copy behind
    if (finding.winner and not finding.thread_runs) or store.why_lapsed(model.entry, decision):
        return True
    is_reached = model.reaches(finding.recording.provider)
    return is_reached and not model.corrects and harmless_run(model, finding) is None


def why_harmful(run: Measured) -> str | None:
    """Why an earlier setting that was measured so has to go, whatever else happens."""
    if run.fault:
        return f"with it, {run.fault.words}"
    if not (run.finished or run.timed_out):  # a crash, from which no program can fall back
        return "it crashes on this program's inputs"
    if run.defect:
        return "its provider has a known defect in one of its operators"
    return None


def harmless_run(model: TunedModel, finding: Finding) -> Measured | None:
    """The measurement which shows that this earlier setting does the program no harm."""
    own = finding.recording.own
    return next((run for run in finding.harmless if run.setting.over(own) == model.setting.over(own)), None)


def is_of(model: TunedModel, recording: Recording, decision: Decision) -> bool:
    """Whether it is about this model, with these options, on this machine's GPU or with these cores and workers."""
    is_here = model.holds_for == recording.holds_for if model.holds_for else model.gpu == store.gpu_in_force(decision)
    return is_here and model.conditions == recording.conditions and is_the_model(model, recording)


def is_the_model(model: TunedModel, recording: Recording) -> bool:
    return model.model_dump(include=set(identity.KEYS)) == recording.identity


def _is_live(model: TunedModel, recording: Recording, decision: Decision) -> bool:
    return not model.as_is and is_of(model, recording, decision) and not store.why_lapsed(model.entry, decision)


def with_shared(own: Sequence[TunedModel], snapshot: Snapshot) -> list[TunedModel]:
    """With the project's entries as they are now."""
    folder = shared_folder(str(snapshot.environment.home), str(snapshot.settings.data_dir))
    return snapshot.tuned_here.with_shared(own, read_tuned(Path(folder)).document.models if folder else [])


def live_entries(recording: Recording, snapshot: Snapshot) -> list[TunedModel]:
    """At most one of a provider and one of threads, in the order in which a session on the CPU takes them."""
    live = []
    for model in with_shared(read_tuned(snapshot.settings.data_dir).document.models, snapshot):
        if _is_live(model, recording, snapshot.decision) and (not model.rewrites or snapshot.tuned_here.copy_of(model)):
            live.append(model)
    return sorted(live, key=lambda model: (model.provider == CPU, not model.holds_for))


@contextmanager
def changing(snapshot: Snapshot, warnings: list[str]) -> Iterator[TunedModels]:
    """The block changes the lists of the store, which is then written. What there is to say is added to `warnings`."""
    with data_folder_locked(snapshot):
        file = read_tuned(snapshot.settings.data_dir)
        lists = TunedModels(models=list(file.document.models), checked=list(file.document.checked))
        yield lists
        if lists != file.document or file.unreadable or file.flaw:
            signals.past_undoing()
            warnings += file.write(lists)
        tidy_copies(snapshot.settings.data_dir, lists.models)


def with_copies_in(folder: Path, findings: Sequence[Finding]) -> list[Finding]:
    """Puts the winners' copies into that folder, as entries there need them."""
    moved = []
    for finding in findings:
        if finding.winner and finding.copy:
            file = add_copy(folder, finding.copy.file, finding.copy.sha256)
            finding = replace(finding, copy=replace(finding.copy, file=file))
        moved.append(finding)
    return moved


def file_to_keep(snapshot: Snapshot, *, may_make: bool) -> Path | None:
    """The project's file, if it has one; or with `may_make`, in any case."""
    project = snapshot.settings.defaults.project
    if not may_make:
        return snapshot.settings.shared.file
    if project is None:
        message = f"{SHARED_FILE} belongs beside pyproject.toml, and {snapshot.environment.root} is no project's."
        fix = "Run this in your project. A pyproject.toml with the one line `[tool.imprint-setup]` makes a folder one."
        raise SetupError("usage", message, fix)
    if not writable(project.folder):
        raise SetupError("not_writable", f"Cannot write to {project.folder}.", "Share from a clone that is yours.")
    return project.folder / SHARED_FILE


def change_shared(snapshot: Snapshot, file: Path, change: Change, progress: Progress) -> list[str]:
    """Changes this kind of machine's entries, and gives programs the result. Returns warnings."""
    lines: Lines = read_lines(file) if file.exists() else {"cpu": {}, "gpu": {}}  # again: a pull may have come since
    device, machine = "gpu" if store.proven_gpu(snapshot.decision) else "cpu", store.machine_of(snapshot.decision)
    before = lines[device].get(machine, [])
    roots = [*snapshot.environment.python.own_sites_first, str(file.parent)]  # the first may lie in the last
    after, warnings = [line for line in before if _is_for_a_newer_runtime(line, snapshot)], []
    ours = [line for line in before if line not in after]
    for model in change(snapshot.tuned_here.located(entries_of({device: {machine: ours}}), file)):
        if any(map(is_a_place, model.conditions.values())):
            warnings.append(f"{model.model} is not shared, since its options have a path of this machine.")
        else:
            after.append(line_of(model, name_of(model.model, roots)))
    after.sort(key=lambda line: json.dumps([line.get(key) for key in _ORDER], sort_keys=True))
    if after != before:
        lines[device][machine] = after
        write_lines(file, lines)
    return warnings + take_shared(surveyed_again(snapshot), progress)[1]


def _is_for_a_newer_runtime(line: dict[str, Any], snapshot: Snapshot) -> bool:
    """It has lapsed here, but a teammate who is behind must not take it from the fleet."""
    here = store.packages_in_force(snapshot.decision)
    names = set(RUNTIMES).intersection(here, line["packages"])
    return any(numbers_of(line["packages"][name]) > numbers_of(here[name]) for name in names)
