"""The replies of `doctor`, `check`, `tune`, `audit`, `lock` and `bundle`."""

from dataclasses import dataclass
from typing import Literal

from ..messages import Finding, Reason
from ..options import Placement, Profile
from .base import Document, about
from .runs import Attempt, DriverVersions, ModelSetting
from .stored import SettingFields

Precision = Literal["fp32", "fp16", "quantized"]


@dataclass(frozen=True)
class GpuSeen:
    """A visible NVIDIA GPU and its compute capability."""

    name: str
    capability: str | None


class Diagnosis(Document):
    """The reply of `doctor`."""

    findings: list[Finding] = about("The root cause comes first.")
    driver: DriverVersions
    gpus: list[GpuSeen]
    environment: str
    python: str
    placement: Placement | None = about("Null where imprint-setup has never run.")
    attempts: list[Attempt] = about("What a run would do.")
    beside: list[Attempt] = about("What it would do with each plugin of --beside.", default=[])
    builds: dict[str, str] = about("The builds of ONNX Runtime, in site-packages and in the overlay.")
    cuda_needed: int | None
    nvidia_wheels: dict[str, str]
    files_hashed: int
    damaged: dict[str, str] = about("The fault, by package.")
    libraries: dict[str, str] = about("Where each was loaded from.")
    checks: dict[str, str]


@dataclass(frozen=True)
class Output:
    """How one output of a model compares with the CPU's."""

    name: str
    agrees: bool
    max_error: float | None
    cosine: float | None


class Timing(SettingFields):
    """A measured setting: the time of a call whose shapes are known, and of one whose shapes are new."""

    ms: float | None
    changing_ms: float | None
    agrees: bool | None
    error: str | None
    first_answer_ms: float | None = about("In a new process, from when it asks for the session.", default=None)
    gpu_memory_bytes: int | None = None
    processor_ms: float | None = about("Of all threads, for an average call and its pause.", default=None)


class Checked(Document):
    """The reply of `check`."""

    model: str
    inputs: dict[str, list[int]] = about("Their shapes.")
    precision: Precision
    cuda_available: bool
    gpu: str | None
    cpu_ms: float | None
    cuda_ms: float | None = about("With CUDA's default options, at one shape, as are the next five fields.")
    speedup: float | None
    cpu_operators: dict[str, int] | None = about("How many nodes of each operator stay on the CPU.")
    outputs: list[Output]
    agrees: bool | None = about("Null if there is nothing to compare, or the CPU's answers differ from each other.")
    needs_cudnn: bool | None
    repeatable: bool = about("Whether two runs on the CPU agree with each other.")
    settings: list[Timing]
    judged_by: Literal["ms", "changing_ms"]
    best: Timing = about("The fastest setting that gave right answers.")
    providers: str = about("That setting, as Python's `providers=` argument.")
    saved: bool
    reason: Reason
    recommendation: str
    warnings: list[str]


@dataclass(frozen=True)
class Coverage:
    """The Python versions that need the pin on each platform, and those of them that lack a wheel."""

    lock: str
    name: str
    version: str
    needed: dict[str, list[str]]
    missing: dict[str, list[str]]


class Audit(Document):
    """The reply of `audit`."""

    findings: list[Finding]
    coverage: list[Coverage]
    cudnn_exposure: dict[str, str] = about("The cuDNN that each lock pins, or `none`.")
    locks: str


@dataclass(frozen=True)
class Move:
    """A pin's version before and after. Equal versions mean that its hashes changed."""

    lock: str
    name: str
    old: str | None
    new: str | None


class Locked(Document):
    """The reply of `lock`."""

    changed: bool
    moves: list[Move]
    stepped_back: list[str] = about("Why newer releases were passed over.")
    findings: list[Finding]
    audit: Audit


class Bundle(Document):
    """The reply of `bundle`."""

    folder: str
    profile: Profile
    platform: str
    python: str
    without: tuple[str, ...]
    fallback: tuple[str, ...]
    beside: tuple[str, ...] = ()
    wheels: list[str]
    size_bytes: int
    downloaded_bytes: int
    warnings: list[str]


class ModelResult(SettingFields):
    """Its setting is the one that it has from now on."""

    model: str = about("Its path, or words for a model in memory.")
    calls: int
    sessions: int
    processes: int
    recorded_calls: int = about("How many of the calls had their inputs copied.")
    replayed_calls: int = about("How many of those each setting was timed on.")
    compared_calls: int = about("On how many calls of the whole run its answers were compared.", default=0)
    before: SettingFields = about("What the program's own code gives it.")
    tuned: bool = about("Whether that is a setting of `tune`'s.")
    before_ms: float | None = about("For the recorded run, or for one later call: see `judged_by`.")
    after_ms: float | None
    compared: bool | None = about("Whether its answers there were compared with the CPU's. Null on the CPU.")
    gpu_memory_bytes: int | None = about("In one process.")
    copy_file: str | None = about("The rewritten copy of the model that its sessions load.", default=None)
    calls_to_pay: int | None = about("From how many calls in a run the GPU makes up for its slower start.")
    reason: Reason
    settings: list[Timing]
    thread_settings: list[Timing] = about("On the CPU, with the program's concurrency. Its own is first.", default=[])
    holds_for: dict[str, int] | None = about("Of tuned threads, as in tuned.json.", default=None)


@dataclass(frozen=True)
class Verification:
    """The command's two runs, less the time for recording them; and the tuned models' calls in each."""

    before_seconds: float
    after_seconds: float | None  # null if that run did not end as the first did
    calls_before_seconds: float
    calls_after_seconds: float | None
    ended_as_before: bool
    kept: bool
    why_not: str | None


class Tuned(Document):
    """The reply of `tune -- COMMAND`."""

    command: list[str]
    environment: str
    gpu: str | None
    reason: Reason = about(
        "`tuned`, `nothing_tuned`, `no_sessions`, `out_of_time`, `verify_failed`, or why --require-gpu fails."
    )
    has_gpu: bool = about("Without one only threads are tuned, and with --require-gpu the command is not run.")
    judged_by: Literal["whole_run", "later_calls"]
    command_seconds: float | None = None
    added_seconds: float | None = about("What `tune` took after the command, without --verify's run.", default=None)
    models: list[ModelResult] = about("The one that took longest comes first.", default=[])
    verification: Verification | None = None
    unneeded: list[str] = about("What `--without` could leave out for this program.", default=[])
    shared_file: str | None = about("The project's imprint-tuned.json, if it has one.", default=None)
    warnings: list[str]


class Forgotten(Document):
    """The reply of `tune --forget`, and of `tune --share` with no command."""

    forgotten: list[ModelSetting]
    models: list[ModelSetting] = about("The tuned settings that are left.")
    shared_file: str | None = about("The project's imprint-tuned.json, if it has one.", default=None)
    warnings: list[str]
