"""What happens at `import onnxruntime`: the decision is made once for this process, and carried out.

The start-up hook calls `redirect`, `complete` and `find_distributions`.
"""

from __future__ import annotations

import os
import sys
from functools import lru_cache, partial
from importlib.machinery import PathFinder, SourceFileLoader
from typing import Any

from . import cuda, folders, policies, records, sessions
from .decision import IN_USE, Decision, Layout, decide, first_with_runtime, is_same_folder
from .folders import PACKAGE, is_site
from .logs import command, print_to_stderr, warn
from .names import CUDA
from .records import HOME

_OWN_LOADER = "_imprint_loader"  # where the hook's finder keeps a spec's loader

_decided: tuple[Layout, Decision] | None = None
_is_prepared = False


def redirect(spec: Any) -> None:
    """Points a provisional spec at the folder that programs get."""
    found = _folder_of(spec)
    root = _decision_for(found).root if spec.name == PACKAGE else _root_of_plugin(spec.name, found)
    if found and root is None:  # the overlay is damaged, and there is no other copy
        vars(spec)[_OWN_LOADER].exec_module = _refuse
    elif root and root != found:
        _point_at(root, spec)


def complete(spec: Any) -> None:
    """Redirects a provisional spec and loads the libraries. The rest follows once onnxruntime's own code has run."""
    found = _folder_of(spec)
    redirect(spec)
    loader = vars(spec).pop(_OWN_LOADER)
    if spec.name != PACKAGE:
        return
    decision = _decision_for(found)
    _never_failing(_load_libraries, decision)  # first, because some builds (1.27) link the CUDA runtime
    if decision.root and hasattr(loader, "exec_module"):
        loader.exec_module = partial(_execute, loader, vars(loader).get("exec_module"), decision)


def find_distributions(name: str) -> list[Any]:
    from importlib.metadata import Distribution

    infos = [info for overlay in _overlays_in_use() for info in folders.infos_in(overlay)]
    return [Distribution.at(info) for info in infos if folders.name_and_version(info)[0] == name]


def import_runtime() -> Any:
    """onnxruntime with its libraries loaded, with or without the hook."""
    global _decided
    import onnxruntime

    if not _is_prepared:
        imported_from = _folder_of(onnxruntime.__spec__)
        layout = _layout(imported_from)
        if not is_same_folder(decide(layout).root, imported_from):  # it is too late for another copy
            layout.is_users_choice = True
        decision = decide(layout)
        _decided = layout, decision
        _load_libraries(decision)
        _prepare(onnxruntime, decision)
    return onnxruntime


def decision_by_the_latest_verdict() -> Decision:
    """A run may have tested this process's runtime since it was imported."""
    assert _decided
    layout = _decided[0]
    layout.state = records.gpu_state(records.data_folder(HOME))
    return decide(layout)


def _decision_for(found: str | None) -> Decision:
    """`found` is the folder from which Python would import onnxruntime without us."""
    global _decided
    if found and _is_overlay(found):  # the hook's own provisional answer
        found = None
    if _decided and found in (None, _decided[0].found, _decided[1].root):
        return _decided[1]
    # This has a run wait for a moment before it changes site-packages under the program. The record is read after it.
    if sys.platform != "win32":
        _hold(os.path.join(HOME, "runtime.json"), may_wait=False)
    while True:
        layout = _layout(found)
        decision = decide(layout)
        if _hold_overlays(decision) or layout.record == records.active(HOME):  # otherwise a run has just replaced it
            _decided = layout, decision
            return decision


def _layout(found: str | None) -> Layout:
    sites = list(map(os.path.abspath, filter(is_site, sys.path)))
    data_folder = records.data_folder(HOME)
    return Layout(
        data_folder=data_folder,
        home=HOME,
        record=records.active(HOME),
        state=records.gpu_state(data_folder),
        python="{}.{}".format(*sys.version_info),
        sites=list(dict.fromkeys([*sites, records.SITE])),
        found=found or first_with_runtime(sites),  # a run may have put one there since Python looked
        is_users_choice=found is not None and not _is_filled_by_an_installer(found),
        is_overlay_off=os.environ.get("IMPRINT_OVERLAY") == "0",
    )


def _is_filled_by_an_installer(folder: str) -> bool:
    """Python puts such folders after the standard library. A user who puts one before it has chosen its copy."""
    if is_same_folder(folder, records.SITE):
        return True
    if not is_site(folder):
        return False
    prefix = os.path.dirname(os.path.dirname(os.path.dirname(folder)))
    if is_same_folder(prefix, os.path.dirname(HOME)):
        return True
    standard_library = os.path.dirname(getattr(os, "__file__", ""))
    for entry in sys.path:
        if entry == standard_library or (is_site(entry) and is_same_folder(entry, folder)):
            return entry == standard_library
    return False


def _hold_overlays(decision: Decision) -> bool:
    """Keeps a run from deleting them. False if one of them is damaged, or a run has come first."""
    are_held = not decision.is_overlay_damaged
    if decision.overlay:
        are_held = _hold(os.path.join(decision.overlay, IN_USE))
    for plugin in decision.beside:
        if plugin.is_damaged or not _hold(os.path.join(plugin.folder, IN_USE)):
            are_held = False
    return are_held


def _hold(path: str, may_wait: bool = True) -> bool:
    """Keeps a file open and locked until the process ends. Returns whether it is still there."""
    try:
        if os.path.isfile(path):  # a pipe would never open
            descriptor = os.open(path, os.O_RDONLY)
            if sys.platform != "win32":  # there, the open file is enough
                import fcntl

                fcntl.flock(descriptor, fcntl.LOCK_SH if may_wait else fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:  # a run has just replaced it, or the file system has no locks
        pass
    return os.path.isfile(path)


def _folder_of(spec: Any) -> str | None:
    """The entry of sys.path that a spec comes from. None for the hollow folder that uninstalling a build can leave."""
    if spec is None or not spec.origin:
        return None
    folder = os.path.dirname(os.path.abspath(spec.origin))
    return str(os.path.dirname(folder) if spec.submodule_search_locations else folder)


def _is_overlay(path: str) -> bool:
    return path.startswith(HOME + os.sep)


def _overlays_in_use() -> list[str]:
    """The runtime's, and those of the plugins that this process is offered beside it."""
    from importlib.util import find_spec

    spec = getattr(sys.modules.get(PACKAGE), "__spec__", None) or find_spec(PACKAGE)
    file = getattr(spec and spec.loader, "path", "")  # asking for `origin` would load the libraries
    overlays = []
    if _is_overlay(file):
        overlays.append(os.path.dirname(os.path.dirname(file)))
    if _decided:
        overlays += [plugin.folder for plugin in _decided[1].beside if not plugin.is_damaged]
    return overlays


def _root_of_plugin(name: str, found: str | None) -> str | None:
    """An overlay's copy comes before one that an installer put there, and after one that the user put on the path."""
    if found and _is_overlay(found):
        found = None
    if found and not _is_filled_by_an_installer(found):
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


def _execute(loader: Any, earlier_patch: Any, decision: Decision, module: Any) -> None:
    """Stands in for the loader's `exec_module` once, and leaves the loader as it was."""
    if earlier_patch:
        loader.exec_module = earlier_patch
    else:
        del loader.exec_module
    loader.exec_module(module)
    if module.__name__ == PACKAGE:
        _never_failing(_prepare, module, decision)


def _never_failing(step: Any, *arguments: Any) -> None:
    try:
        step(*arguments)
    except Exception as error:
        warn(f"Could not prepare the GPU ({error!r}). Run {command('doctor')}.")


@lru_cache(maxsize=1)  # a program may look the spec up many times, and is warned once
def _load_libraries(decision: Decision) -> None:
    update = f"Run {command('update')}."
    if decision.is_overlay_damaged:
        warn(f"The GPU is off: files of its runtime are missing or changed. {update}")
    if decision.older_build:
        gets = " ".join(folders.name_and_version(decision.build or ""))
        warn(f"onnxruntime was taken back to {decision.older_build}, but this program gets {gets}. {update}")
    if decision.withheld and decision.withheld.code != "profile_cpu":
        warn(f"CUDA is off, because {decision.withheld.because}. {decision.withheld.remedy or update}")
    elif decision.libraries:
        cuda.load(decision.libraries)


def _prepare(onnxruntime: Any, decision: Decision) -> None:
    global _is_prepared
    _is_prepared = True
    if not hasattr(onnxruntime, "InferenceSession"):  # the user's own module of that name
        return
    has_cuda = CUDA in onnxruntime.get_available_providers()  # first, since the wrapped one may load TensorRT
    sessions.wrap(onnxruntime, policies.for_program(onnxruntime, decision))
    if has_cuda and not decision.withheld:
        for line in cuda.preload_dlls(onnxruntime).splitlines():
            if "torch" not in line.lower():  # its advice on PyTorch's CUDA version does not hold here
                print_to_stderr(line)
    if decision.is_recorded and (decision.cuda_major or decision.plugin):
        sessions.keep_stdout_clean(onnxruntime)
    for plugin in decision.plugins:
        from . import plugins

        plugins.offer(onnxruntime, plugin)
