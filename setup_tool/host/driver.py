"""Asks the NVIDIA driver what it supports and which GPUs a program would see: `nvidia-smi` first, then its library."""

import os
import re
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Literal, NamedTuple

from .._plumbing.children import Child, Finished, ask
from .._plumbing.redaction import printable
from .._plumbing.words import quoted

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
TIMEOUT = 15.0

_STUB_LIBRARY = 34  # the toolkit's link-time stand-in for the driver
_NO_DEVICE = 100
_INIT_ERRORS: dict[int | None, Trouble] = {None: "timeout", _NO_DEVICE: "no_devices", 803: "mismatch", 804: "mismatch"}
_KNOWN_FOLDERS = (
    "/run/opengl-driver/lib",  # NixOS
    "/usr/local/nvidia/lib64",  # Kubernetes
    "/usr/local/nvidia/lib",
    "/home/kubernetes/bin/nvidia/lib64",  # a GKE node
    "/var/lib/nvidia/lib64",  # Container-Optimized OS
    "/usr/lib/wsl/lib",
    "/.singularity.d/libs",  # Apptainer
    "/var/lib/snapd/lib/gl",
    "/usr/lib64/nvidia",
    "/usr/lib/nvidia",
    "/usr/lib/x86_64-linux-gnu/nvidia/current",  # Debian
    "/usr/lib/aarch64-linux-gnu/nvidia",  # Jetson
    "/usr/lib/aarch64-linux-gnu/tegra",
)
_BESIDE_SMI = (".", "../lib64", "../lib", "../lib/x86_64-linux-gnu", "../lib/aarch64-linux-gnu")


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


class Driver(NamedTuple):
    state: Literal["absent", "failing", "answering"]
    version: str | None = None
    cuda: str | None = None
    gpus: tuple[Gpu, ...] = ()  # the visible ones
    trouble: Trouble | None = None
    said: str = ""  # what nvidia-smi complained of
    unfound_library: str | None = None  # the file that nvidia-smi missed, if that is only off the library path
    is_mig: bool = False  # programs get a slice of the GPU

    @property
    def are_gpus_alike(self) -> bool:
        return len({gpu.name for gpu in self.gpus}) <= 1

    def selecting(self, gpu: Gpu | None) -> dict[str, str]:
        """The variables that make a child use `gpu`."""
        return {"CUDA_VISIBLE_DEVICES": gpu.uuid} if gpu and gpu.uuid and len(self.gpus) > 1 else {}


class _Library(NamedTuple):
    loaded: bool
    cuda: str | None = None
    status: int | None = None
    gpus: tuple[Gpu, ...] = ()


class Probe(ExitStack):
    """One look at the driver. Asking is slow, so it can be started early. Leaving the `with` block ends it."""

    answer: Driver | None = None
    _program: str | None = None
    _smi: tuple[Child, Child] | None = None
    _library: Child | None = None

    def start(self) -> None:
        if self._smi or self._library:
            return
        self._program = locate()
        if self._program:
            with suppress(OSError):
                table = self.enter_context(Child([self._program], TIMEOUT, with_stderr=True))
                self._smi = table, self._query("uuid,name,compute_cap")
        if not self._smi:
            self._start_library()

    def driver(self) -> Driver:
        if self.answer is None:
            with self:
                self.start()
                self.answer = _complete(*self._read_smi(), self._read_library)
            if self.answer.trouble == "no_nvml":
                self.answer = self.answer._replace(unfound_library=self._find_nvml())
        return self.answer

    def _find_nvml(self) -> str | None:

        copies = copies_off_the_path("libnvidia-ml.so.1", self._program)
        return copies[0] if copies else None

    def _query(self, fields: str) -> Child:
        command = [str(self._program), f"--query-gpu={fields}", "--format=csv,noheader"]
        return self.enter_context(Child(command, TIMEOUT))

    def _read_smi(self) -> tuple[Header, tuple[Gpu, ...]]:
        if not self._smi:
            return Header(trouble="error" if self._program else None), ()
        table, listing = self._smi
        with listing:
            header = read_header(table.wait())
            if header.trouble:
                return header, ()
            rows = listing.wait()
        if rows.code and not read_gpus(rows):  # old drivers don't know compute_cap
            with suppress(OSError):
                rows = self._query("uuid,name").wait()
        return header, read_gpus(rows)

    def _start_library(self) -> Child:
        if self._library is None:
            self._library = self.enter_context(ask(sys.executable, "drivers.nvidia_driver", {}, TIMEOUT, flags=["-S"]))
        return self._library

    def _read_library(self) -> _Library:
        reply = self._start_library().wait().reply() or {"loaded": False}
        gpus = tuple(Gpu(printable(each["name"]), each["uuid"], each["capability"]) for each in reply.get("gpus", ()))
        return _Library(reply["loaded"], reply.get("cuda"), reply.get("status"), gpus)


def detect() -> Driver:
    return Probe().driver()


def _complete(header: Header, gpus: tuple[Gpu, ...], ask_library: Callable[[], _Library]) -> Driver:
    """What nvidia-smi said, with the driver library's answer where it gave none, and less the hidden GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if header.empty_mig_gpus and header.empty_mig_gpus >= len(gpus):
        return Driver("failing", header.driver, header.cuda, trouble="no_mig_instance")
    if not header.cuda:
        library = ask_library()
        if library.status == 0 and library.gpus:
            return Driver("answering", header.driver, library.cuda, library.gpus)
        if not header.driver:
            if not header.trouble and (not library.loaded or library.status == _STUB_LIBRARY):
                return Driver("absent")
            trouble = header.trouble or _INIT_ERRORS.get(library.status, "error")
            hidden = visible is not None and library.status == _NO_DEVICE and not header.trouble
            return Driver("failing", cuda=library.cuda, trouble="hidden" if hidden else trouble, said=header.said)
        header = header._replace(cuda=library.cuda)
    if visible is not None:
        selected = _select(gpus, visible, ask_library)
        if selected is None:
            return Driver("failing", header.driver, header.cuda, trouble="hidden")
        gpus = selected
    if header.empty_mig_gpus:  # whether CUDA sees the other GPUs depends on the driver, so only its library can tell
        library = ask_library()
        if library.status == _NO_DEVICE:
            return Driver("failing", header.driver, header.cuda, trouble="no_mig_instance")
        gpus = library.gpus or gpus
    is_mig = (visible or "").startswith("MIG-") or (header.has_mig_instances and len(gpus) == 1)
    return Driver("answering", header.driver, header.cuda, gpus, is_mig=is_mig)


def _select(gpus: tuple[Gpu, ...], visible: str, ask_library: Callable[[], _Library]) -> tuple[Gpu, ...] | None:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves, or None if it hides them all. nvidia-smi ignores it."""
    entries = [entry.strip() for entry in visible.split(",")]
    mixed = len({gpu.name for gpu in gpus}) > 1
    if entries[0].startswith("MIG-"):  # a slice, and only the library knows of which GPU; else the test decides
        return ask_library().gpus[:1] if mixed else gpus[:1]
    if not gpus and (entries[0].isdecimal() or "GPU-" in entries[0]):
        return ()  # we cannot tell which one it means, so the child inherits the variable
    in_smi_order = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if mixed and entries[0].isdecimal() and not in_smi_order and (ordered := ask_library().gpus):
        return ordered  # a number counts in CUDA's order, which only the library knows
    chosen: list[Gpu] = []
    for entry in entries:
        if entry.isdecimal():
            matches = list(gpus[int(entry) : int(entry) + 1])
        else:
            matches = [gpu for gpu in gpus if entry.startswith("GPU-") and (gpu.uuid or "").startswith(entry)]
        if len(matches) != 1:  # CUDA stops at the first entry that names no GPU
            break
        chosen += matches
    return tuple(chosen) or None


def copies_off_the_path(library: str, smi_program: str | None) -> list[str]:
    """The files of this name that LD_LIBRARY_PATH does not lead to. Those beside `nvidia-smi` come first.

    A CUDA toolkit's folders are left out: its `stubs` and `compat` are not the driver's.
    """
    if os.name == "nt":
        return []
    folders = []
    if smi_program:
        for program in (os.path.realpath(smi_program), os.path.abspath(smi_program)):
            for relative in _BESIDE_SMI:
                folders.append(os.path.normpath(os.path.join(os.path.dirname(program), relative)))
    folders += _KNOWN_FOLDERS

    searched = [os.path.realpath(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry]
    copies = []
    for folder in dict.fromkeys(folders):
        path = os.path.join(folder, library)
        if os.path.isfile(path) and os.path.realpath(folder) not in searched:
            copies.append(path)
    return copies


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
