"""Names the cause of a failed smoke test, and says whether it is temporary."""

import os
import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from .._plumbing.children import ask
from .._plumbing.redaction import anonymous
from ..environment.interpreter import Interpreter
from ..host import driver as smi
from ..host.driver import NO_MIG_DEVICES, copies_off_the_path, detect, off_the_path
from ..host.driver_faults import NO_MIG_INSTANCE, driver_fault
from ..providers import provider_named

# Libraries that no wheel brings, and how to get each.
_DRIVER = "Install the NVIDIA driver; in a container, start it with --gpus all."
_VISUAL_CPP = "Install the latest Microsoft Visual C++ Redistributable."
SYSTEM_LIBRARIES = {
    "libcuda.so.1": _DRIVER,
    "libz.so.1": "Install the system's zlib (`apt install zlib1g`, `dnf install zlib`).",
    "nvcuda.dll": _DRIVER,
    "vcruntime140.dll": _VISUAL_CPP,
    "vcruntime140_1.dll": _VISUAL_CPP,
    "msvcp140.dll": _VISUAL_CPP,
    "msvcp140_1.dll": _VISUAL_CPP,
}
DRIVER_LIBRARIES = ("libcuda.so.1", "nvcuda.dll")
SYSTEM_LIBRARIES_HERE = [name for name in SYSTEM_LIBRARIES if name.endswith(".dll") == (os.name == "nt")]
REPAIR_AND_RETRY = "Run `imprint-setup --repair --retry-gpu`."
_OUT_OF_MEMORY = re.compile("failed to map segment|[Cc]annot allocate memory|MemoryError")
_NEARLY_FULL = 200e6  # with less, cuBLAS and cuDNN fail to start and say only "internal error"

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
_LIBCUDA = "libcuda.so.1"
_NO_CUDA_LIBRARY = (
    "`nvidia-smi` is installed, but that does not bring CUDA. Install the driver's CUDA library (`libnvidia-compute`, "
    "`libcuda1` or `nvidia-driver-cuda-libs`), or add its folder to LD_LIBRARY_PATH. "
    "Start a container with NVIDIA_DRIVER_CAPABILITIES=compute,utility."
)


def defective_pools(checks: Mapping[str, str]) -> list[str]:
    """The AveragePool checks that did not pass. They spoil one operator, and not the GPU."""
    return [name for name, result in checks.items() if name.startswith("pool") and result in ("wrong", "failed")]


def defective_operators(checks: Mapping[str, str]) -> set[str]:
    """The operators that a test has warned of."""
    if defective_pools(checks):
        return {"AveragePool"}
    return set()


@dataclass(frozen=True)
class Report:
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
class Cause:
    code: str
    message: str
    fix: str
    lasting: bool = True  # otherwise it clears with no change to the verdict's key, so it is no verdict
    blamed: str | None = None  # a system library

    @property
    def is_unexplained(self) -> bool:
        """Whether it takes a second failure to show that it lasts."""
        return self.code in ("smoke_error", "smoke_crashed")


_FULL = Cause("gpu_memory_full", "The GPU is out of memory.", "Free some: `nvidia-smi` shows who has it.", False)


_LIMITED = Cause(
    "memory_limit",
    "The smoke test failed under a limit on its memory. CUDA reserves far more address space than it uses.",
    "Lift the limit (`ulimit -v unlimited`).",
    False,
)

# By CUDA's error number, or by the name that some messages give instead.
_CUDA_ERRORS: list[tuple[str, str, Cause]] = [
    ("2", r"cudaErrorMemoryAllocation|ALLOC(ATION)?_FAILED|Failed to allocate memory|bad_alloc", _FULL),
    (
        "46",
        "cudaErrorDevicesUnavailable",
        Cause("gpu_busy", "The GPU is reserved by another process.", "Wait for that to end.", False),
    ),
    (
        "3|100",
        "cudaErrorInitializationError|cudaErrorNoDevice",
        Cause(
            "gpu_not_visible",
            "CUDA sees no GPU.",
            "Check that `nvidia-smi -L` lists one, and that this user, job or container may use /dev/nvidia*.",
            False,
        ),
    ),
    (
        "802",
        "cudaErrorSystemNotReady",
        Cause("fabric_manager", "The GPUs' fabric is not ready.", "Start nvidia-fabricmanager.", False),
    ),
    (
        "803|804",
        "cudaErrorSystemDriverMismatch|cudaErrorCompatNotSupportedOnDevice",
        Cause(
            "driver_mismatch",
            "The driver library that was loaded does not match the running driver.",
            "Reboot, and take any cuda-compat folder off the library path.",
            False,
        ),
    ),
    (
        "999",
        "cudaErrorUnknown",
        Cause("driver_confused", "CUDA is in an unknown state, as after a suspend.", "Reboot.", False),
    ),
    (
        "214",
        "cudaErrorECCUncorrectable",
        Cause("gpu_memory_error", "The GPU had an uncorrectable memory error (ECC).", "Reset it, or reboot.", False),
    ),
    (
        "304",
        "cudaErrorOperatingSystem",
        Cause(
            "system_refused",
            "The operating system refused a call that CUDA needs.",
            "Loosen the container's or the service's limits (seccomp, locked memory, processes).",
            False,
        ),
    ),
    (
        "500",
        "cudaErrorSymbolNotFound",
        Cause(
            "container_toolkit_too_old",
            "A part of the NVIDIA driver is missing, as in a container under WSL.",
            "Update the NVIDIA Container Toolkit, or Docker Desktop.",
            False,
        ),
    ),
    (
        "702",
        "cudaErrorLaunchTimeout",
        Cause("gpu_watchdog", "The display's watchdog stopped the GPU's work.", "Run again when it is idle.", False),
    ),
    (
        "801",
        "cudaErrorNotSupported",
        Cause(
            "gpu_not_licensed",
            "This GPU does not allow CUDA, as with a virtual GPU that has no licence.",
            "Check its licence with `nvidia-smi -q`, and that its profile allows compute.",
            False,
        ),
    ),
    (
        "805",
        "cudaErrorMpsConnectionFailed",
        Cause("mps_unreachable", "CUDA cannot reach its MPS daemon.", "Start it, or unset CUDA_MPS_*.", False),
    ),
    (
        "35|222",
        "cudaErrorInsufficientDriver|cudaErrorUnsupportedPtxVersion",
        Cause("driver_too_old", "The NVIDIA driver is too old for this build's CUDA.", "Update the driver."),
    ),
    (
        "209",
        "cudaErrorNoKernelImageForDevice|no kernel image",
        Cause(
            "no_kernel",
            "This build of ONNX Runtime has no kernels for this GPU.",
            "Another release may have them: `--fallback all` tries the others.",
        ),
    ),
]


def name_cause(report: Report, exit_code: int | None, *, windows: bool, memory_limited: bool = False) -> Cause | None:
    cause = _cause(report, exit_code, windows)
    said = " ".join([report.error, report.preload, *report.load_errors.values()])
    could_be_the_limit = cause and (cause.is_unexplained or cause.code in ("import_failed", "gpu_memory_full"))
    if (report.error and _OUT_OF_MEMORY.search(said)) or (memory_limited and could_be_the_limit):
        return _LIMITED
    return cause


def _cause(report: Report, exit_code: int | None, windows: bool) -> Cause | None:
    stage = _STAGES.get(report.stage.partition("_")[0], report.stage)
    if report.error:
        return _from_error(report, stage)
    if exit_code is None and not report.finished:
        fix = "Check the GPU with `nvidia-smi`, or allow more time with --smoke-timeout."
        return Cause("smoke_timeout", f"The smoke test hung during {stage}.", fix, False)
    if not report.finished:
        if exit_code in _KILLED or (windows and exit_code in _KILLED_ON_WINDOWS):
            fix = "Check whether the machine ran out of memory."
            return Cause("smoke_killed", f"The smoke test was killed during {stage}.", fix, False)
        return Cause(
            "smoke_crashed", f"ONNX Runtime crashed ({_exit(exit_code or 0)}) during {stage}.", REPAIR_AND_RETRY
        )
    if report.stage in report.wrong and not report.stage.startswith("pool"):
        message = f"ONNX Runtime returned wrong numbers in {stage}: {report.wrong[report.stage]}."
        return Cause("wrong_results", message, REPAIR_AND_RETRY)
    return None


def _from_error(report: Report, stage: str) -> Cause:
    if driver := _missing_driver(report):
        return Cause(
            "system_library_missing", f"{driver} could not be loaded.", SYSTEM_LIBRARIES[driver], blamed=driver
        )
    if NO_MIG_DEVICES in report.error:
        return Cause("no_mig_instance", *NO_MIG_INSTANCE, lasting=False)
    for numbers, words, cause in _CUDA_ERRORS:
        if re.search(rf"CUDA failure ({numbers}):|{words}", report.error):
            return cause
    if re.search(
        r"_ARRAY_API not found|compiled using NumPy 1|numpy\.core\.(multiarray|_multiarray_umath)", report.error
    ):
        fix = "Upgrade ONNX Runtime to 1.19 or later (`imprint-setup --replace`), or install `numpy<2`."
        return Cause("numpy_too_new", "This ONNX Runtime was built for numpy 1, and the environment has numpy 2.", fix)
    if report.free_memory is not None and report.free_memory < _NEARLY_FULL:
        return _FULL
    if report.providers is not None and "CUDAExecutionProvider" not in report.providers:
        return Cause("not_gpu_build", "The onnxruntime that gets imported has no CUDA provider.", REPAIR_AND_RETRY)
    if names := _unloadable(report):
        blamed = next((name for name in names if name in SYSTEM_LIBRARIES), None)
        message = f"{', '.join(names)} could not be loaded."
        if blamed:
            return Cause("system_library_missing", message, SYSTEM_LIBRARIES[blamed], blamed=blamed)
        return Cause("library_missing", message, "Run `imprint-setup`: it installs the libraries that the GPU needs.")
    if title := _provider_without_an_adapter(report):
        message = f"{title} found no GPU that it can use."
        return Cause("no_adapter", message, "Install or update the GPU's driver.", lasting=False)
    if report.stage == "import":
        fix = "Run `imprint-setup --repair`. An old glibc or Visual C++ runtime can cause this too."
        return Cause("import_failed", f"onnxruntime cannot be imported: {essence(report.error)}.", fix)
    return Cause("smoke_error", f"ONNX Runtime failed during {stage}: {essence(report.error)}.", REPAIR_AND_RETRY)


def _provider_without_an_adapter(report: Report) -> str | None:
    provider = provider_named(report.provider)
    if provider is None or provider.gate != "graphics-adapter":
        return None
    return provider.title if re.search("fallback to CPU EP|adapter", report.error, re.IGNORECASE) else None


def _missing_driver(report: Report) -> str | None:
    """Some builds load without the driver's library, and then call the driver too old (35) or unsupported (801)."""
    if re.search(r"CUDA failure (35|801):", report.error):
        return next((name for name in DRIVER_LIBRARIES if name in report.load_errors), None)
    return None


def _unloadable(report: Report) -> list[str]:
    text = "\n".join(
        [report.preload, report.error, *(e for n, e in report.load_errors.items() if n not in SYSTEM_LIBRARIES)]
    )
    names = [a or b for a, b in _UNLOADABLE.findall(text)]
    # The Windows loader does not say which dependency it missed, so those were tried one by one.
    tried = [name for name in report.load_errors if name in SYSTEM_LIBRARIES and name.endswith(".dll")]
    on_cpu = report.stage in ("import", "cpu")
    return list(dict.fromkeys(names + [name for name in tried if not (on_cpu and name == "nvcuda.dll")]))


def essence(error: str) -> str:
    """An error of ONNX Runtime's without its C++ signatures, its source paths and the host's name."""
    failure = re.search(r"\b(CU[A-Z]*|CUDNN_FE) failure[^;\n]*", error)
    text = failure[0] if failure else re.sub(r"(\w+: )?\[ONNXRuntimeError\] : \d+ : \w+ : ", "", error)
    text = re.sub(r"Non-zero status code returned while running (\S+) node\..*?Status Message:", r"\1:", text)
    text = re.sub(r"\S+\.(cc|h|cu|cpp):\d+ .*?\)( const)? ", "", text)
    text = " ".join(re.sub(r"\x1b\[[\d;]*m|[\x00-\x1f]", " ", anonymous(text)).split()).rstrip(".")
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-195:]}"


def _exit(code: int) -> str:
    names = {-number.value: number.name for number in signal.Signals}
    return names.get(code) or (f"exit code {code:#x}" if code > 255 else f"exit code {code}")


def with_the_drivers_cause(failure: Cause, python: Interpreter) -> Cause:
    if failure.blamed == _LIBCUDA:
        return _why_libcuda_does_not_load(failure, python)
    if failure.code == "gpu_not_visible":
        return _why_cuda_sees_no_gpu(failure)
    return failure


def libcuda_off_the_path(python: Interpreter) -> Cause | None:
    """The cause, if this Python loads the driver's library by its full path and not by its name."""
    copies = copies_off_the_path(_LIBCUDA, smi.locate())
    if not copies or not unloadable(python, [_LIBCUDA]):
        return None
    unusable = unloadable(python, copies)  # such as a 32-bit one
    for file in copies:
        if file not in unusable:
            message, fix = off_the_path(file)
            return Cause("system_library_missing", message, fix, blamed=_LIBCUDA)
    return None


def _why_libcuda_does_not_load(failure: Cause, python: Interpreter) -> Cause:
    found = libcuda_off_the_path(python)
    if found:
        return found
    if smi.locate():
        return replace(failure, fix=_NO_CUDA_LIBRARY)
    return failure


def _why_cuda_sees_no_gpu(failure: Cause) -> Cause:
    """The profile `gpu` and `doctor` test even where the driver has already said why not."""
    driver = detect()
    fault = driver_fault(driver)
    if fault and driver.trouble:
        return replace(failure, message=fault.message, fix=fault.fix or failure.fix)
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return replace(failure, fix="Check CUDA_VISIBLE_DEVICES against `nvidia-smi -L`, or unset it.")
    return failure


def unloadable(python: Interpreter, names: Sequence[str]) -> list[str]:
    """Which of these system libraries the target cannot load."""
    errors = (
        ask(python.executable, "libraries.unloadable", {"names": names}, timeout=30, flags=["-S", "-B"]).wait().reply()
    )
    return list(names if errors is None else errors)
