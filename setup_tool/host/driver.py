"""Asks the drivers what they support and which GPUs a program would see. For NVIDIA's, `nvidia-smi` comes first."""

import os
import re
import shutil
import sys
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Literal, NamedTuple

from .._plumbing.children import Child, Finished, ask
from .._plumbing.redaction import printable

ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"  # the WebGPU plugin's own variable
NO_MIG_DEVICES = "No MIG devices found"
# The last cell of a GPU's rows. A star marks a mode that is only pending, so the GPU is still in the other one.
_IN_MIG_MODE = r"\|\s+(?:Enabled|Disabled\*)\s+\|"
_BARE_UUID = r"[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4,12}){4}"  # a Jetson's

_COMPLAINTS = {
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
_INIT_ERRORS: dict[int | None, str] = {None: "timeout", _NO_DEVICE: "no_devices", 803: "mismatch", 804: "mismatch"}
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
    trouble: str | None = None  # a key of `driver_faults.TROUBLES`
    said: str = ""  # the first line of its complaint
    empty_mig_gpus: int = 0  # how many GPUs are in MIG mode, if none of them has an instance
    has_mig_instances: bool = False


def locate() -> str | None:
    elsewhere = "/usr/lib/wsl/lib:/usr/local/nvidia/bin"  # WSL, Kubernetes
    if os.name == "nt":
        elsewhere = os.path.expandvars(r"%SYSTEMROOT%\System32;%PROGRAMFILES%\NVIDIA Corporation\NVSMI")
    return shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=elsewhere)


def _query(fields: str) -> list[str]:
    return [locate() or "nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]


def memory_query(gpu: Gpu | None) -> list[str] | None:
    """The command that prints how many MiB of the GPU's memory are in use."""
    return [*_query("memory.used"), f"--id={gpu.uuid}"] if gpu and gpu.uuid and locate() else None


def gpu_load() -> int:
    """Of the busiest GPU, in percent. 0 if that is not known."""
    try:
        run = Child(_query("utilization.gpu"), timeout=10).wait()
    except OSError:
        return 0
    return max((int(line) for line in map(str.strip, run.text.splitlines()) if line.isdecimal()), default=0)


def read_header(run: Finished) -> Header:
    """A version counts whatever the exit code: a corrupt infoROM gives 14 with a good table."""
    text = run.text
    driver, cuda = _version(text, "KMD|Driver"), _version(text, "CUDA UMD|CUDA")
    if driver or cuda:
        if NO_MIG_DEVICES in text:
            return Header(driver, cuda, empty_mig_gpus=max(1, len(re.findall(_IN_MIG_MODE, text))))
        return Header(driver, cuda, has_mig_instances="MIG devices:" in text)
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
        fields = [re.sub(rf"^(?={_BARE_UUID}$)", "GPU-", field.strip()) for field in line.split(",")]
        uuid = _first(fields, r"GPU-[0-9A-Fa-f-]+")
        capability = _first(fields, r"\d{1,2}\.\d")
        name = _first(fields, r"(?!GPU-|N/A$)[^\W\d].*")
        if name and (uuid or capability) and not re.search(r"\bNPU\b", name):
            gpus.append(Gpu(printable(name)[:100], uuid, capability))
    return tuple(gpus)


def _version(text: str, labels: str) -> str | None:
    match = re.search(rf"\b(?:{labels}) Version[ \t]*:[ \t]*(\d{{1,4}}(?:\.\d{{1,4}})+)", text, re.I | re.A)
    return match[1] if match else None


def _first(fields: list[str], pattern: str) -> str | None:
    return next(filter(re.compile(pattern).fullmatch, fields), None)


class Driver(NamedTuple):
    state: Literal["absent", "failing", "answering"]
    version: str | None = None
    cuda: str | None = None
    gpus: tuple[Gpu, ...] = ()  # the visible ones
    trouble: str | None = None  # a key of `driver_faults.TROUBLES`
    said: str = ""  # what nvidia-smi complained of
    unfound: str | None = None  # the file that nvidia-smi missed, if that is only off the library path
    is_mig: bool = False  # programs get a slice of the GPU

    @property
    def are_gpus_alike(self) -> bool:
        return len({gpu.name for gpu in self.gpus}) <= 1

    def selecting(self, gpu: Gpu | None) -> dict[str, str]:
        """The variables that make a child use `gpu`."""
        return {"CUDA_VISIBLE_DEVICES": gpu.uuid} if gpu and gpu.uuid and len(self.gpus) > 1 else {}


class Library(NamedTuple):
    """What the driver's library says. `status` is that of cuInit(), or None if it crashed or hung there."""

    loaded: bool = False
    cuda: str | None = None
    status: int | None = None
    gpus: tuple[Gpu, ...] = ()


Probe = Callable[[], Driver]  # `detect`, or what remembers its answer


def detect() -> Driver:
    return conclude(*_ask_smi(), cache(_ask_library))


def _ask_smi() -> tuple[Header, tuple[Gpu, ...]]:
    """It is slow, so its table and its list of GPUs are asked for side by side."""
    program, query = locate(), _query("uuid,name,compute_cap")
    if not program:
        return Header(), ()
    try:
        with Child([program], TIMEOUT, with_stderr=True) as table, Child(query, TIMEOUT) as listing:
            header = read_header(table.wait())
            if header.trouble:
                return header, ()
            rows = listing.wait()
        if rows.code and not read_gpus(rows):  # old drivers don't know compute_cap
            rows = Child(_query("uuid,name"), TIMEOUT).wait()
    except OSError:
        return Header(trouble="error"), ()
    return header, read_gpus(rows)


def _ask_library() -> Library:
    reply = ask(sys.executable, "drivers.nvidia_driver", {}, TIMEOUT, flags=["-S"]).wait().reply() or {}
    gpus = tuple(Gpu(printable(each["name"]), each["uuid"], each["capability"]) for each in reply.pop("gpus", ()))
    return Library(**reply, gpus=gpus)


def conclude(header: Header, gpus: tuple[Gpu, ...], ask_library: Callable[[], Library]) -> Driver:
    """What nvidia-smi said, with the driver library's answer where it gave none, and less the hidden GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if header.empty_mig_gpus and header.empty_mig_gpus >= len(gpus):
        return Driver("failing", header.driver, header.cuda, trouble="no_mig_instance")
    if not header.cuda:
        library = ask_library()
        if library.status == 0 and library.gpus:
            return Driver("answering", header.driver, library.cuda, library.gpus)
        if header.trouble:
            unfound = None
            if header.trouble == "no_nvml":
                unfound = next(iter(copies_off_the_path("libnvidia-ml.so.1")), None)
            return Driver("failing", cuda=library.cuda, trouble=header.trouble, said=header.said, unfound=unfound)
        if not header.driver:  # there is no nvidia-smi
            if not library.loaded or library.status == _STUB_LIBRARY:
                return Driver("absent")
            if library.status == _NO_DEVICE and visible is not None:
                return Driver("failing", cuda=library.cuda, trouble="hidden")
            return Driver("failing", cuda=library.cuda, trouble=_INIT_ERRORS.get(library.status, "error"))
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


def _select(gpus: tuple[Gpu, ...], visible: str, ask_library: Callable[[], Library]) -> tuple[Gpu, ...] | None:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves, or None if it hides them all. nvidia-smi ignores it."""
    entries = [entry.strip() for entry in visible.split(",")]
    mixed = len({gpu.name for gpu in gpus}) > 1
    if entries[0].startswith("MIG-"):  # a slice, and only the library knows of which GPU; else the test decides
        return ask_library().gpus[:1] if mixed else gpus[:1]
    if not gpus and (entries[0].isdecimal() or "GPU-" in entries[0]):
        return ()  # we cannot tell which one it means, so the child inherits the variable
    in_smi_order = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if mixed and entries[0].isdecimal() and not in_smi_order and ask_library().gpus:
        return ask_library().gpus  # a number counts in CUDA's order, which only the library knows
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


def copies_off_the_path(library: str) -> list[str]:
    """The files of this name that LD_LIBRARY_PATH does not lead to. Those beside `nvidia-smi` come first.

    A CUDA toolkit's folders are left out: its `stubs` and `compat` are not the driver's.
    """
    folders, smi = [], locate()
    if smi:
        for program, relative in product([os.path.realpath(smi), os.path.abspath(smi)], _BESIDE_SMI):
            folders.append(os.path.normpath(os.path.join(os.path.dirname(program), relative)))
    searched = set(map(os.path.realpath, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))))
    copies = []
    for folder in dict.fromkeys([*folders, *_KNOWN_FOLDERS]):
        path = os.path.join(folder, library)
        if os.path.isfile(path) and os.path.realpath(folder) not in searched:
            copies.append(path)
    return copies


class Adapter(NamedTuple):
    name: str
    driver: str
    software: bool


class Graphics(NamedTuple):
    """The adapters of any vendor, for a provider that runs on Vulkan, Direct3D 12 or Metal."""

    has_loader: bool = True  # on Linux, Vulkan's
    adapters: tuple[Adapter, ...] = ()
    software_allowed: bool = False

    @property
    def adapter(self) -> Adapter | None:
        """The adapter that a provider is expected to take."""
        usable = [each for each in self.adapters if self.software_allowed or not each.software]
        return min(usable, key=lambda each: each.software, default=None)


def detect_graphics() -> Graphics:
    reply = ask(sys.executable, "drivers.graphics_adapters", {}, TIMEOUT, flags=["-S"]).wait().reply()
    if reply is None:
        return Graphics()
    adapters = tuple(Adapter(printable(each["name"]), each["driver"], each["software"]) for each in reply["adapters"])
    return Graphics(reply["loader"], adapters, os.environ.get(ALLOW_SOFTWARE) == "1")
