"""What `imprint_runtime.providers()` returns."""

from __future__ import annotations

import os
from typing import Any

from . import importing, plugins, policies, records, sessions
from .decision import Decision
from .logs import command
from .names import CPU, CUDA
from .tuned import identity, store
from .tuned.setting import Setting


def recommended_providers(model_path: str | os.PathLike[str] | None) -> list[Any]:
    onnxruntime = importing.import_runtime()
    decision = importing.decision_by_the_latest_verdict()
    data_folder = records.data_folder(records.HOME)
    setting = Setting(decision.provider)
    why_not = _why_not_proven(decision, data_folder) or _why_unusable(onnxruntime, setting.provider)
    if model_path and not why_not:
        finder, saved = _saved_setting(model_path, decision, data_folder)
        if saved and saved.provider == CPU:
            why_not = f"`imprint-setup {finder}` found it best for this model"
        elif saved and not _why_unusable(onnxruntime, saved.provider):  # its plugin may be gone since
            setting = saved
    policies.why_providers_gave_the_cpu = why_not
    if why_not:
        return [CPU]
    return store.on_tested_gpu(setting, decision).providers


def _saved_setting(model: str | os.PathLike[str], decision: Decision, data_folder: str) -> tuple[str, Setting | None]:
    """With the command that found it.

    Not one that `tune` found on a plugin: a session gets that all the same, and safely only if it does not name it.
    """
    entries = store.by_kind(store.entries_for_programs(decision))[0]
    if entries and isinstance(model, (str, bytes, os.PathLike)):
        source, digests = identity.Source(os.fspath(model)), identity.Digests(data_folder)
        tuned, _ = store.entry_for(entries, source, {}, decision, digests)
        if tuned and tuned["provider"] in (CPU, CUDA):
            return "tune", Setting.of(tuned)
    for entry in store.checked_in(data_folder):
        if store.is_checked_for(entry, model, decision):
            return "check --save", Setting.of(entry)
    return "", None


def _why_not_proven(decision: Decision, data_folder: str) -> str | None:
    if decision.provider != CPU:
        return None
    if not (decision.cuda_major or decision.plugin):
        return f"this build has no CUDA ({command('status')} says why)"
    if decision.is_recorded and not decision.verdict:
        return (
            f"{data_folder} has no verdict on this runtime "
            "(run `imprint-setup`, or set IMPRINT_DATA_DIR to the --data-dir that it was given)"
        )
    return f"this runtime is not proven on the GPU ({command('status')} says why)"


def _why_unusable(onnxruntime: Any, provider: str) -> str | None:
    if provider == CUDA:
        if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            return "CUDA_VISIBLE_DEVICES hides every GPU"
        return None if sessions.offered([provider]) else f"{provider} is not on offer"
    try:
        # Ours are registered already. `check --save` can also choose a plugin that the user installed.
        if not plugins.is_registered(onnxruntime, provider):
            module = "onnxruntime_ep_" + provider.replace("ExecutionProvider", "").lower()  # ONNX Runtime's convention
            plugins.register(onnxruntime, provider, module)
    except Exception as error:
        return f"the plugin of {provider} did not load ({error})"
    return None
