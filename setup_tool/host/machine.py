"""Hints that tell a machine without a GPU from one whose GPU is out of reach."""

import os
from contextlib import suppress
from pathlib import Path

_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"


def in_container() -> bool:
    files, variables = ("/.dockerenv", "/run/.containerenv"), ("container", "KUBERNETES_SERVICE_HOST")
    return any(map(os.path.exists, files)) or any(map(os.environ.get, variables))


def has_nvidia_hardware() -> bool:
    """On Linux, a container sees these of its host even when it was given no GPU."""
    return _NVIDIA in _display_vendors() or os.path.exists("/proc/driver/nvidia/version")


def _display_vendors() -> set[str]:
    vendors = set()
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with suppress(OSError):
            if (device / "class").read_text().startswith(_DISPLAY_CLASS):
                vendors.add((device / "vendor").read_text().strip())
    return vendors


def expects_gpu() -> bool:
    """NVIDIA's container images set this variable."""
    return os.environ.get("NVIDIA_VISIBLE_DEVICES", "void") not in ("", "void", "none")
