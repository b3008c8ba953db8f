"""The providers that `runtime.json` offers to programs. The runtime's own comes first, then plugins beside it."""

from __future__ import annotations

from .names import CPU, CUDA, WEBGPU
from .records import as_dict, as_list, as_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Release 0.2.0 wrote only a `backend`. These are what it meant by one that was not CUDA's. No row is ever added.
_BEFORE_THE_LIST: dict[str, dict[str, Any]] = {
    "cpu": {"name": CPU},
    "webgpu": {"name": WEBGPU, "title": "WebGPU", "plugin": {"module": "onnxruntime_ep_webgpu"}},
}


class Plugin:
    """A provider that has to be registered before a session can name it."""

    def __init__(self, entry: dict[str, Any], folder: str | None, is_damaged: bool = False) -> None:
        self.name = as_text(entry.get("name"))
        self.title = as_text(entry.get("title")) or self.name
        self.module = as_text(plugin_of(entry).get("module"))
        self.packages = as_dict(entry.get("packages"))  # that it was proven with
        self.folder = folder
        self.is_damaged = is_damaged


def providers_in(record: dict[str, Any]) -> list[dict[str, Any]]:
    """The record's list, or else what its `backend` means.

    An earlier release changes the record and leaves the list, which then no longer counts.
    """
    entries = [as_dict(entry) for entry in as_list(record.get("providers"))]
    if entries and all(entries[0].get(key) == record.get(key) for key in ("backend", "digest")):
        return entries
    return [_BEFORE_THE_LIST.get(as_text(record.get("backend")), {"name": CUDA})]


def plugin_of(entry: dict[str, Any]) -> dict[str, Any]:
    """Empty for a provider that is built into the runtime."""
    return as_dict(entry.get("plugin"))


def plugin_folders(record: dict[str, Any]) -> list[str]:
    """The overlays of the plugins beside the runtime, relative to `.imprint`."""
    return [as_text(plugin_of(entry).get("folder")) for entry in providers_in(record)[1:]]
