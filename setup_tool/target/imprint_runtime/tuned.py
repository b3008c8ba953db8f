"""Which of the settings that `tune` saved still hold, and which sessions can take one."""

from __future__ import annotations

import os

from . import folders, option_calls
from .names import CPU, CUDA
from .records import as_dict, as_key, as_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .decision import Decision
    from .sessions import Request

TAKES_NO_NODES = "AzureExecutionProvider"  # every CPU build lists it
_TIED_TO_THE_DEVICE = ("user_compute_stream", "enable_cuda_graph", "gpu_external_alloc", "enableGraphCapture")
_ENTRIES_THAT_NEED_ITS_PROVIDER = ("session.disable_cpu_ep_fallback", "ep.context_enable")


def packages_in_force(decision: Decision) -> dict[str, str]:
    """The versions of the runtime, its libraries and its plugins."""
    packages = dict(as_dict(decision.verdict.get("packages")))
    if decision.build:
        name, version = folders.name_and_version(decision.build)
        packages[name] = version
    for plugin in decision.beside:
        packages = {**plugin.packages, **packages}
    return packages


def gpu_in_force(decision: Decision) -> str | None:
    return as_text(as_key(decision.verdict.get("key")).get("gpu")) or None


def why_lapsed(entry: dict[str, Any], decision: Decision) -> str | None:
    """A new driver is no cause, and neither is a change to a package that the model does not run on."""
    if decision.verdict.get("result") != "ok":
        return "no GPU is proven here"
    if entry.get("gpu") != gpu_in_force(decision):
        return f"it was tuned on another GPU ({entry.get('gpu')})"
    offered = [CPU, decision.provider, *(plugin.name for plugin in decision.beside if not plugin.is_damaged)]
    if entry.get("provider") not in offered:
        return f"{entry.get('provider')} is no longer on offer"
    packages = packages_in_force(decision)
    for name, version in as_dict(entry.get("packages")).items():
        if packages.get(name) != version:
            return f"it was tuned with {name} {version}"
    return None


def why_unusable(entry: dict[str, Any], decision: Decision) -> str | None:
    """Why this process does not get the setting."""
    if entry.get("provider") != CPU and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    return why_lapsed(entry, decision)


def with_tested_device(provider: str, options: dict[str, Any], decision: Decision) -> dict[str, Any]:
    """On a machine with different GPUs, the options name one like the tested one."""
    uuid = decision.verdict.get("uuid")
    if provider != CUDA or not uuid or decision.verdict.get("gpus_alike") or "device_id" in options:
        return options
    from .devices import device_id

    device = device_id(uuid)
    return {**options, "device_id": device} if device else options


def why_left_alone(request: Request, onnxruntime: Any, decision: Decision) -> str | None:
    """Why a session that is made in this way must keep its providers. `tune` and later programs both go by it."""
    ours = [CUDA, TAKES_NO_NODES, *(plugin.name for plugin in (decision.plugin, *decision.beside) if plugin)]
    for name, options in request.providers:
        if name == CPU:  # it takes every node that is left
            break
        if name not in ours and name in onnxruntime.get_available_providers():
            return f"it runs on {name}, which imprint-setup does not provide"
        for option in _TIED_TO_THE_DEVICE:
            if str(as_dict(options).get(option, 0)).lower() not in ("0", "false"):
                return f"its provider has the option {option}"
    return _why_its_options_forbid(request.options)


def _why_its_options_forbid(options: Any) -> str | None:
    calls = [name for name, _, _ in option_calls.made_on(options)]
    if option_calls.CUSTOM_OPERATORS in calls:
        return "it uses custom operators"
    if option_calls.OWN_WEIGHTS in calls:
        return "it sets weights with add_initializer, and ONNX Runtime ignores those that lie on another device"
    if getattr(options, "optimized_model_filepath", None):
        return "it writes an optimised model, which would fit only the new provider"
    if hasattr(options, "has_providers") and options.has_providers():
        return "its SessionOptions choose its devices"
    for key in _ENTRIES_THAT_NEED_ITS_PROVIDER:
        try:
            if options.get_session_config_entry(key) == "1":
                return f"its SessionOptions have {key}"
        except (AttributeError, RuntimeError):  # there are no options, or there is no such entry
            continue
    return None
