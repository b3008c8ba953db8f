"""What happens at `import onnxruntime`: the decision is carried out. The start-up hook calls this module."""

from __future__ import annotations

import os
import sys
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

from . import folders, loading, policies, process, sessions
from .folders import PACKAGE
from .names import CUDA
from .output import advice, print_to_stderr, warn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .decision import Decision

_OWN_LOADER = "_imprint_loader"  # where the hook's finder keeps a spec's loader

_loaded: Decision | None = None  # whose libraries are loaded
_is_prepared = False


def redirect(spec: Any) -> None:
    """Points a provisional spec at the folder that programs get."""
    found = _folder_of(spec)
    root = process.decision_for(found).root if spec.name == PACKAGE else _root_of_plugin(spec.name, found)
    if found and root is None:  # the overlay is damaged, and there is no other copy
        vars(spec)[_OWN_LOADER].exec_module = _refuse
    elif root and root != found:
        _point_at(root, spec)


def complete(spec: Any) -> None:
    """Redirects a provisional spec and loads the libraries. The rest follows once onnxruntime's own code has run."""
    decision = process.decision_for(_folder_of(spec)) if spec.name == PACKAGE else None
    redirect(spec)
    loader = vars(spec).pop(_OWN_LOADER)
    if decision is None:
        return
    _never_failing(_load_libraries, decision)  # first, because some builds (1.27) link the CUDA runtime
    if decision.root and hasattr(loader, "exec_module"):
        loader.exec_module = partial(_execute, loader, vars(loader).get("exec_module"))


def find_spec(name: str, other_finders: list[Any]) -> Any:
    """Called by the hook of release 0.2.0, in a program that was running when the environment was updated."""
    specs = (finder.find_spec(name, None) for finder in other_finders)
    spec = next(filter(None, specs), None) or ModuleSpec(name, None)
    vars(spec)[_OWN_LOADER] = spec.loader
    complete(spec)
    return spec if spec.origin or spec.submodule_search_locations else None


def find_distributions(name: str) -> list[Any]:
    from importlib.metadata import Distribution

    found = []
    for overlay in _overlays_in_use():
        for entry in folders.entries(overlay):
            if entry.endswith(".dist-info") and folders.name_and_version(entry)[0] == name:
                found.append(Distribution.at(os.path.join(overlay, entry)))
    return found


def import_runtime() -> Any:
    """onnxruntime with its libraries loaded, with or without the hook."""
    import onnxruntime

    if not _is_prepared:
        decision = process.decision_without_the_hook(_folder_of(onnxruntime.__spec__))
        _load_libraries(decision)
        _prepare(onnxruntime, decision)
    return onnxruntime


def _folder_of(spec: Any) -> str | None:
    """The entry of sys.path that a spec comes from. None for the hollow folder that uninstalling a build can leave."""
    if spec is None or not spec.origin:
        return None
    folder = os.path.dirname(os.path.abspath(spec.origin))
    return str(os.path.dirname(folder) if spec.submodule_search_locations else folder)


def _overlays_in_use() -> list[str]:
    """The runtime's, and those of the plugins beside it."""
    from importlib.util import find_spec

    spec = getattr(sys.modules.get(PACKAGE), "__spec__", None) or find_spec(PACKAGE)
    file = getattr(spec and spec.loader, "path", "")  # asking for `origin` would load the libraries
    overlays = process.overlays_of_plugins()
    if process.is_overlay(file):
        overlays.insert(0, os.path.dirname(os.path.dirname(file)))
    return overlays


def _root_of_plugin(name: str, found: str | None) -> str | None:
    """An overlay's copy comes before one that an installer put there, and after one that the user put on the path."""
    if found and process.is_overlay(found):
        found = None
    if found and not process.is_filled_by_an_installer(found):
        return found
    for overlay in _overlays_in_use():
        if PathFinder.find_spec(name, [overlay]):
            return overlay
    return found


def _point_at(root: str, spec: Any) -> None:
    """Changes the spec in place, because Python and other finders hold it and its loader already."""
    target = PathFinder.find_spec(spec.name, [root])
    if target is None or target.origin is None:
        return
    loader = vars(spec)[_OWN_LOADER]
    if isinstance(loader, SourceFileLoader):
        loader.path = target.origin
    else:
        spec.loader = vars(spec)[_OWN_LOADER] = target.loader
    for attribute in ("origin", "submodule_search_locations", "has_location", "cached"):
        setattr(spec, attribute, getattr(target, attribute))


def _refuse(module: Any) -> None:
    raise ModuleNotFoundError(f"No module named {module.__name__!r}", name=module.__name__)


def _execute(loader: Any, earlier_patch: Any, module: Any) -> None:
    """Stands in for the loader's `exec_module` once, and leaves the loader as it was."""
    if earlier_patch:
        loader.exec_module = earlier_patch
    else:
        del loader.exec_module
    loader.exec_module(module)
    if module.__name__ == PACKAGE and _loaded:
        _never_failing(_prepare, module, _loaded)


def _never_failing(step: Any, *arguments: Any) -> None:
    try:
        step(*arguments)
    except Exception as error:
        warn(f"Could not prepare the GPU ({error!r}). {advice('doctor', process.HOME)}")


def _load_libraries(decision: Decision) -> None:
    global _loaded
    if decision is _loaded:
        return
    _loaded = decision
    update = advice("update", process.HOME)
    if decision.is_overlay_damaged:
        warn(f"The GPU is off: files of its runtime are missing or changed. {update}")
    if decision.older_build:
        gets = " ".join(folders.name_and_version(decision.build or ""))
        warn(f"onnxruntime was taken back to {decision.older_build}, but this program gets {gets}. {update}")
    if decision.withheld and decision.withheld.code != "profile_cpu":
        warn(f"CUDA is off, because {decision.withheld.because}. {decision.withheld.remedy or update}")
    elif decision.libraries:
        loading.load(decision.libraries)


def _prepare(onnxruntime: Any, decision: Decision) -> None:
    global _is_prepared
    _is_prepared = True
    if not hasattr(onnxruntime, "InferenceSession"):  # the user's own module of that name
        return
    has_cuda = CUDA in onnxruntime.get_available_providers()  # first, since the wrapped one may load TensorRT
    sessions.wrap(onnxruntime, policies.for_program(onnxruntime, decision))
    if has_cuda and not decision.withheld:
        for line in loading.preload_dlls(onnxruntime).splitlines():
            if "torch" not in line.lower():  # its advice on PyTorch's CUDA version does not hold here
                print_to_stderr(line)
    if decision.is_recorded and (decision.cuda_major or decision.plugin):
        sessions.keep_stdout_clean(onnxruntime)
    for plugin in filter(None, [decision.plugin, *decision.beside]):
        from . import plugins

        plugins.offer(onnxruntime, plugin, process.HOME)
