"""Finds `nvidia-smi` and reads what it prints."""

import os
import re
import shutil
from typing import Literal, NamedTuple

from .._plumbing.children import Finished
from .._plumbing.redaction import printable

Trouble = Literal[
    "mismatch",
    "not_loaded",
    "no_devices",
    "no_mig_instance",
    "permission",
    "blocked",
    "no_nvml",
    "hidden",
    "timeout",
    "crash",
    "error",
]

NO_MIG_DEVICES = "No MIG devices found"
# The last cell of a GPU's rows. A star marks a mode that is only pending, so the GPU is still in the other one.
_IN_MIG_MODE = r"\|\s+(?:Enabled|Disabled\*)\s+\|"
_BARE_UUID = r"[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4,12}){4}"  # a Jetson's

_COMPLAINTS: dict[str, Trouble] = {
    "version mismatch": "mismatch",
    "couldn't communicate": "not_loaded",
    "driver not loaded": "not_loaded",
    "no devices were found": "no_devices",
    NO_MIG_DEVICES.lower(): "no_mig_instance",
    "insufficient permissions": "permission",
    "blocked by the operating system": "blocked",
    "couldn't find libnvidia-ml": "no_nvml",
}


class Gpu(NamedTuple):
    name: str
    uuid: str | None = None
    capability: str | None = None


class Header(NamedTuple):
    driver: str | None = None
    cuda: str | None = None
    trouble: Trouble | None = None
    said: str = ""  # the first line of its complaint
    empty_mig_gpus: int = 0  # how many GPUs are in MIG mode, if none of them has an instance
    has_mig_instances: bool = False


def locate() -> str | None:
    if os.name == "nt":
        elsewhere = [
            os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32"),
            os.path.join(os.environ.get("PROGRAMFILES", r"C:\Program Files"), "NVIDIA Corporation", "NVSMI"),
        ]
    else:
        elsewhere = ["/usr/lib/wsl/lib", "/usr/local/nvidia/bin"]  # WSL, Kubernetes
    return shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=os.pathsep.join(elsewhere))


def memory_query(gpu: Gpu | None) -> list[str] | None:
    """The command that prints how many MiB of the GPU's memory are in use."""
    program = locate()
    if not (program and gpu and gpu.uuid):
        return None
    return [program, "--query-gpu=memory.used", "--format=csv,noheader,nounits", f"--id={gpu.uuid}"]


def read_header(run: Finished) -> Header:
    """A version counts whatever the exit code: a corrupt infoROM gives 14 with a good table."""
    text = run.text
    driver, cuda = _version(text, "KMD|Driver"), _version(text, "CUDA UMD|CUDA")
    if driver or cuda:
        has_instances = "MIG devices:" in text and NO_MIG_DEVICES not in text
        return Header(driver, cuda, empty_mig_gpus=_empty_mig_gpus(text), has_mig_instances=has_instances)
    if run.code is None:
        return Header(trouble="timeout")
    if run.code < 0 or run.code > 255:
        return Header(trouble="crash")
    known = (trouble for words, trouble in _COMPLAINTS.items() if words in text.lower())
    first_line = text.strip().partition("\n")[0].strip()
    return Header(trouble=next(known, "error"), said=printable(first_line)[:200])


def read_gpus(run: Finished) -> tuple[Gpu, ...]:
    """The rows of a `--query-gpu` answer. Errors share stdout with them, so each field is known by its shape."""
    gpus = []
    for line in run.text.splitlines():
        fields = [field.strip() for field in line.split(",")]
        fields = [re.sub(rf"^(?={_BARE_UUID}$)", "GPU-", field) for field in fields]
        uuid = _first(fields, r"GPU-[0-9A-Fa-f-]+")
        capability = _first(fields, r"\d{1,2}\.\d")
        name = _first(fields, r"(?!GPU-|N/A$)[^\W\d].*")
        if name and (uuid or capability) and not re.search(r"\bNPU\b", name):
            gpus.append(Gpu(printable(name)[:100], uuid, capability))
    return tuple(gpus)


def _empty_mig_gpus(table: str) -> int:
    if NO_MIG_DEVICES not in table:
        return 0
    return max(1, len(re.findall(_IN_MIG_MODE, table)))


def _version(text: str, labels: str) -> str | None:
    match = re.search(rf"\b(?:{labels}) Version[ \t]*:[ \t]*(\d{{1,4}}(?:\.\d{{1,4}})+)", text, re.I | re.A)
    return match[1] if match else None


def _first(fields: list[str], pattern: str) -> str | None:
    return next((field for field in fields if re.fullmatch(pattern, field)), None)
