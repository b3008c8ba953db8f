"""The decision for this process: it is made once, and its overlays are kept until the process ends."""

from __future__ import annotations

import os
import sys

from . import records
from .decision import IN_USE, Decision, Layout, decide, first_with_runtime, is_same_folder
from .folders import is_site

HOME = records.find_home()

_decided: tuple[Layout, Decision] | None = None


def decision_for(found: str | None) -> Decision:
    """`found` is the folder from which Python would import onnxruntime without us."""
    global _decided
    if _decided and found and found == _decided[1].root:
        return _decided[1]
    if found and is_overlay(found):  # the hook's own provisional answer
        found = None
    if _decided and found in (None, _decided[0].found):
        return _decided[1]
    _announce()
    while True:
        layout = _layout(found)
        decision = decide(layout)
        if _hold_overlays(decision) or layout.record == records.active(HOME):  # otherwise a run has just replaced it
            _decided = layout, decision
            return decision


def decision_without_the_hook(imported_from: str | None) -> Decision:
    """For a program that has imported onnxruntime already, so that it is too late for another copy."""
    global _decided
    layout = _layout(imported_from)
    if not is_same_folder(decide(layout).root, imported_from):
        layout.is_users_choice = True
    _decided = layout, decide(layout)
    return _decided[1]


def decision_by_the_latest_verdict() -> Decision:
    """A run may have tested this process's runtime since it was imported."""
    assert _decided
    layout = _decided[0]
    layout.state = records.gpu_state(records.data_folder(HOME))
    return decide(layout)


def overlays_of_plugins() -> list[str]:
    """The overlays of the plugins that this process is offered beside its runtime."""
    beside = _decided[1].beside if _decided else []
    return [plugin.folder for plugin in beside if plugin.folder and not plugin.is_damaged]


def is_overlay(folder: str) -> bool:
    return folder.startswith(HOME + os.sep)


def is_filled_by_an_installer(folder: str) -> bool:
    """Python puts such folders after the standard library. A user who puts one before it has chosen its copy."""
    if not is_site(folder):
        return is_same_folder(folder, records.SITE)
    prefix = os.path.dirname(os.path.dirname(os.path.dirname(folder)))
    if is_same_folder(folder, records.SITE) or is_same_folder(prefix, os.path.dirname(HOME)):
        return True
    standard_library = os.path.dirname(getattr(os, "__file__", ""))
    for entry in sys.path:
        if entry == standard_library:
            return True
        if is_site(entry) and is_same_folder(entry, folder):
            return False
    return False


def _layout(found: str | None) -> Layout:
    sites = [os.path.abspath(path) for path in sys.path if is_site(path)]
    data_folder = records.data_folder(HOME)
    return Layout(
        data_folder=data_folder,
        home=HOME,
        record=records.active(HOME),
        state=records.gpu_state(data_folder),
        python="{}.{}".format(*sys.version_info),
        sites=list(dict.fromkeys([*sites, records.SITE])),
        found=found or first_with_runtime(sites),  # a run may have put one there since Python looked
        is_users_choice=found is not None and not is_filled_by_an_installer(found),
        is_overlay_off=os.environ.get("IMPRINT_OVERLAY") == "0",
    )


def _announce() -> None:
    """Has a run wait for a moment before it changes site-packages under this program. Read the record after this."""
    pointer = os.path.join(HOME, "runtime.json")
    if sys.platform != "win32" and os.path.isfile(pointer):
        import fcntl

        try:
            fcntl.flock(os.open(pointer, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:  # a run has just replaced it, or the file system has no locks
            return


def _hold_overlays(decision: Decision) -> bool:
    """False if one of them is damaged or gone."""
    are_held = not decision.is_overlay_damaged and _hold(decision.overlay)
    for plugin in decision.beside:
        if plugin.is_damaged or not _hold(plugin.folder):
            are_held = False
    return are_held


def _hold(overlay: str | None) -> bool:
    """Keeps a run from deleting the overlay. False if one has done so first."""
    if overlay is None:
        return True
    try:
        descriptor = os.open(os.path.join(overlay, IN_USE), os.O_RDONLY)
    except OSError:
        return False
    if sys.platform != "win32":  # there, the open file is enough
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        except OSError:  # some network file systems have no locks
            return True
    return os.path.isfile(os.path.join(overlay, IN_USE))
