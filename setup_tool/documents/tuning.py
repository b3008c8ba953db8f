"""The replies of `tune`."""

from dataclasses import dataclass
from typing import Literal

from ..messages import Reason
from .base import Document, about
from .reports import Timing
from .runs import ModelSetting
from .stored import SettingFields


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
    calls_to_pay: int | None = about("From how many calls in a run the GPU makes up for its slower start.")
    reason: Reason
    settings: list[Timing]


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
        "`tuned`, `nothing_tuned`, `no_sessions`, `out_of_time`, `verify_failed`, or why there is no GPU."
    )
    has_gpu: bool = about("Without one, the command is not run.")
    judged_by: Literal["whole_run", "later_calls"]
    command_seconds: float | None = None
    added_seconds: float | None = about("What `tune` took after the command, without --verify's run.", default=None)
    models: list[ModelResult] = about("The one that took longest comes first.", default=[])
    verification: Verification | None = None
    unneeded: list[str] = about("What `--without` could leave out for this program.", default=[])
    warnings: list[str]


class Forgotten(Document):
    """The reply of `tune --forget`."""

    forgotten: list[ModelSetting]
    models: list[ModelSetting] = about("The tuned settings that are left.")
    warnings: list[str]
