"""Replays one recorded model with each setting that it could have."""

from dataclasses import replace
from pathlib import Path

from ..diagnose.series import Series
from ..messages import Progress, Reason
from ..providers import ON_CPU, Provider
from ..target.imprint_runtime.decision import is_same_folder
from .finding import Finding
from .gpus import Gpus
from .recordings import Recording


def why_not_replayed(recording: Recording, gpus: Gpus) -> Finding | None:
    def unsettled(reason: Reason) -> Finding:
        return Finding(recording=recording, reason=reason, is_settled=False)

    if not is_same_folder(recording.home, str(gpus.snapshot.environment.home)):
        message = f"It ran in another environment, {Path(recording.home).parent}."
        return unsettled(Reason("left_alone", message, "Name that one with --venv."))
    if recording.left_alone:
        return unsettled(Reason("left_alone", f"It is left as it is: {recording.left_alone}."))
    if not recording.calls:
        return unsettled(Reason("never_run", "It was loaded, and never run.", "Tune a command that runs it."))
    if not (recording.kept and recording.options_file):
        return unsettled(Reason("not_recorded", "None of its inputs could be kept."))
    if recording.model_file is None:
        return unsettled(Reason("not_recorded", "Its file has gone or changed since the program loaded it."))
    if _provider_of(recording, gpus) is None:
        return unsettled(Reason("left_alone", f"It is left as it is: {recording.provider} is not proven here."))
    return None


def replay(recording: Recording, name: str, gpus: Gpus, deadline: float, progress: Progress) -> Series:
    own = _provider_of(recording, gpus) or ON_CPU
    workload = {
        "kind": "recorded",
        "model": recording.model_file,
        "options": recording.options_file,
        "calls": [call.file for call in recording.kept],
        "folder": recording.working_folder,
        "makes_sessions_again": recording.counts["sessions"] > recording.processes,
    }
    providers = sorted([*gpus.proven, *gpus.addable], key=lambda provider: provider != own)
    bench = replace(gpus.bench(deadline), workload=workload)
    series = Series(
        bench,
        name,
        providers,
        progress,
        gpus.is_cudnn_optional,
        own=(own, recording.options),
        shapes_keep_changing=recording.shapes_keep_changing,
    )
    if not series.on_cpu().ms:
        return series
    for provider in providers:
        if series.chaotic and provider != own and not gpus.may_go_uncompared(provider):
            continue
        if provider not in gpus.proven:
            gpus.add_plugins(deadline)
            series.bench = replace(gpus.bench(deadline), workload=workload)
        if provider in gpus.proven:
            series.on_gpu(provider)
    return series


def _provider_of(recording: Recording, gpus: Gpus) -> Provider | None:
    return next((each for each in (ON_CPU, *gpus.proven) if each.name == recording.provider), None)
