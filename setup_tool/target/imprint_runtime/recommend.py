"""What `imprint_runtime.providers()` returns."""

from __future__ import annotations

import os

from . import importing, policies, process, records, sessions
from .names import CPU, CUDA

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .decision import Decision


def recommended_providers(model_path: str | os.PathLike[str] | None) -> list[Any]:
    onnxruntime = importing.import_runtime()
    decision = process.decision_by_the_latest_verdict()
    data_folder = records.data_folder(process.HOME)
    provider = decision.provider
    options: dict[str, Any] = {}
    why_not = _why_not_proven(decision, data_folder) or _why_unusable(onnxruntime, provider)
    if model_path and not why_not:
        saved = records.saved_setting(data_folder, model_path, decision.verdict.get("key"))
        if saved and saved[0] == CPU:
            why_not = "`imprint-setup check --save` found it best for this model"
        elif saved and not _why_unusable(onnxruntime, saved[0]):  # its plugin may be gone since
            provider, options = saved
    policies.why_providers_gave_the_cpu = why_not
    if why_not:
        return [CPU]
    if provider == CUDA and decision.verdict.get("uuid") and not decision.verdict.get("gpus_alike"):
        from .devices import device_id

        device = device_id(decision.verdict["uuid"])
        if device:
            options["device_id"] = device
    return [(provider, options) if options else provider, CPU]


def _why_not_proven(decision: Decision, data_folder: str) -> str | None:
    if decision.provider != CPU:
        return None
    if not (decision.cuda_major or decision.plugin):
        return "this build has no CUDA (`imprint-setup status` says why)"
    if decision.is_recorded and not decision.verdict:
        return (
            f"{data_folder} has no test of this runtime "
            "(run `imprint-setup`, or set IMPRINT_DATA_DIR to the --data-dir that it was given)"
        )
    return "this runtime is not proven on the GPU (`imprint-setup status` says why)"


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
