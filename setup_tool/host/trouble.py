"""The cause and the fix for each way in which a driver can be missing or unwell."""

from .smi import Trouble

NO_DRIVER = (
    "No NVIDIA driver was found.",
    "If this machine has an NVIDIA GPU, install its driver (in a container: start it with --gpus all).",
)

TROUBLE: dict[Trouble, tuple[str, str]] = {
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
    "permission": (
        "This user may not use the NVIDIA driver.",
        "Give it access to /dev/nvidia* (often the `video` group).",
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
