"""Reads `tuned.json`. Programs and `status` both go by this, so they agree on which of its entries count."""

from __future__ import annotations

import os

from .. import records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SCHEMA = 1
_LARGEST_FILE = 1 << 20
_LOOKUP = {"indices": str, "table": str, "axis": int, "kind": str}
_GUARDS = {"ranges": {str: (int, int)}, "lookups": [_LOOKUP], "divisors": [str], "ordinary": bool}
_ANY_ENTRY = {"model": str, "size": int, "provider": str, "options": {str: str}, "packages": {str: str}, "time": str}
_CURRENT_ENTRY = {
    "sha256": str,
    "data_files": {str: {"size": int, "sha256": str}},
    "conditions": {str: str},
    "moves": bool,
    "corrects": bool,
    "is_random": bool,
    "fork_signs": [str],
}


def for_programs(home: str) -> list[dict[str, Any]]:
    """Under `tune`, a program gets only the settings that are on trial."""
    if records.is_tuning_off():
        return []
    return entries_in(records.recording_folder() or records.data_folder(home))


def entries_in(folder: str) -> list[dict[str, Any]]:
    path = os.path.join(folder, records.TUNED_FILE)
    if not os.path.isfile(path) or os.path.getsize(path) > _LARGEST_FILE:
        return []
    content = records.read(folder, records.TUNED_FILE)
    if content.get("schema", _SCHEMA) not in (_SCHEMA, str(_SCHEMA)):
        return []
    return list(filter(is_valid, records.as_list(content.get("models"))))


def is_valid(entry: Any) -> bool:
    """No value is converted. An entry of release 0.3.0 is valid, and has lapsed."""
    if not _has_form(entry, _ANY_ENTRY) or not isinstance(entry.get("gpu", 0), (str, type(None))):
        return False
    if "sha256" not in entry:
        return _has_form(entry, {"checksum": str})
    if not _has_form(entry, _CURRENT_ENTRY) or not all(map(is_inside, entry["data_files"])):
        return False
    return entry.get("guards") == {} or _has_form(entry.get("guards"), _GUARDS)


def is_inside(name: str) -> bool:
    """Whether a file of external data lies in the model's folder, as ONNX demands."""
    return not (os.path.isabs(name) or os.path.splitdrive(name)[0] or ".." in name.replace("\\", "/").split("/"))


def _has_form(value: Any, form: Any) -> bool:
    """A form is a type, `[form]` for a list, a tuple of forms, `{str: form}` for a mapping, or the forms of fields."""
    if isinstance(form, type):
        return type(value) is form
    if isinstance(form, list):
        return type(value) is list and all(_has_form(item, form[0]) for item in value)
    if isinstance(form, tuple):
        return type(value) is list and len(value) == len(form) and all(map(_has_form, value, form))
    if type(value) is not dict:
        return False
    if str in form:
        return all(_has_form(item, form[str]) for item in value.values())
    return all(_has_form(value.get(name), its_form) for name, its_form in form.items())
