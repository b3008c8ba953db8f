"""The cause and the fix for each way in which a driver can be missing or unwell."""

import os
from contextlib import suppress
from pathlib import Path

from .._plumbing.words import quoted
from ..messages import Reason
from .driver import Driver

TROUBLES = {  # the cause and the fix, by `Driver.trouble`
    "mismatch": ("The NVIDIA driver's kernel module and its libraries differ, as after an upgrade.", "Reboot."),
    "not_loaded": (
        "The NVIDIA driver is not running.",
        "Reboot. If need be, install the driver again for this kernel, and check Secure Boot.",
    ),
    "no_devices": ("The NVIDIA driver sees no GPU.", "Check that a GPU is attached to this machine, job or container."),
    "no_mig_instance": (
        "The GPU is in MIG mode and has no instance, so CUDA has no device to use.",
        "As root on the host, turn MIG off with `nvidia-smi -mig 0`, or create an instance: `nvidia-smi mig -cgi 0 -C`."
        " A container or a job must be given the instance, and not the whole GPU.",
    ),
    "permission": ("This user may not use the NVIDIA driver.", "Give it /dev/nvidia* (often the `video` group)."),
    "blocked": (
        "The operating system blocks access to the GPU.",
        "Under WSL, update Windows and its NVIDIA driver, install none inside Linux, and run `wsl --shutdown`. "
        "In a container, start it with --gpus all.",
    ),
    "no_nvml": (
        "The NVIDIA driver's libraries are missing.",
        "Install the driver's libraries; a container needs --gpus all.",
    ),
    "hidden": (
        "CUDA_VISIBLE_DEVICES hides every GPU.",
        "Unset CUDA_VISIBLE_DEVICES, or set it to a GPU that `nvidia-smi -L` lists.",
    ),
    "timeout": ("The NVIDIA driver did not answer in time.", "Try `nvidia-smi`; if it hangs too, reboot."),
    "crash": ("`nvidia-smi` crashed.", "Update the NVIDIA driver (under WSL, the Windows one)."),
    "error": ("The NVIDIA driver reported an error.", "See `nvidia-smi`. Restart a container that has lost its GPU."),
}
_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"


def driver_fault(driver: Driver) -> Reason | None:
    if driver.state == "absent":
        fix = "If this machine has an NVIDIA GPU, install its driver (in a container: start it with --gpus all)."
        return Reason("no_gpu", "No NVIDIA driver was found.", fix)
    if driver.trouble is None:
        return None
    if driver.unfound:
        return Reason("driver_unavailable", *off_the_path(driver.unfound))
    message, fix = TROUBLES[driver.trouble]
    quote = f' nvidia-smi says: "{driver.said}"' if driver.said else ""
    return Reason("driver_unavailable", message + quote, fix)


def off_the_path(file: str) -> tuple[str, str]:
    """The message and the fix for a library of the driver's that the loader does not find."""
    folder, name = os.path.split(file)
    message = f"The NVIDIA driver's {name} is in {folder}, which is not on the library path."
    variable, value = "LD_LIBRARY_PATH", folder
    if os.path.exists(os.path.join(folder, "libc.so.6")):  # it would replace the C library of a Python from Nix
        variable, value = "LD_PRELOAD", file
    command = f"export {variable}={quoted(value)}${{{variable}:+:${variable}}}"
    fix = f"Run `{command}`, then `imprint-setup`. Programs need it too: set it in your profile, service or image."
    return message, fix


def in_container() -> bool:
    files, variables = ("/.dockerenv", "/run/.containerenv"), ("container", "KUBERNETES_SERVICE_HOST")
    return any(map(os.path.exists, files)) or any(map(os.environ.get, variables))


def seems_to_have_a_gpu() -> bool:
    """With or without a driver. On Linux, a container sees its host's devices even when it was given no GPU."""
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with suppress(OSError):
            if (device / "class").read_text().startswith(_DISPLAY_CLASS) and _NVIDIA in (device / "vendor").read_text():
                return True
    is_nvidias_image = os.environ.get("NVIDIA_VISIBLE_DEVICES", "") not in ("", "void", "none")
    return is_nvidias_image or os.path.exists("/proc/driver/nvidia/version")
