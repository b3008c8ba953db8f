"""The cause and the fix for each way in which a driver can be missing or unwell."""

import os
from contextlib import suppress
from pathlib import Path

from ..messages import Reason
from .driver import Driver, Trouble, off_the_path

_NO_DRIVER = (
    "No NVIDIA driver was found.",
    "If this machine has an NVIDIA GPU, install its driver (in a container: start it with --gpus all).",
)

NO_MIG_INSTANCE = (
    "The GPU is in MIG mode and has no instance, so CUDA has no device to use.",
    "As root on the host, turn MIG off with `nvidia-smi -mig 0`, or create an instance: `nvidia-smi mig -cgi 0 -C`. "
    "A container or a job must be given the instance, and not the whole GPU.",
)

_TROUBLE: dict[Trouble, tuple[str, str]] = {
    "mismatch": (
        "The NVIDIA driver's kernel module and its libraries are different versions, as after an upgrade.",
        "Reboot.",
    ),
    "not_loaded": (
        "The NVIDIA driver is installed but not running.",
        "Reboot; if that does not help, install the driver again for this kernel, and check Secure Boot.",
    ),
    "no_devices": (
        "The NVIDIA driver sees no GPU.",
        "Check that the GPU is attached to this machine, job or container.",
    ),
    "no_mig_instance": NO_MIG_INSTANCE,
    "permission": (
        "This user may not use the NVIDIA driver.",
        "Give it access to /dev/nvidia* (often the `video` group).",
    ),
    "blocked": (
        "The operating system blocks access to the GPU.",
        "Under WSL, update Windows and its NVIDIA driver, install none inside Linux, and run `wsl --shutdown`. "
        "In a container, start it with --gpus all.",
    ),
    "no_nvml": (
        "The NVIDIA driver's libraries are missing.",
        "Install the driver's libraries (libnvidia-ml.so.1) and run `ldconfig`; a container needs --gpus all.",
    ),
    "hidden": (
        "CUDA_VISIBLE_DEVICES hides every GPU.",
        "Unset CUDA_VISIBLE_DEVICES, or set it to a GPU that `nvidia-smi -L` lists.",
    ),
    "timeout": ("The NVIDIA driver did not answer in time.", "Try `nvidia-smi`; if it hangs too, reboot."),
    "crash": ("`nvidia-smi` crashed.", "Update the NVIDIA driver (under WSL, the Windows one)."),
    "error": (
        "The NVIDIA driver reported an error.",
        "Run `nvidia-smi` to see it. A container that has lost its GPU needs a restart.",
    ),
}
_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"


def driver_fault(driver: Driver) -> Reason | None:
    if driver.state == "absent":
        return Reason("no_gpu", *_NO_DRIVER)
    if driver.trouble is None:
        return None
    if driver.unfound_library:
        return Reason("driver_unavailable", *off_the_path(driver.unfound_library))
    message, fix = _TROUBLE[driver.trouble]
    quote = f' nvidia-smi says: "{driver.said}"' if driver.said else ""
    return Reason("driver_unavailable", message + quote, fix)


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
