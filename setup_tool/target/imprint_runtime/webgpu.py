"""Registers the WebGPU plugin, so that a program can name its provider."""

from __future__ import annotations

import os

from .names import WEBGPU
from .output import advice, warn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def register(onnxruntime: Any) -> str:
    """Under a name of our own, since a program may use `webgpu` itself. Returns the plugin's file."""
    import onnxruntime_ep_webgpu

    library: str = onnxruntime_ep_webgpu.get_library_path()
    if not is_registered(onnxruntime):
        onnxruntime.register_execution_provider_library("imprint-webgpu", library)
    return library


def is_registered(onnxruntime: Any) -> bool:
    return any(device.ep_name == WEBGPU for device in onnxruntime.get_ep_devices())


def offer(onnxruntime: Any, home: str) -> None:
    try:
        library = register(onnxruntime)
    except Exception as error:
        warn(f"WebGPU is off: its plugin did not load ({error}). {advice('update', home)}")
    else:
        _share_registration(onnxruntime, os.path.basename(library))


def _share_registration(onnxruntime: Any, plugin: str) -> None:
    """A second registration would list each device twice, and a session that is given both copies fails."""
    register_library = onnxruntime.register_execution_provider_library
    unregister_library = onnxruntime.unregister_execution_provider_library
    aliases = set()

    def register_once(registration_name: str, library_path: Any) -> None:
        if os.path.basename(library_path) == plugin:
            aliases.add(registration_name)
        else:
            register_library(registration_name, library_path)

    def unregister(registration_name: str) -> None:
        if registration_name in aliases:
            aliases.remove(registration_name)
        else:
            unregister_library(registration_name)

    onnxruntime.register_execution_provider_library = register_once
    onnxruntime.unregister_execution_provider_library = unregister
