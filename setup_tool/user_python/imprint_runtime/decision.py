"""What a program gets: which folder, which libraries and which providers, and by which verdict.

`decide` is the only place that says so. The hook, the smoke test, a run, `status` and `doctor` all call it.
"""

from __future__ import annotations

import os
from types import SimpleNamespace
from typing import Any, Collection

from . import cuda, folders, records
from .logs import command
from .names import CPU, CUDA, WEBGPU
from .records import as_dict, as_key, as_list, as_text

IN_USE = "in-use"  # a file in each overlay, which every program that imported it keeps open and locked
# Release 0.2.0 wrote only a `backend`. These are what it meant by one that was not CUDA's. No row is ever added.
_BEFORE_THE_LIST: dict[str, dict[str, Any]] = {
    "cpu": {"name": CPU},
    "webgpu": {"name": WEBGPU, "title": "WebGPU", "plugin": {"module": "onnxruntime_ep_webgpu"}},
}
_HARM = {"wrong_results": "gave wrong numbers", "smoke_crashed": "crashed"}  # by the cause of a failed test


class Layout(SimpleNamespace):
    """The facts that the decision is made from. It is no dataclass, since every program would have to import that."""

    home: str  # the `.imprint` folder
    record: dict[str, Any]  # runtime.json
    state: dict[str, Any]  # gpu_state.json
    python: str  # such as 3.12
    sites: list[str]  # the folders that installers fill, in the order in which Python searches them
    found: str | None  # the folder from which Python would import onnxruntime without us
    is_users_choice = False  # the user put `found` on the path
    is_overlay_off = False  # IMPRINT_OVERLAY=0
    leaving: Collection[str] = ()  # dist-info folders that are about to be removed
    data_folder: str | None = None  # which has the saved profile; None for a test, which goes by no profile


class Withheld(SimpleNamespace):
    """Why no session may have CUDA."""

    code: str
    because: str
    remedy: str | None = None  # unless that is another run


class Plugin:
    """A provider that has to be registered before a session can name it."""

    def __init__(self, entry: dict[str, Any], folder: str, is_damaged: bool = False) -> None:
        self.name = as_text(entry.get("name"))
        self.title = as_text(entry.get("title")) or self.name
        self.module = as_text(as_dict(entry.get("plugin")).get("module"))
        self.packages = as_dict(entry.get("packages"))  # that it was proven with
        self.folder = folder
        self.is_damaged = is_damaged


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
        self.history: list[dict[str, Any]] = []  # the verdicts on the recorded runtime, the newest first
        self.verdict: dict[str, Any] = {}  # the one in force. Empty unless this very build was tested
        self.withheld: Withheld | None = None
        self.provider = CPU  # the proven one

    @property
    def plugins(self) -> list[Plugin]:
        return list(filter(None, [self.plugin, *self.beside]))

    def verdict_here(self) -> dict[str, Any]:
        """For tuned settings, which hold on one model of GPU. The latest run may have been another machine's."""
        if not self.verdict:
            return {}
        return _on_this_machines_gpu([self.verdict, *self.history])[0]

    def tested_device(self) -> int | None:
        """The number of a GPU like the tested one. None where any of the machine's will do."""
        verdict = self.verdict_here()
        if not verdict.get("uuid") or verdict.get("gpus_alike"):
            return None
        from .devices import device_id

        return device_id(verdict["uuid"])


def decide(layout: Layout) -> Decision:
    decision = Decision()
    _choose_folder(layout, decision)
    if decision.root is None:
        return decision
    own_provider, *other_providers = _providers_in(layout.record)
    swap = as_dict(layout.record.get("swap"))  # empty unless a run is changing site-packages, or was killed at that
    decision.build = folders.build_in(decision.root)
    decision.older_build = _older_build(layout, decision)
    decision.history = _history_of(layout.record, layout)
    if decision.is_recorded:
        if as_dict(own_provider.get("plugin")):
            decision.plugin = Plugin(own_provider, decision.root)
        if not layout.is_overlay_off:
            decision.beside = _proven_plugins(layout, other_providers)
        verdict = as_dict(swap.get("verdict")) or _stored_verdict(layout, decision)
        if decision.build and _is_about(decision.build, verdict):
            decision.verdict = verdict

    is_ok = decision.verdict.get("result") == "ok"
    is_cuda_proven = is_ok and own_provider.get("name") == CUDA
    decision.cuda_major = folders.cuda_major_of(os.path.join(decision.root, folders.PACKAGE))
    if decision.cuda_major:
        roots = dict.fromkeys(filter(None, [*layout.sites, decision.root, decision.overlay]))
        decision.libraries = cuda.find(roots, decision.cuda_major, [*layout.leaving, *_changing(layout, swap)])
        if decision.is_recorded:
            decision.required = list(map(str, as_list(layout.record.get("libraries"))))
        decision.withheld = _why_withheld(layout, decision, is_cuda_proven)
    if is_ok and decision.plugin:
        decision.provider = decision.plugin.name
    elif is_cuda_proven and decision.cuda_major and not decision.withheld:
        decision.provider = CUDA
    return decision


def first_with_runtime(sites: list[str]) -> str | None:
    """Which of these folders Python would import onnxruntime from."""
    return next(filter(folders.has_runtime, sites), None)


def is_same_folder(one: str | None, other: str | None) -> bool:
    if one is None or other is None:
        return False
    return one == other or os.path.realpath(one) == os.path.realpath(other)


def plugin_folders(record: dict[str, Any]) -> list[str]:
    """The overlays of the plugins beside the runtime, relative to `.imprint`."""
    return [as_text(as_dict(entry.get("plugin")).get("folder")) for entry in _providers_in(record)[1:]]


def gpu_of(verdict: dict[str, Any]) -> str:
    return as_text(as_dict(verdict.get("key")).get("gpu"))


def _choose_folder(layout: Layout, decision: Decision) -> None:
    record = layout.record
    overlay, listed_as = as_text(record.get("overlay")), as_text(record.get("listed_as"))
    site = next((site for site in layout.sites if listed_as and os.path.isdir(os.path.join(site, listed_as))), None)
    is_for_this_python = record.get("python") in (None, layout.python)
    if not overlay and site and is_for_this_python and not _is_whole(site, record):
        overlay = as_text(record.get("spare"))
    if not overlay:
        decision.recorded = site
    elif not layout.is_overlay_off:
        folder = os.path.join(layout.home, overlay)
        decision.is_overlay_damaged = not (_is_whole_overlay(folder, record) and is_for_this_python)
        if not decision.is_overlay_damaged:
            decision.recorded = decision.overlay = folder

    decision.root = decision.recorded if decision.recorded and _gives_way(layout) else layout.found
    if overlay or listed_as:
        decision.is_recorded = is_same_folder(decision.root, decision.recorded)
    else:  # a CPU build, or one that lies outside the environment
        decision.is_recorded = not layout.is_users_choice


def _is_whole(folder: str, record: dict[str, Any]) -> bool:
    """Whether the main files of the recorded runtime, or plugin, are in this folder."""
    sizes = as_dict(record.get("files"))
    return all(folders.has_size(os.path.join(folder, path), size) for path, size in sizes.items())


def _is_whole_overlay(folder: str, record: dict[str, Any]) -> bool:
    return os.path.isfile(os.path.join(folder, IN_USE)) and _is_whole(folder, record)


def _gives_way(layout: Layout) -> bool:
    """Whether a program gets the recorded runtime instead of the one that Python found."""
    if layout.is_users_choice or layout.is_overlay_off:
        return False
    special = layout.found and folders.special_build_in(layout.found)
    if not special or special == layout.record.get("listed_as"):
        return True
    covers = layout.record.get("covers")
    if covers is None:  # in the middle of a swap, and as release 0.2.0 recorded it, an overlay covers any build
        return bool(layout.record.get("overlay"))
    return special in as_list(covers)  # otherwise the user has installed it since


def _older_build(layout: Layout, decision: Decision) -> str | None:
    """The CPU build's version, if it was downgraded under the overlay. Unlike an upgrade, that is done on purpose."""
    before = as_text(layout.record.get("cpu_build"))
    if not (before and layout.found and decision.root == decision.overlay):
        return None
    if os.path.isdir(os.path.join(layout.found, f"{folders.PACKAGE}-{before}.dist-info")):
        return None
    now = folders.name_and_version(folders.build_in(layout.found) or "")[1]
    is_older = folders.numbers_of(now) < folders.numbers_of(before)
    is_the_overlays = now == folders.name_and_version(decision.build or "")[1]
    return now if now and is_older and not is_the_overlays else None


def _changing(layout: Layout, swap: dict[str, Any]) -> list[str]:
    """The dist-info folders that a run is moving in or out. Their libraries must not hide the overlay's."""
    changing = []
    for relative in map(as_text, as_list(swap.get("changing"))):
        folder, entry = os.path.split(os.path.join(os.path.dirname(layout.home), relative))
        changing += [os.path.join(site, entry) for site in layout.sites if is_same_folder(site, folder)]
    return changing


def _providers_in(record: dict[str, Any]) -> list[dict[str, Any]]:
    """The record's list, or else what its `backend` means.

    An earlier release changes the record and leaves the list, which then no longer counts.
    """
    entries = list(map(as_dict, as_list(record.get("providers"))))
    if entries and all(entries[0].get(key) == record.get(key) for key in ("backend", "digest")):
        return entries
    return [_BEFORE_THE_LIST.get(as_text(record.get("backend")), {"name": CUDA})]


def _proven_plugins(layout: Layout, entries: list[dict[str, Any]]) -> list[Plugin]:
    """Each has an overlay and a verdict of its own."""
    plugins = []
    for entry in entries:
        plugin, history = as_dict(entry.get("plugin")), _history_of(entry, layout)
        if history and history[0].get("result") == "ok":
            folder = os.path.join(layout.home, as_text(plugin.get("folder")))
            plugins.append(Plugin(entry, folder, is_damaged=not _is_whole_overlay(folder, plugin)))
    return plugins


def _history_of(record: dict[str, Any], layout: Layout) -> list[dict[str, Any]]:
    """The verdicts on a runtime or plugin, the newest first. Environments, and machines, can share a data folder.

    A read-only environment cannot record a new digest, so there its packages identify it.
    """
    by_digest, by_packages = [], []
    for verdict in map(as_dict, reversed(as_list(layout.state.get("verdicts")))):
        key = as_key(verdict.get("key"))
        has_its_packages = record.get("packages") and verdict.get("packages") == record["packages"]
        if _is_key_of(key, record, layout.python):
            by_digest.append(verdict)
        elif has_its_packages and key.get("python") == layout.python:
            by_packages.append(verdict)
    return by_digest or by_packages


def _is_key_of(key: dict[str, Any], record: dict[str, Any], python: str) -> bool:
    return "runtime" in key and key["runtime"] == record.get("digest") and key.get("python") == python


def _stored_verdict(layout: Layout, decision: Decision) -> dict[str, Any]:
    """Of a CUDA build's verdicts on several GPUs or drivers, the `ort_gpu` keys have the last that a run went by."""
    here = history = decision.history
    if decision.plugin:  # those keys speak of CUDA alone
        return next(iter(history), {})
    harmed = set(map(gpu_of, filter(_harm_in, history)))
    if harmed and harmed != set(map(gpu_of, history)):  # only then is it worth a process in every program
        here = _on_this_machines_gpu(history)
    key = as_key(layout.state.get("ort_gpu_env"))
    result = str(layout.state.get("ort_gpu")).strip().lower()
    for verdict in here:
        if as_key(verdict.get("key")) == key:
            return {**verdict, "result": result} if result == "broken" else verdict  # as the application found
    if here == history and _is_key_of(key, layout.record, layout.python):
        return {"key": key, "result": result}
    return next(iter(here), {})


def _on_this_machines_gpu(verdicts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """All of them, if none is or if they are on one model of GPU."""
    if len(set(map(gpu_of, verdicts))) < 2:
        return verdicts
    from .devices import installed_gpus

    return [verdict for verdict in verdicts if gpu_of(verdict) in installed_gpus()] or verdicts


def _is_about(build: str, verdict: dict[str, Any]) -> bool:
    name, version = folders.name_and_version(build)
    tested = as_dict(verdict.get("packages"))
    return not tested or str(tested.get(name)).partition("+")[0] == version.partition("+")[0]


def _harm_in(verdict: dict[str, Any]) -> str | None:
    """What the runtime did in its smoke test, if it must not get the chance to do that to a program."""
    if verdict.get("result") != "broken":
        return None
    for check, result in as_dict(verdict.get("checks")).items():  # release 0.2.0 stored no cause
        if result == "wrong" and not check.startswith("pool"):
            return _HARM["wrong_results"]
    return _HARM.get(as_text(verdict.get("cause")))


def _why_withheld(layout: Layout, decision: Decision, is_proven: bool) -> Withheld | None:
    """A missing driver is no cause: a login node shares its environment with GPU nodes."""
    # Environments can share a data folder, and so a profile. One keeps its proven GPU until a run there changes that.
    if not is_proven and layout.data_folder and records.is_profile_cpu(layout.home, layout.data_folder):
        return Withheld(code="profile_cpu", because="the profile is cpu")
    fault = cuda.fault(decision.libraries, decision.cuda_major or 0, decision.required)
    if fault:
        return Withheld(code="files_damaged", because=fault)
    harm = _harm_in(decision.verdict)
    if harm:
        remedy = f"{command('status')} says more."
        return Withheld(code="verdict_broken", because=f"it {harm} in its smoke test here", remedy=remedy)
    foreign = _foreign_library_that_fails(layout, decision)
    if foreign:
        because = f"its smoke test failed with {foreign}"
        return Withheld(code="foreign_library", because=because, remedy=cuda.HOW_TO_CLEAR)
    return None


def _foreign_library_that_fails(layout: Layout, decision: Decision) -> str | None:
    """One that made the test fail. Once a test has passed without it, only if this process has it too."""
    digest = as_dict(decision.verdict.get("key")).get("runtime") or layout.record.get("digest")
    blamed = as_list(as_dict(layout.state.get("fails_with")).get(str(digest)))
    if not blamed or not decision.is_recorded:
        return None
    within_reach = cuda.foreign_copies(decision.libraries)
    for path in filter(None, map(as_text, blamed)):
        if decision.verdict.get("result") != "ok" or path in within_reach or cuda.is_loaded(path):
            return path
    return None
