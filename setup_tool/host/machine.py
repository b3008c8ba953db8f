"""Hints that tell a machine without a GPU from one whose GPU is out of reach."""

import os
from contextlib import suppress
from pathlib import Path

_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


def in_container() -> bool:
    files, variables = ("/.dockerenv", "/run/.containerenv"), ("container", "KUBERNETES_SERVICE_HOST")
    return any(map(os.path.exists, files)) or any(map(os.environ.get, variables))


def has_nvidia_hardware() -> bool:
    """On Linux, a container sees these of its host even when it was given no GPU."""
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA_VENDOR) and kind.startswith(_DISPLAY_CLASS):
                return True
    return os.path.exists("/proc/driver/nvidia/version")


def expects_gpu() -> bool:
    """NVIDIA's container images set this variable."""
    return os.environ.get("NVIDIA_VISIBLE_DEVICES", "void") not in ("", "void", "none")
