"""The replies of a run, and of the commands that report on runs."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import WithJsonSchema

from ..errors import SetupError
from ..messages import Reason
from ..options import Placement, Profile
from ..providers import DEVICES
from .base import Document, about, plain
from .stored import Key, SessionOutcome, SettingFields

Device = Annotated[str, WithJsonSchema({"enum": list(DEVICES), "type": "string"})]
Build = Literal["cpu", "gpu"]


@dataclass(frozen=True)
class DriverVersions:
    """The NVIDIA driver's version, and the newest CUDA that it supports. With `mig`, programs get a GPU's slice."""

    version: str | None = None
    cuda: str | None = None
    mig: bool = False


@dataclass(frozen=True)
class Change:
    """A package's version before and after. Equal versions mean a repair, or a move to the other placement."""

    name: str
    old: str | None
    new: str | None


@dataclass(frozen=True)
class Attempt:
    """What became of one runtime, in the order in which they were considered."""

    backend: str
    outcome: Literal["chosen", "skipped", "failed"]
    reason: Reason


class ModelSetting(SettingFields):
    """What `check --save` or `tune` stored for a model."""

    model: str
    applies: bool
    source: Literal["check", "tune"] = "check"
    lapsed: str | None = about("Why one of `tune`'s no longer applies.", default=None)
    holds_for: dict[str, int] | None = about("Of threads, as in tuned.json. A program's own are checked.", default=None)
    as_is: str | None = about("Why it has no setting, and stays as its program has it.", default=None)
    shared: bool = about("Whether it is from the project's imprint-tuned.json.", default=False)


@dataclass(frozen=True)
class Origin:
    """Where a setting's value comes from. `saved` is an earlier run's; `folder` one that is found by its usual name."""

    setting: str
    value: str
    source: Literal["option", "variable", "saved", "project", "application", "bundle", "folder"]
    file: str | None = None


class _Situation(Document):
    profile: Profile
    reason: Reason
    backend: str = about("Such as cuda13, cuda12 or cpu. Before a run, the first that would be tried.")
    attempts: list[Attempt]
    beside: list[Attempt] = about(
        "What became of each plugin of --beside. One that is chosen is offered too.", default=[]
    )
    placement: Placement
    onnxruntime: str | None = about("The version that programs get.")
    pip_shows: str | None = about("The build and version that `pip list` shows, where programs get another.")
    driver: DriverVersions
    warnings: list[str]
    without: tuple[str, ...]
    fallback: tuple[str, ...]
    environment: str
    locks: str = about("The folder of locks, or `shipped`.")
    origins: list[Origin] = about("Of each setting that is not the default, or that the project has.", default=[])
    not_tuned: Reason | None = about("With --require-tuned: why that fails, if it does.", default=None)


class Result(_Situation):
    """The reply of `imprint-setup` and `update`."""

    runtime: Build = about("The build that programs get; on a dry run, the one that they would get.")
    device: Device | None = about("Where inference was proven to run. Null on a dry run that has no proof.")
    gpu: str | None = about("The name of that GPU.")
    changed: bool = about("Whether packages changed. A new verdict alone is no change, and neither is a dry run.")
    changes: list[Change] = about("What changed, or would change. `imprint-runtime` stands for the start-up hook.")
    smoke_tested: bool = about("Whether this run ran the smoke test on a GPU.")
    downloaded_bytes: int
    dry_run: bool = False
    would_download_bytes: int | None = about("What a real run would fetch, if the sources tell.", default=None)
    restart_needed: bool = about(
        "Whether a running program gets this only once it is restarted. For `enable_gpu()`, the calling one.",
        default=False,
    )
    next_step: str | None = about("What to do now, in words. Where no GPU is proven, the reason's fix.", default=None)

    @property
    def gpu_ruled_out(self) -> bool:
        """What `--require-gpu` fails on. A dry run that would test a GPU has ruled nothing out."""
        return self.device in (None, "cpu") and self.reason.code != "smoke_pending"


class Status(_Situation):
    """The reply of `status`."""

    runtime: Build | None = about("The build that programs get.")
    device: Device | None = about("Null if what is installed is damaged, or was never tested.")
    up_to_date: bool = about("False if `update` has something to install or to prove.")
    next_step: str | None = about("What to run if it is not.")
    verdict: Literal["ok", "broken"] | None
    verdict_reason: str | None
    verdict_time: str | None
    applies: bool = about("Whether that verdict holds here and now.")
    key_changes: list[str] = about("The parts of `recorded_key` that differ from `current_key`.")
    recorded_key: Key | None
    current_key: Key | None
    models: list[ModelSetting]
    sessions: list[SessionOutcome] = about("What programs have really got.", default=[])
    state_file: str
    packages: dict[str, str] = about("The version of every package that programs get, by name.", default={})


class GpuRequiredError(SetupError):
    """A GPU was required and is not proven. The run itself finished: see `result`."""

    def __init__(self, result: Result) -> None:
        fix = result.reason.fix or "Use the profile auto or gpu."
        super().__init__("gpu_required", f"A GPU is required. {result.reason.message}", fix)
        self.result = result


class Failure(Document):
    """The reply of any command that fails."""

    error: Reason


class WatchEvent(Document):
    """One line of `watch --json`."""

    time: str
    event: str = about("started, changed, waiting, step, updated, unchanged, failed, backing_off, tuning or stopped.")
    message: str
    result: Result | None = about("Only with updated and unchanged.", default=None)
    error: Reason | None = about("Only with failed.", default=None)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in plain(self.model_dump()).items() if value is not None}


class Cleaned(Document):
    """The reply of `clean`."""

    freed_bytes: int
    cache_bytes: int = about("The part of `freed_bytes` that was in the cache.")
    cache: str
    removed: list[str] = about("The packages that nothing used, in site-packages or in an overlay.")
    warnings: list[str] = about("What was left, and why.", default=[])
    dry_run: bool


class Uninstalled(Document):
    """The reply of `uninstall`."""

    environment: str
    changes: list[Change]
    removed: list[str] = about("Our files and folders.")
    onnxruntime: str | None = about("The version that is left.")
    warnings: list[str]
    dry_run: bool
