"""Names the cause of a failed smoke test, and says whether it is temporary."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from .._plumbing.children import ask
from .._plumbing.redaction import anonymous
from ..environment.interpreter import Interpreter
from ..host.driver import NO_MIG_DEVICES, copies_off_the_path, detect
from ..host.driver_faults import TROUBLES, driver_fault, off_the_path
from ..messages import Reason
from ..providers import provider_named

_LIBCUDA = "libcuda.so.1"
# Libraries that no wheel brings, and how to get each.
SYSTEM_LIBRARIES = {
    _LIBCUDA: "Install the NVIDIA driver with its CUDA library (`libnvidia-compute`, `libcuda1` or "
    "`nvidia-driver-cuda-libs`). Start a container with --gpus all and NVIDIA_DRIVER_CAPABILITIES=compute,utility.",
    "libz.so.1": "Install the system's zlib (`apt install zlib1g`, `dnf install zlib`).",
    "nvcuda.dll": "Install the NVIDIA driver.",
    **dict.fromkeys(
        ["vcruntime140.dll", "vcruntime140_1.dll", "msvcp140.dll", "msvcp140_1.dll"],
        "Install the latest Microsoft Visual C++ Redistributable.",
    ),
}
DRIVER_LIBRARIES = (_LIBCUDA, "nvcuda.dll")
SYSTEM_LIBRARIES_HERE = [name for name in SYSTEM_LIBRARIES if name.endswith(".dll") == (os.name == "nt")]
REPAIR_AND_RETRY = "Run `imprint-setup --repair --retry-gpu`."

_OUT_OF_MEMORY = re.compile("failed to map segment|[Cc]annot allocate memory|MemoryError")
_NEARLY_FULL = 200e6  # with less, cuBLAS and cuDNN fail to start and say only "internal error"
_FOR_NUMPY_1 = re.compile(r"_ARRAY_API not found|compiled using NumPy 1|numpy\.core\.(multiarray|_multiarray_umath)")
_STAGES = {
    "start": "starting Python",
    "import": "importing onnxruntime",
    "cpu": "the check on CPU",
    "preload": "loading the GPU's libraries",
    "mul": "the Mul check",
    "matmul": "the MatMul check",
    "conv": "the Conv check",
    "pool": "the AveragePool check",
}
_LIBRARY = r"[\w.+-]+\.(?:so(?:\.\d+)*|dll)"
_UNLOADABLE = re.compile(
    rf"({_LIBRARY}): (?:cannot open shared|file too short|invalid ELF|version |undefined symbol|cannot read)"
    rf"|(?:Failed to load|dlopen failed for|LoadLibrary failed for|depends on) \"?({_LIBRARY})"
)
# A kill from outside: SIGHUP, SIGINT, SIGKILL and SIGTERM; on Windows, taskkill, psutil and Ctrl-C.
_KILLED = (-1, -2, -9, -15, 0xC000013A)
_KILLED_ON_WINDOWS = (1, 15)


@dataclass(frozen=True)
class Report:
    """The last reply of `user_python/smoke.py`."""

    provider: str = ""
    finished: bool = False
    stage: str = "start"  # the last step or check that was begun
    checks: dict[str, str] = field(default_factory=dict)  # passed, wrong, failed or skipped
    wrong: dict[str, str] = field(default_factory=dict)  # what came out instead
    error: str = ""
    preload: str = ""  # what preload_dlls() printed
    load_errors: dict[str, str] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)
    chosen: list[str] = field(default_factory=list)  # the files of the libraries that it is meant to load
    foreign: list[str] = field(default_factory=list)  # other copies of them that the loader can take
    providers: list[str] | None = None
    free_memory: int | None = None
    package: str | None = None
    version: str = ""  # of onnxruntime


@dataclass(frozen=True)
class Cause(Reason):
    fix: str
    lasting: bool = True  # otherwise it clears with no change to the verdict's key, so it is no verdict
    blamed: str | None = None  # a system library

    @property
    def is_unexplained(self) -> bool:
        """Whether it takes a second failure to show that it lasts."""
        return self.code in ("smoke_error", "smoke_crashed")


_FULL = Cause("gpu_memory_full", "The GPU is out of memory.", "Free some: `nvidia-smi` shows who has it.", False)
# By CUDA's error numbers, and by the names that some messages give instead.
_CUDA_ERRORS = {
    ("2", "cudaErrorMemoryAllocation|ALLOC(ATION)?_FAILED|Failed to allocate memory|bad_alloc"): _FULL,
    ("46", "cudaErrorDevicesUnavailable"): Cause("gpu_busy", "Another process has the GPU.", "Wait for it.", False),
    ("999", "cudaErrorUnknown"): Cause("driver_confused", "CUDA is confused, as after a suspend.", "Reboot.", False),
    ("214", "cudaErrorECCUncorrectable"): Cause("gpu_memory_error", "The GPU had an ECC error.", "Reboot.", False),
    ("3|100", "cudaErrorInitializationError|cudaErrorNoDevice"): Cause(
        "gpu_not_visible",
        "CUDA sees no GPU.",
        "Check CUDA_VISIBLE_DEVICES against `nvidia-smi -L`, and that this user or container may use /dev/nvidia*.",
        False,
    ),
    ("802", "cudaErrorSystemNotReady"): Cause(
        "fabric_manager", "The GPUs' fabric is not ready.", "Start nvidia-fabricmanager.", False
    ),
    ("803|804", "cudaErrorSystemDriverMismatch|cudaErrorCompatNotSupportedOnDevice"): Cause(
        "driver_mismatch", "The driver's library is another version.", "Reboot, and do without cuda-compat.", False
    ),
    ("304", "cudaErrorOperatingSystem"): Cause(
        "system_refused", "The system refused a call of CUDA's.", "Loosen seccomp, or the container's limits.", False
    ),
    ("500", "cudaErrorSymbolNotFound"): Cause(
        "container_toolkit_too_old", "A part of the driver is missing.", "Update NVIDIA's Container Toolkit.", False
    ),
    ("702", "cudaErrorLaunchTimeout"): Cause(
        "gpu_watchdog", "The display's watchdog stopped the GPU's work.", "Run again when it is idle.", False
    ),
    ("801", "cudaErrorNotSupported"): Cause(
        "gpu_not_licensed", "This GPU does not allow CUDA.", "Check a virtual GPU's licence: `nvidia-smi -q`.", False
    ),
    ("805", "cudaErrorMpsConnectionFailed"): Cause(
        "mps_unreachable", "CUDA cannot reach its MPS daemon.", "Start it, or unset CUDA_MPS_*.", False
    ),
    ("35|222", "cudaErrorInsufficientDriver|cudaErrorUnsupportedPtxVersion"): Cause(
        "driver_too_old", "The NVIDIA driver is too old for this build's CUDA.", "Update the driver."
    ),
    ("209", "cudaErrorNoKernelImageForDevice|no kernel image"): Cause(
        "no_kernel", "This build of ONNX Runtime has no kernels for this GPU.", "`--fallback all` tries other builds."
    ),
}


def defective_operators(checks: Mapping[str, str]) -> set[str]:
    """The operators whose checks did not pass, and that spoil only the models that have them."""
    for name, result in checks.items():
        if name.startswith("pool") and result in ("wrong", "failed"):
            return {"AveragePool"}
    return set()


def name_cause(report: Report, exit_code: int | None, *, windows: bool, memory_limited: bool = False) -> Cause | None:
    """None if the test passed. `exit_code` is None if its time ran out."""
    stage = _STAGES.get(report.stage.partition("_")[0], report.stage)
    if report.error:
        cause = _from_error(report, stage)
    elif not report.finished:
        cause = _from_exit(exit_code, stage, windows)
    elif report.stage in report.wrong and not report.stage.startswith("pool"):
        message = f"ONNX Runtime returned wrong numbers in {stage}: {report.wrong[report.stage]}."
        return Cause("wrong_results", message, REPAIR_AND_RETRY)
    else:
        return None
    said = " ".join([report.error, report.preload, *report.load_errors.values()])
    could_be_the_limit = cause.is_unexplained or cause.code in ("import_failed", "gpu_memory_full")
    if (report.error and _OUT_OF_MEMORY.search(said)) or (memory_limited and could_be_the_limit):
        message = "The smoke test failed under a limit on its memory. CUDA reserves far more than it uses."
        return Cause("memory_limit", message, "Lift the limit (`ulimit -v unlimited`).", False)
    return cause


def _from_exit(code: int | None, stage: str, windows: bool) -> Cause:
    if code is None:
        fix = "Check the GPU with `nvidia-smi`, or allow more time with --smoke-timeout."
        return Cause("smoke_timeout", f"The smoke test hung during {stage}.", fix, False)
    if code in _KILLED or (windows and code in _KILLED_ON_WINDOWS):
        fix = "Check whether the machine ran out of memory."
        return Cause("smoke_killed", f"The smoke test was killed during {stage}.", fix, False)
    how = f"signal {-code}" if code < 0 else f"exit code {code:#x}"
    return Cause("smoke_crashed", f"ONNX Runtime crashed ({how}) during {stage}.", REPAIR_AND_RETRY)


def _from_error(report: Report, stage: str) -> Cause:
    """The first rule that fits wins."""
    error, provider = report.error, provider_named(report.provider)
    for driver in DRIVER_LIBRARIES:  # some builds load without it, and then call the driver too old or unsupported
        if driver in report.load_errors and re.search("CUDA failure (35|801):", error):
            return missing_libraries([driver])
    if NO_MIG_DEVICES in error:
        return Cause("no_mig_instance", *TROUBLES["no_mig_instance"], lasting=False)
    cause = cuda_cause(error)
    if cause:
        return cause
    if _FOR_NUMPY_1.search(error):
        fix = "Upgrade ONNX Runtime to 1.19 or later (`imprint-setup --replace`), or install `numpy<2`."
        return Cause("numpy_too_new", "This ONNX Runtime was built for numpy 1, and the environment has numpy 2.", fix)
    if report.free_memory is not None and report.free_memory < _NEARLY_FULL:
        return _FULL
    if report.providers is not None and "CUDAExecutionProvider" not in report.providers:
        return Cause("not_gpu_build", "The onnxruntime that gets imported has no CUDA provider.", REPAIR_AND_RETRY)
    not_loaded = _not_loaded(report)
    if not_loaded:
        return missing_libraries(not_loaded)
    if provider and provider.gate == "graphics-adapter" and re.search("fallback to CPU EP|adapter", error, re.I):
        message = f"{provider.title} found no GPU that it can use."
        return Cause("no_adapter", message, "Install or update the GPU's driver.", lasting=False)
    if report.stage == "import":
        fix = "Run `imprint-setup --repair`. An old glibc or Visual C++ runtime can cause this too."
        return Cause("import_failed", f"onnxruntime cannot be imported: {essence(error)}.", fix)
    return Cause("smoke_error", f"ONNX Runtime failed during {stage}: {essence(error)}.", REPAIR_AND_RETRY)


def cuda_cause(error: str) -> Cause | None:
    for (numbers, names), cause in _CUDA_ERRORS.items():
        if re.search(f"CUDA failure ({numbers}):|{names}", error):
            return cause
    return None


def _not_loaded(report: Report) -> list[str]:
    texts, tried = [report.preload, report.error], []
    for name, error in report.load_errors.items():
        if name not in SYSTEM_LIBRARIES:
            texts.append(error)
        elif name.endswith(".dll") and not (name in DRIVER_LIBRARIES and report.stage in ("import", "cpu")):
            tried.append(name)  # the Windows loader does not say which dependency it missed, so each was tried
    named = [one or other for one, other in _UNLOADABLE.findall("\n".join(texts))]
    return list(dict.fromkeys(named + tried))


def missing_libraries(names: Sequence[str]) -> Cause:
    message = f"{', '.join(names)} could not be loaded."
    for name in names:
        if name in SYSTEM_LIBRARIES:
            return Cause("system_library_missing", message, SYSTEM_LIBRARIES[name], blamed=name)
    return Cause("library_missing", message, "Run `imprint-setup`: it installs the libraries that the GPU needs.")


def essence(error: str) -> str:
    """An error of ONNX Runtime's without its C++ signatures, its source paths and the host's name."""
    failure = re.search(r"\b(CU[A-Z]*|CUDNN_FE) failure[^;\n]*", error)
    text = failure[0] if failure else re.sub(r"(\w+: )?\[ONNXRuntimeError\] : \d+ : \w+ : ", "", error)
    text = re.sub(r"Non-zero status code returned while running (\S+) node\..*?Status Message:", r"\1:", text)
    text = re.sub(r"\S+\.(cc|h|cu|cpp):\d+ .*?\)( const)? ", "", text)
    text = " ".join(re.sub(r"\x1b\[[\d;]*m|[\x00-\x1f]", " ", anonymous(text)).split()).rstrip(".")
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-195:]}"


def with_the_drivers_cause(failure: Cause, python: Interpreter) -> Cause:
    """The profile `gpu` and `doctor` test even where the driver can tell why CUDA does not start."""
    if failure.blamed == _LIBCUDA:
        return libcuda_off_the_path(python) or failure
    if failure.code == "gpu_not_visible":
        fault = driver_fault(detect())
        if fault and fault.code == "driver_unavailable":
            return replace(failure, message=fault.message, fix=fault.fix or failure.fix)
    return failure


def libcuda_off_the_path(python: Interpreter) -> Cause | None:
    """The cause, if this Python loads the driver's library by its full path and not by its name."""
    copies = copies_off_the_path(_LIBCUDA)
    if copies and unloadable(python, [_LIBCUDA]):
        for file in copies:
            if not unloadable(python, [file]):  # as a 32-bit one is
                return Cause("system_library_missing", *off_the_path(file), blamed=_LIBCUDA)
    return None


def unloadable(python: Interpreter, names: Sequence[str]) -> list[str]:
    """Which of these system libraries the target cannot load."""
    child = ask(python.executable, "drivers.unloadable", {"names": names}, timeout=30, flags=["-S", "-B"])
    errors = child.wait().reply()
    return list(names if errors is None else errors)
