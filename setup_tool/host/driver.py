"""Asks the NVIDIA driver what it supports and which GPUs a program would see."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Literal, NamedTuple

from .._plumbing.children import Child, ask
from .._plumbing.redaction import printable
from . import smi
from .smi import Gpu, Trouble

TIMEOUT = 15.0

_STUB_LIBRARY = 34  # the toolkit's link-time stand-in for the driver
_NO_DEVICE = 100
_INIT_ERRORS: dict[int | None, Trouble] = {None: "timeout", _NO_DEVICE: "no_devices", 803: "mismatch", 804: "mismatch"}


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
        self._program = smi.locate()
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
        from .driver_folders import copies_off_the_path  # which a healthy machine need not wait for

        copies = copies_off_the_path("libnvidia-ml.so.1", self._program)
        return copies[0] if copies else None

    def _query(self, fields: str) -> Child:
        command = [str(self._program), f"--query-gpu={fields}", "--format=csv,noheader"]
        return self.enter_context(Child(command, TIMEOUT))

    def _read_smi(self) -> tuple[smi.Header, tuple[Gpu, ...]]:
        if not self._smi:
            return smi.Header(trouble="error" if self._program else None), ()
        table, listing = self._smi
        with listing:
            header = smi.read_header(table.wait())
            if header.trouble:
                return header, ()
            rows = listing.wait()
        if rows.code and not smi.read_gpus(rows):  # old drivers don't know compute_cap
            with suppress(OSError):
                rows = self._query("uuid,name").wait()
        return header, smi.read_gpus(rows)

    def _start_library(self) -> Child:
        self._library = self._library or self.enter_context(ask(sys.executable, "driver", {}, TIMEOUT, flags=["-S"]))
        return self._library

    def _read_library(self) -> _Library:
        reply = self._start_library().wait().reply() or {"loaded": False}
        gpus = tuple(Gpu(printable(each["name"]), each["uuid"], each["capability"]) for each in reply.get("gpus", ()))
        return _Library(reply["loaded"], reply.get("cuda"), reply.get("status"), gpus)


def detect() -> Driver:
    return Probe().driver()


def _complete(header: smi.Header, gpus: tuple[Gpu, ...], ask_library: Callable[[], _Library]) -> Driver:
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
