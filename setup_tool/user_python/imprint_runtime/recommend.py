"""What `imprint_runtime.providers()` returns."""

from __future__ import annotations

import os

from . import importing, policies, records, sessions
from .names import CPU, CUDA
from .output import short_command
from .tuned import identity, lookup, store

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .decision import Decision


def recommended_providers(model_path: str | os.PathLike[str] | None) -> list[Any]:
    onnxruntime = importing.import_runtime()
    decision = importing.decision_by_the_latest_verdict()
    data_folder = records.data_folder(importing.HOME)
    provider = decision.provider
    options: dict[str, Any] = {}
    why_not = _why_not_proven(decision, data_folder) or _why_unusable(onnxruntime, provider)
    if model_path and not why_not:
        command, saved = "tune", _tuned_setting(model_path, decision)
        if saved is None:
            command, saved = "check --save", records.saved_setting(data_folder, model_path, decision.verdict.get("key"))
        if saved and saved[0] == CPU:
            why_not = f"`imprint-setup {command}` found it best for this model"
        elif saved and not _why_unusable(onnxruntime, saved[0]):  # its plugin may be gone since
            provider, options = saved
    policies.why_providers_gave_the_cpu = why_not
    if why_not:
        return [CPU]
    options = lookup.with_tested_device(provider, options, decision)
    return [(provider, options) if options else provider, CPU]


def _tuned_setting(model: str | os.PathLike[str], decision: Decision) -> tuple[str, dict[str, Any]] | None:
    """None for one on a plugin too. A session gets that all the same, and safely only if it does not name it."""
    saved = store.for_programs(importing.HOME)
    if not saved or not isinstance(model, (str, bytes, os.PathLike)):
        return None
    digests = identity.Digests(records.data_folder(importing.HOME))
    entry, _ = lookup.entry_for(saved, identity.Source(os.fspath(model)), {}, decision, digests)
    if entry is None or entry["provider"] not in (CPU, CUDA):
        return None
    return entry["provider"], dict(entry["options"])


def _why_not_proven(decision: Decision, data_folder: str) -> str | None:
    if decision.provider != CPU:
        return None
    if not (decision.cuda_major or decision.plugin):
        return f"this build has no CUDA ({short_command('status')} says why)"
    if decision.is_recorded and not decision.verdict:
        return (
            f"{data_folder} has no test of this runtime "
            "(run `imprint-setup`, or set IMPRINT_DATA_DIR to the --data-dir that it was given)"
        )
    return f"this runtime is not proven on the GPU ({short_command('status')} says why)"


def _why_unusable(onnxruntime: Any, provider: str) -> str | None:
    if provider != CUDA:
        return _why_not_registered(onnxruntime, provider)
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    if not sessions.is_offered(provider):
        return f"{provider} is not on offer"
    return None


def _why_not_registered(onnxruntime: Any, provider: str) -> str | None:
    """Ours are registered already. `check --save` can also choose a plugin that the user installed."""
    from . import plugins

    try:
        if not plugins.is_registered(onnxruntime, provider):
            plugins.register(onnxruntime, provider, plugins.usual_module_of(provider))
    except Exception as error:
        return f"the plugin of {provider} did not load ({error})"
    return None
