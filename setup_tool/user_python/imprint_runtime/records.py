"""Reads what imprint-setup stored. Whatever a file holds, the program must not fail for it."""

from __future__ import annotations

import json
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SITE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))  # above imprint_runtime/release_…
TUNED_FILE = "tuned.json"
RECORDING_VARIABLE = "IMPRINT_RECORDING"  # the recording's folder, while the program runs under `tune`
_OFF = ("0", "false", "no", "off")


def _find_home() -> str:
    """The environment's `.imprint` folder. It is found from here, so that a moved environment finds its own."""
    names = (".imprint", ".imprint-{}.{}".format(*sys.version_info))
    folder = SITE
    for _ in range(4):
        folder = os.path.dirname(folder)
        for name in names:
            if os.path.isdir(os.path.join(folder, name)):
                return os.path.join(folder, name)
    return os.path.join(sys.prefix, names[0])


HOME = _find_home()


def active(home: str) -> dict[str, Any]:
    return read(home, "runtime.json")


def data_folder(home: str) -> str:
    """Where a program looks for verdicts."""
    remembered = read(home, "environment.json").get("data_dir")
    return os.environ.get("IMPRINT_DATA_DIR") or as_text(remembered) or home


def is_profile_cpu(home: str, folder: str) -> bool:
    """By the variable, else the user's choice in the data folder, else the project's table."""
    profile = os.environ.get("IMPRINT_PROFILE") or read(folder, "profile.json").get("profile")
    if not profile:
        profile = as_dict(as_dict(read(home, "environment.json").get("defaults")).get("values")).get("profile")
    return str(profile).strip().lower() == "cpu"


def gpu_state(folder: str) -> dict[str, Any]:
    return read(folder, "gpu_state.json")


def folder_of_settings() -> str | None:
    """None unless this program gets tuned settings. Under `tune`, it gets only those that are on trial."""
    folder = os.environ.get(RECORDING_VARIABLE) or data_folder(HOME)
    if is_tuning_off() or not os.path.isfile(os.path.join(folder, TUNED_FILE)):
        return None
    return folder


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", *_OFF)


def is_tuning_off() -> bool:
    return os.environ.get("IMPRINT_TUNED", "").strip().lower() in _OFF


def as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_text(value: object) -> str:
    return value if isinstance(value, str) and "\0" not in value else ""


def as_key(stored: object) -> dict[str, Any]:
    """A part that could not be read is stored as null, or left out."""
    return {name: value for name, value in as_dict(stored).items() if value is not None}


def read(folder: str, name: str) -> dict[str, Any]:
    path = os.path.join(folder, name)
    if not os.path.isfile(path):
        return {}
    try:
        with open(path, "rb") as file:
            data = file.read()
        text = data.decode(json.detect_encoding(data), errors="replace")
        return as_dict(json.loads(text.replace("\ufeff", "").rstrip("\x1a")))  # as the tool reads it
    except (OSError, ValueError, RecursionError):
        return {}
