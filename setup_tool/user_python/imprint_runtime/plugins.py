"""Registers a plugin's provider with ONNX Runtime, so that a program can name it."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any

from .decision import Plugin
from .logs import command, warn


def register(onnxruntime: Any, provider: str, module: str, folder: str | None = None) -> str:
    """Returns the plugin's library. `folder` has the module, if Python's path does not."""
    library: str = _import(module, folder).get_library_path()
    if not is_registered(onnxruntime, provider):
        # Under a name of our own, since a program may register the plugin too.
        onnxruntime.register_execution_provider_library(f"imprint-{module}", library)
    return library


def is_registered(onnxruntime: Any, provider: str) -> bool:
    return any(device.ep_name == provider for device in onnxruntime.get_ep_devices())


def offer(onnxruntime: Any, plugin: Plugin) -> None:
    """A plugin that fails costs the program one line on stderr, and no other provider."""
    if plugin.is_damaged:
        warn(f"{plugin.title} is off: files of its plugin are missing or changed. Run {command('update')}.")
        return
    try:
        _share_registration(onnxruntime, register(onnxruntime, plugin.name, plugin.module, plugin.folder))
    except Exception as error:
        warn(f"{plugin.title} is off: its plugin did not load ({error}). Run {command('update')}.")


def _import(name: str, folder: str | None) -> Any:
    if folder and name not in sys.modules and find_spec(name) is None:
        spec = PathFinder.find_spec(name, [folder])
        if spec and spec.loader:
            module = sys.modules[name] = module_from_spec(spec)
            try:
                spec.loader.exec_module(module)
            except BaseException:
                del sys.modules[name]
                raise
    return import_module(name)


def _share_registration(onnxruntime: Any, library: str) -> None:
    """A second registration would list each device twice, and a session that is given both copies fails."""
    register_library = onnxruntime.register_execution_provider_library
    unregister_library = onnxruntime.unregister_execution_provider_library
    aliases = set()

    def register_once(registration_name: str, library_path: Any) -> None:
        if _plugin_at(library_path) == _plugin_at(library):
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


def _plugin_at(library: Any) -> tuple[str, str]:
    """The same for two copies of one plugin, such as ours and the user's. The file's name alone need not be."""
    folder, name = os.path.split(os.path.abspath(library))
    return os.path.basename(folder), name
