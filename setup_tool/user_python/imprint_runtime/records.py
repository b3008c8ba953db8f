"""Reads what imprint-setup stored. Whatever a file holds, the program must not fail for it."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

SITE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))  # above imprint_runtime/release_…
TUNED_FILE = "tuned.json"
SHARED_FILE = "imprint-tuned.json"  # a project's. Programs go by the copy that a run has made of it
SHARED_FOLDER = "shared-v1"
RECORDING_VARIABLE = "IMPRINT_RECORDING"  # the recording's folder, while the program runs under `tune`
REQUIRE_TUNED = "IMPRINT_REQUIRE_TUNED"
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


def has_settings() -> bool:
    """Whether anything has been tuned for this program, on any machine."""
    return bool(folder_of_settings() or (not is_tuning_off() and shared_folder(HOME, data_folder(HOME))))


def shared_folders(home: str, data: str) -> list[str]:
    """Where a run puts the project's settings and their rewritten copies. The first with a `tuned.json` counts.

    That of the data folder is for a read-only environment.
    """
    in_home = os.path.join(home, SHARED_FOLDER)
    return [in_home] if data == home else [os.path.join(data, f"{SHARED_FOLDER}-{name_of(home)}"), in_home]


def shared_folder(home: str, data: str) -> str | None:
    return next((each for each in shared_folders(home, data) if os.path.isfile(os.path.join(each, TUNED_FILE))), None)


def name_of(home: str) -> str:
    """Sixteen hex digits that stand for an environment. `hashlib` would take too long to import."""
    number = int.from_bytes(os.fsencode(os.path.normcase(os.path.realpath(home))), "big")
    return f"{number % (2**64 - 59):016x}"  # which is a prime


def is_under_tune() -> bool:
    return bool(os.environ.get(RECORDING_VARIABLE))


def is_tuning_required() -> bool:
    return is_on(REQUIRE_TUNED) and not is_under_tune()


def tuner() -> dict[str, Any]:
    """How to start the tuner, if programs are to tune themselves. A read-only environment cannot forget that."""
    remembered = as_dict(read(HOME, "environment.json").get("tuner"))
    if not remembered or is_under_tune() or read(data_folder(HOME), "profile.json").get("tune") == "off":
        return {}
    return remembered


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
