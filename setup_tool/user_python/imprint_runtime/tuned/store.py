"""Reads `tuned.json`, the one store of settings, and says which of them hold. Programs and `status` both go by this."""

from __future__ import annotations

import os
import sys
from typing import Any

from .. import folders, records
from ..decision import Decision, gpu_of
from ..interruptions import ignoring
from ..names import CPU, CUDA
from ..records import as_dict, as_key, is_tuning_off
from . import identity
from .setting import SPINNING, Setting

MODELS_FILE = "models.json"
COPIES_FOLDER, COPY_FILE = "rewritten-v1", "model.onnx"  # between them is a folder named by the copy's SHA-256
_SCHEMA = 1
_LARGEST_FILE = 1 << 20
_LOOKUP = {"indices": str, "table": str, "axis": int, "kind": str}
_GUARDS = {"ranges": {str: (int, int)}, "lookups": [_LOOKUP], "divisors": [str], "ordinary": bool}
_ANY_ENTRY = {"model": str, "size": int, "provider": str, "options": {str: str}, "time": str}
_CURRENT_ENTRY = {
    "sha256": str,
    "data_files": {str: {"size": int, "sha256": str}},
    "conditions": {str: str},
    "moves": bool,
    "corrects": bool,
    "is_random": bool,
    "fork_signs": [str],
}
_REWRITTEN_ENTRY = {"rewrites": [str], "copy_sha256": str}
_HOLDS_FOR = {"cores": int, "workers": int, "own_threads": int}
_OPTIONAL = {"as_is": "", "machine": ""}  # with their defaults
NEVER_RUN = "never_run"  # as an `as_is`: nothing is known of the model
OF_ONE_RUN = (NEVER_RUN, "too_few_calls", "not_recorded", "not_compared", "replay_failed")  # another may find a setting
BEFORE_THE_BACKEND = " with "  # in the name of a kind of machine
NO_COPY = "its rewritten copy is missing, damaged or unreadable"
IS_REPLACED = "its file now holds another model"
IS_SEEDED = "it draws random numbers from a fixed seed, and another provider would draw others"


def entries_in(folder: str) -> list[dict[str, Any]]:
    """Those of `tune`, which sessions get."""
    return list(filter(is_valid, _listed(folder, records.TUNED_FILE, "models")))


def by_kind(entries: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Those that give a provider, and those that give threads to a session on the CPU. A model can have both."""
    entries = [entry for entry in entries if not entry.get("as_is")]
    of_threads = [entry for entry in entries if entry.get("holds_for")]
    return [entry for entry in entries if not entry.get("holds_for")], of_threads


def in_words(holds_for: dict[str, int]) -> str:
    words = [f"{holds_for[name]} {name[:-1] if holds_for[name] == 1 else name}" for name in ("workers", "cores")]
    own = f", with the program's own threads={holds_for['own_threads']}" if holds_for["own_threads"] else ""
    return " on ".join(words) + own


def checked_in(folder: str) -> list[dict[str, Any]]:
    """Those of `check --save`, the latest for each path. Releases up to 0.3.0 stored them apart."""
    entries = [*_listed(folder, MODELS_FILE, "models"), *_listed(folder, records.TUNED_FILE, "checked")]
    latest = {}
    for entry in sorted(filter(is_valid_for_check, entries), key=lambda entry: entry["time"]):
        latest[entry["model"]] = entry
    return list(latest.values())


def _listed(folder: str, name: str, key: str) -> list[Any]:
    path = os.path.join(folder, name)
    if not os.path.isfile(path) or os.path.getsize(path) > _LARGEST_FILE:
        return []
    content = records.read(folder, name)
    if content.get("schema", _SCHEMA) not in (_SCHEMA, str(_SCHEMA)):
        return []
    return records.as_list(content.get(key))


def _has_a_setting(entry: Any) -> bool:
    if not has_form(entry, _ANY_ENTRY):
        return False
    defaults = {**Setting._field_defaults, **_OPTIONAL}
    return all(type(entry.get(name, default)) is type(default) for name, default in defaults.items())


def is_valid(entry: Any) -> bool:
    """No value is converted. An entry of release 0.3.0 is valid, and has lapsed."""
    if not _has_a_setting(entry) or not has_form(entry, {"packages": {str: str}}):
        return False
    if not isinstance(entry.get("gpu", 0), (str, type(None))):
        return False
    if (Setting.of(entry).has_threads or entry.get("holds_for") is not None) and not _has_valid_threads(entry):
        return False
    if "sha256" not in entry:
        return has_form(entry, {"checksum": str})
    if not has_form(entry, _CURRENT_ENTRY) or not all(map(is_inside, entry["data_files"])):
        return False
    if entry.get("rewrites") and not (has_form(entry, _REWRITTEN_ENTRY) and entry["copy_sha256"].isalnum()):
        return False
    return entry.get("guards") == {} or has_form(entry.get("guards"), _GUARDS)


def _has_valid_threads(entry: dict[str, Any]) -> bool:
    setting = Setting.of(entry)
    if not has_form(entry.get("holds_for"), _HOLDS_FOR) or setting.spinning not in ("", *SPINNING):
        return False
    has_nothing_else = setting._replace(threads=0, spinning="") == Setting(CPU)
    return has_nothing_else and 0 <= setting.threads <= entry["holds_for"]["cores"]


def is_valid_for_check(entry: Any) -> bool:
    return _has_a_setting(entry) and has_form(entry, {"modified": int})


def is_inside(name: str) -> bool:
    """Whether a file of external data lies in the model's folder, as ONNX demands."""
    return not (os.path.isabs(name) or os.path.splitdrive(name)[0] or ".." in name.replace("\\", "/").split("/"))


def has_form(value: Any, form: Any) -> bool:
    """A form is a type, `[form]` for a list, a tuple of forms, `{str: form}` for a mapping, or the forms of fields."""
    if isinstance(form, type):
        return type(value) is form
    if isinstance(form, list):
        return type(value) is list and all(has_form(item, form[0]) for item in value)
    if isinstance(form, tuple):
        return type(value) is list and len(value) == len(form) and all(map(has_form, value, form))
    if type(value) is not dict:
        return False
    if str in form:
        return all(has_form(item, form[str]) for item in value.values())
    return all(has_form(value.get(name), its_form) for name, its_form in form.items())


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
    return gpu_of(decision.verdict_here()) or None


def proven_gpu(decision: Decision) -> str | None:
    return gpu_in_force(decision) if _is_proven(decision) else None


def _is_proven(decision: Decision) -> bool:
    return bool(decision.verdict.get("result") == decision.verdict_here().get("result") == "ok")


def why_lapsed(entry: dict[str, Any], decision: Decision) -> str | None:
    """A new driver is no cause, and neither is a change to a package that the model does not run on."""
    if "sha256" not in entry:
        return "it was tuned by release 0.3.0, whose checks were looser"
    if entry.get("as_is"):
        if entry["gpu"] != proven_gpu(decision):
            return f"it was tuned on {entry['gpu'] or 'the CPU'}"
    elif not entry.get("holds_for"):  # threads need no GPU
        if not _is_proven(decision):
            return "no GPU is proven here"
        if entry["gpu"] != gpu_in_force(decision):
            return f"it was tuned on another GPU ({entry['gpu']})"
    offered = [CPU, decision.provider, *(plugin.name for plugin in decision.beside if not plugin.is_damaged)]
    if entry["provider"] not in offered and not entry.get("as_is"):
        return f"{entry['provider']} is no longer on offer"
    packages = packages_in_force(decision)
    if decision.build and not entry["gpu"]:  # either build has the same kernels for the CPU
        packages["onnxruntime"] = packages["onnxruntime-gpu"] = folders.name_and_version(decision.build)[1]
    for name, version in entry["packages"].items():
        if packages.get(name) != version:
            return f"it was tuned with {name} {version}, and programs get {packages.get(name, 'none')}"
    return None


def why_as_is(entry: dict[str, Any]) -> str:
    """For an entry without a setting."""
    return "it is best as it is" if entry["as_is"] == "no_faster" else f"`tune` left it as it is [{entry['as_is']}]"


def copy_path(folder: str, sha256: str) -> str:
    return os.path.join(folder, COPIES_FOLDER, sha256, COPY_FILE)


def has_its_copy(entry: dict[str, Any], folder: str, digests: identity.Digests) -> bool:
    """Whether the folder has the very bytes that were measured, if the entry needs a copy."""
    if not entry.get("rewrites"):
        return True
    with ignoring(OSError):
        return bool(digests.of(copy_path(folder, entry["copy_sha256"])) == entry["copy_sha256"])
    return False


def is_checked_for(entry: dict[str, Any], model: str | os.PathLike[str], decision: Decision) -> bool:
    """Whether an entry of `check --save` is about this very file, under the verdict in force."""
    with ignoring(OSError, TypeError, ValueError):
        is_the_file = all(entry[name] == value for name, value in stamp_for_check(model).items())
        return is_the_file and as_key(entry.get("key")) == as_key(decision.verdict.get("key"))
    return False


def stamp_for_check(model: str | os.PathLike[str]) -> dict[str, Any]:
    """Changes with the model, and takes no longer for a large one."""
    status = os.stat(model)
    return {"model": os.path.realpath(model), "size": status.st_size, "modified": status.st_mtime_ns}


def why_switched_off(provider: str) -> str | None:
    """Why this process's variables keep it from a setting."""
    if is_tuning_off():
        return "IMPRINT_TUNED is off"
    if provider != CPU and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    return None


def entry_for(
    entries: list[dict[str, Any]],
    source: identity.Source,
    conditions: dict[str, str],
    decision: Decision,
    digests: identity.Digests,
) -> tuple[dict[str, Any] | None, str | None]:
    """The entry for a session; or why it has none, although a model of its size has. Only a live one costs a digest."""
    live, why_not = [], None
    for entry in identity.of_this_size(entries, source):
        why_not = why_switched_off(entry["provider"]) or why_lapsed(entry, decision)
        if why_not is None:
            live.append(entry)
    if not live:
        return None, why_not
    its_own = identity.matching(live, source, digests)
    for entry in its_own:
        # A program may name the setting itself, as `imprint_runtime.providers()` gives it.
        as_named = {f"{entry['provider']} {name}": value for name, value in entry["options"].items()}
        if conditions in (entry["conditions"], {**entry["conditions"], **as_named}):
            return entry, None
    return None, "it was tuned with other options" if its_own else None


def on_tested_gpu(setting: Setting, decision: Decision) -> Setting:
    """On a machine with different GPUs, its options name one like the tested one."""
    if setting.provider != CUDA or "device_id" in setting.options:
        return setting
    device: Any = decision.tested_device()
    return setting.with_options({"device_id": device}) if device else setting


def machine_of(decision: Decision) -> str:
    """Its kind: the model of its proven GPU with the build for that, or else the model of its processor."""
    gpu = proven_gpu(decision)
    return f"{gpu}{BEFORE_THE_BACKEND}{decision.verdict.get('backend') or 'cuda'}" if gpu else _processor()


def _processor() -> str:
    if sys.platform == "win32":
        return os.environ.get("PROCESSOR_IDENTIFIER", "CPU")
    with ignoring(OSError), open("/proc/cpuinfo", errors="replace") as lines:  # to read all is slow with many cores
        for line in lines:
            if line.startswith("model name"):
                return " ".join(line.partition(":")[2].split())
    return f"{os.uname().sysname} {os.uname().machine}"


def shared_entries() -> list[dict[str, Any]]:
    """Those of the project's `imprint-tuned.json`, for every kind of machine."""
    folder = records.shared_folder(records.HOME, records.data_folder(records.HOME))
    return entries_in(folder) if folder and not records.is_under_tune() else []


def entries_for_programs(decision: Decision) -> list[dict[str, Any]]:
    folder = records.folder_of_settings()
    own = entries_in(folder) if folder else []
    return [*own, *in_force(shared_entries(), own, decision)]


def in_force(shared: list[dict[str, Any]], own: list[dict[str, Any]], decision: Decision) -> list[dict[str, Any]]:
    """Those of the project's entries that are for this kind of machine, and for what it has not tuned itself."""
    machine = machine_of(decision) if shared else None
    of_this_kind = [entry for entry in shared if entry.get("machine") == machine]
    return [entry for entry in of_this_kind if not any(_replaces(other, entry, decision) for other in own)]


def _replaces(own: dict[str, Any], shared: dict[str, Any], decision: Decision) -> bool:
    if any(own.get(key) != shared[key] for key in (*identity.KEYS, "conditions")):
        return False
    if own.get("holds_for") and shared.get("holds_for") not in (None, own["holds_for"]):
        return False
    return own.get("as_is") not in OF_ONE_RUN and not why_lapsed(own, decision)
