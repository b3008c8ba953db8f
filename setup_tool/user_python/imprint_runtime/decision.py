"""What a program gets: which folder, which libraries and which providers.

`decide` is the only place that says so. The hook, the smoke test, a run, `status` and `doctor` all call it.
"""

from __future__ import annotations

import os

from . import cuda, folders, loading, records, verdicts
from .names import CPU, CUDA, WEBGPU
from .output import short_command
from .records import as_dict, as_list, as_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Collection

IN_USE = "in-use"  # a file in each overlay, which every program that imported it keeps open and locked
# Release 0.2.0 wrote only a `backend`. These are what it meant by one that was not CUDA's. No row is ever added.
_BEFORE_THE_LIST: dict[str, dict[str, Any]] = {
    "cpu": {"name": CPU},
    "webgpu": {"name": WEBGPU, "title": "WebGPU", "plugin": {"module": "onnxruntime_ep_webgpu"}},
}


class Layout:
    """The facts that the decision is made from."""

    def __init__(
        self,
        *,
        home: str,
        record: dict[str, Any],
        state: dict[str, Any],
        python: str,
        sites: list[str],
        found: str | None,
        is_users_choice: bool = False,
        is_overlay_off: bool = False,
        leaving: Collection[str] = (),
        data_folder: str | None = None,
    ) -> None:
        self.home = home  # the `.imprint` folder
        self.record = record  # runtime.json
        self.state = state  # gpu_state.json
        self.python = python  # such as 3.12
        self.sites = sites  # the folders that installers fill, in the order in which Python searches them
        self.found = found  # the folder from which Python would import onnxruntime without us
        self.is_users_choice = is_users_choice  # the user put `found` on the path
        self.is_overlay_off = is_overlay_off  # IMPRINT_OVERLAY=0
        self.leaving = leaving  # dist-info folders that are about to be removed
        self.data_folder = data_folder  # which has the saved profile; None for a test, which goes by no profile


class Decision:
    def __init__(self) -> None:
        self.root: str | None = None  # the folder that `onnxruntime` is imported from
        self.overlay: str | None = None  # or spare. It lends its libraries to another GPU build too
        self.is_overlay_damaged = False
        self.recorded: str | None = None  # the folder with the GPU runtime that the last run chose
        self.is_recorded = False  # `root` has the runtime that it chose
        self.build: str | None = None  # its dist-info folder
        self.older_build: str | None = None  # a version that the CPU build was taken back to, under the overlay
        self.cuda_major: int | None = None
        self.libraries: list[cuda.Library] = []
        self.required: list[str] = []  # the names of the libraries that it was proven with
        self.plugin: Plugin | None = None  # the runtime's own provider, if that is a plugin
        self.beside: list[Plugin] = []  # the plugins that were proven beside it
        self.verdict: dict[str, Any] = {}
        self.verdicts_by_gpu: dict[str, dict[str, Any]] = {}  # the latest on each kind. Machines can share a folder
        self.installed_gpus: set[str] | None = None  # asked for only to choose among those
        self.withheld: Withheld | None = None
        self.provider = CPU  # the proven one


class Withheld:
    """Why no session may have CUDA."""

    def __init__(self, code: str, because: str, remedy: str | None = None) -> None:
        self.code = code
        self.because = because
        self.remedy = remedy  # unless that is another run


def decide(layout: Layout) -> Decision:
    decision = Decision()
    _choose_folder(layout, decision)
    if decision.root is None:
        return decision
    decision.build = folders.build_in(decision.root)
    decision.older_build = _older_build(layout, decision)
    own_provider, *other_providers = providers_in(layout.record)
    if decision.is_recorded and plugin_of(own_provider):
        decision.plugin = Plugin(own_provider, decision.root)
    decision.verdict = _verdict(layout, decision)
    decision.verdicts_by_gpu = verdicts.by_gpu(layout.record, layout.python, layout.state)
    decision.cuda_major = folders.cuda_major_of(os.path.join(decision.root, folders.PACKAGE))
    if decision.cuda_major:
        roots = dict.fromkeys(filter(None, [*layout.sites, decision.root, decision.overlay]))
        decision.libraries = cuda.find(roots, decision.cuda_major, [*layout.leaving, *_changing(layout)])
        if decision.is_recorded:
            decision.required = [str(name) for name in records.as_list(layout.record.get("libraries"))]
        decision.withheld = _why_withheld(layout, decision, own_provider)
    if decision.is_recorded and not layout.is_overlay_off:
        decision.beside = _proven_plugins(layout, other_providers)
    decision.provider = _proven_provider(own_provider, decision)
    return decision


def first_with_runtime(sites: list[str]) -> str | None:
    """Which of these folders Python would import onnxruntime from."""
    for site in sites:
        if os.path.isfile(os.path.join(site, folders.PACKAGE, "__init__.py")):
            return site
    return None


def is_whole(folder: str, record: dict[str, Any]) -> bool:
    """Whether the main files of the recorded runtime, or plugin, are in this folder."""
    sizes = records.as_dict(record.get("files"))
    return all(folders.has_size(os.path.join(folder, path), size) for path, size in sizes.items())


def is_same_folder(one: str | None, other: str | None) -> bool:
    if one is None or other is None:
        return False
    return one == other or os.path.realpath(one) == os.path.realpath(other)


def _is_whole_overlay(folder: str, record: dict[str, Any]) -> bool:
    return os.path.isfile(os.path.join(folder, IN_USE)) and is_whole(folder, record)


def _choose_folder(layout: Layout, decision: Decision) -> None:
    record = layout.record
    site = _site_with(records.as_text(record.get("listed_as")), layout.sites)
    overlay = records.as_text(record.get("overlay"))
    is_for_this_python = record.get("python") in (None, layout.python)
    if not overlay and site and is_for_this_python and not is_whole(site, record):
        overlay = records.as_text(record.get("spare"))
    if overlay and not layout.is_overlay_off:
        folder = os.path.join(layout.home, overlay)
        decision.is_overlay_damaged = not (_is_whole_overlay(folder, record) and is_for_this_python)
        decision.overlay = None if decision.is_overlay_damaged else folder
    recorded = decision.recorded = decision.overlay if overlay else site

    if recorded and _gives_way(layout):
        decision.root = recorded
    else:
        decision.root = layout.found
    if overlay or record.get("listed_as"):
        decision.is_recorded = is_same_folder(decision.root, recorded)
    else:  # a CPU build, or one that lies outside the environment
        decision.is_recorded = not layout.is_users_choice


def _gives_way(layout: Layout) -> bool:
    """Whether a program gets the recorded runtime instead of the one that Python found."""
    if layout.is_users_choice or layout.is_overlay_off:
        return False
    special = folders.special_build_in(layout.found) if layout.found else None
    if special is None or special == layout.record.get("listed_as"):
        return True
    covers = layout.record.get("covers")
    if covers is None:  # in the middle of a swap, and as release 0.2.0 recorded it, an overlay covers any build
        return bool(layout.record.get("overlay"))
    return special in records.as_list(covers)  # otherwise the user has installed it since


def _older_build(layout: Layout, decision: Decision) -> str | None:
    """The CPU build's version, if it was downgraded under the overlay. Unlike an upgrade, that is done on purpose."""
    before = records.as_text(layout.record.get("cpu_build"))
    if not (before and layout.found and decision.root == decision.overlay):
        return None
    if os.path.isdir(os.path.join(layout.found, f"{folders.PACKAGE}-{before}.dist-info")):
        return None
    now = folders.name_and_version(folders.build_in(layout.found) or "")[1]
    is_older = folders.numbers_of(now) < folders.numbers_of(before)
    is_the_overlays = now == folders.name_and_version(decision.build or "")[1]
    return now if now and is_older and not is_the_overlays else None


def _swap(layout: Layout) -> dict[str, Any]:
    """Empty unless a run is changing site-packages, or was killed at that."""
    return records.as_dict(layout.record.get("swap"))


def _changing(layout: Layout) -> list[str]:
    """The dist-info folders that a run is moving in or out. Their libraries must not hide the overlay's."""
    changing = []
    for relative in map(records.as_text, records.as_list(_swap(layout).get("changing"))):
        folder, entry = os.path.split(os.path.join(os.path.dirname(layout.home), relative))
        changing += [os.path.join(site, entry) for site in layout.sites if is_same_folder(site, folder)]
    return changing


def _site_with(entry: str, sites: list[str]) -> str | None:
    for site in sites:
        if entry and os.path.isdir(os.path.join(site, entry)):
            return site
    return None


def _verdict(layout: Layout, decision: Decision) -> dict[str, Any]:
    """Empty unless this very build was tested."""
    if not decision.is_recorded or not decision.build:
        return {}
    verdict = records.as_dict(_swap(layout).get("verdict"))
    if not verdict and decision.plugin:
        verdict = verdicts.latest_on(layout.record, layout.python, layout.state)
    elif not verdict:
        verdict = verdicts.verdict_on(layout.record, layout.python, layout.state)
    name, version = folders.name_and_version(decision.build)
    tested = records.as_dict(verdict.get("packages"))
    if tested and str(tested.get(name)).partition("+")[0] != version.partition("+")[0]:
        return {}
    return verdict


def _why_withheld(layout: Layout, decision: Decision, own_provider: dict[str, Any]) -> Withheld | None:
    """A missing driver is no cause: a login node shares its environment with GPU nodes."""
    # Environments can share a data folder, and so a profile. One keeps its proven GPU until a run there changes that.
    is_proven = own_provider.get("name") == CUDA and decision.verdict.get("result") == "ok"
    if not is_proven and layout.data_folder and records.is_profile_cpu(layout.home, layout.data_folder):
        return Withheld("profile_cpu", "the profile is cpu")
    fault = cuda.fault(decision.libraries, decision.cuda_major or 0, decision.required)
    if fault:
        return Withheld("files_damaged", fault)
    harm = verdicts.harm_in(decision.verdict)
    if harm:
        return Withheld("verdict_broken", f"it {harm} in its test here", f"{short_command('status')} says more.")
    foreign = _foreign_library_that_fails(layout, decision)
    if foreign:
        return Withheld("foreign_library", f"its test failed with {foreign}", loading.HOW_TO_CLEAR)
    return None


def _foreign_library_that_fails(layout: Layout, decision: Decision) -> str | None:
    """One that made the test fail. Once a test has passed without it, only if this process has it too."""
    digest = records.as_dict(decision.verdict.get("key")).get("runtime") or layout.record.get("digest")
    blamed = records.as_list(records.as_dict(layout.state.get("fails_with")).get(str(digest)))
    if not blamed or not decision.is_recorded:
        return None
    within_reach = loading.foreign_copies(decision.libraries)
    for path in filter(None, map(records.as_text, blamed)):
        if decision.verdict.get("result") != "ok" or path in within_reach or loading.is_loaded(path):
            return path
    return None


def _proven_plugins(layout: Layout, entries: list[dict[str, Any]]) -> list[Plugin]:
    """Each has an overlay and a verdict of its own."""
    plugins = []
    for entry in entries:
        plugin = plugin_of(entry)
        if verdicts.latest_on(entry, layout.python, layout.state).get("result") == "ok":
            folder = os.path.join(layout.home, records.as_text(plugin.get("folder")))
            plugins.append(Plugin(entry, folder, is_damaged=not _is_whole_overlay(folder, plugin)))
    return plugins


def _proven_provider(own_provider: dict[str, Any], decision: Decision) -> str:
    if decision.verdict.get("result") != "ok":
        return CPU
    if decision.plugin:
        return decision.plugin.name
    if own_provider.get("name") == CUDA and decision.cuda_major and not decision.withheld:
        return CUDA
    return CPU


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
