"""Runs a user's model with one setting, in a child of its own."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..._plumbing.children import ask
from ...documents.reports import Output, Precision, Timing
from ...host.driver import Driver, memory_query
from ...providers import PROVIDERS_BY_NAME, Provider
from ...smoke.causes import essence
from ...state.current_runtime import current, gpu_build
from ...state.survey import Snapshot
from ...user_python.imprint_runtime.tuned.setting import Setting
from ..record import Recording, disk_full

# reference: the CPU, which gives the answers. compare: a setting against those. unoptimised: the same for the CPU
# with graph optimisations off. time: a second measurement, with no comparison.
Purpose = Literal["reference", "compare", "unoptimised", "time"]


@dataclass(frozen=True)
class Calls:
    """What every setting of a model replays. A call's number is its place in `files`, and the timed ones come first."""

    files: Sequence[str]
    needed: Sequence[int]  # the largest and the smallest, which are compared however long that takes
    sample: Sequence[int]  # to compare as far as there is time, the most telling first
    resized: Sequence[int] | None  # to time new shapes on; None where the timed calls show those
    repeats: tuple[int, float]  # the most calls and seconds for going round the timed ones again
    makes_sessions_again: bool
    session_options: Mapping[str, Any]  # the program's
    answers: str  # a private folder, for the CPU's answers and for changed copies of the model

    @classmethod
    def of(cls, recording: Recording, folder: Path) -> "Calls":
        """`folder` is a new one, inside the recording's."""
        files = [call.file for call in recording.kept]
        resized, repeats = None, (400, 0.6)
        if recording.made_up:
            resized, repeats = list(range(len(files), len(files) + len(recording.made_up.resized))), (50, 3.0)
            files += recording.made_up.resized
        paths = [str(folder.parent / name) for name in files]
        again = recording.counts["sessions"] > recording.processes
        return cls(paths, *recording.to_compare(), resized, repeats, again, recording.session_options, str(folder))


@dataclass(frozen=True)
class Trial:
    """One measurement to make."""

    setting: Setting
    purpose: Purpose
    timed: int  # how many of the first calls. The reference stops once it has run for long enough
    compared: Sequence[int] = ()  # calls, by number
    guards: Mapping[str, Any] = field(default_factory=dict)
    # The run ends early if calls 1 to N together take longer than entry N. Call 0 warms up, and is not counted.
    give_up_ms: Sequence[float] | None = None
    try_without_cudnn: bool = False


class Fault(NamedTuple):
    """How an output is wrong."""

    share: float  # the error, of the right value
    words: str


@dataclass(frozen=True)
class Measured:
    """The reply of `user_python/measure/replay.py`, and what is made of it. Times are in milliseconds."""

    setting: Setting
    finished: bool = False
    timed_out: bool = False
    gave_up: bool = False
    error: str = ""
    operators: Sequence[str] = ()
    half: bool = False
    on_cpu: dict[str, int] | None = None
    on_gpu: dict[str, int] | None = None
    outputs: Sequence[Mapping[str, Any]] = ()  # for each call
    answered: Sequence[int] = ()  # the calls whose answers the CPU has kept
    varied: Sequence[int] = ()  # those of them whose inputs are neither empty nor constant
    start_ms: float = 0  # of the provider, once in a process
    load_ms: float = 0  # of the session
    first_pass: Sequence[float] = ()  # each call in turn
    again_ms: float | None = None  # a second session, and its first call
    ms: float | None = None  # a call whose shapes are known
    changing_ms: float | None = None  # one whose shapes are new
    gpu_memory: int | None = None  # bytes
    runs_without_cudnn: bool = False

    agrees: bool | None = None  # None if the answers were not compared
    judged_outputs: Sequence[Output] = ()
    fault: Fault | None = None  # the worst
    doubt: str | None = None  # why its answers can be called neither right nor wrong
    compared_calls: int = 0  # that prove something
    defect: str | None = None  # a known one of its provider, in one of the model's operators

    @property
    def provider(self) -> Provider:
        return PROVIDERS_BY_NAME[self.setting.provider]

    @property
    def cause(self) -> str:
        if self.gave_up:
            return "it was much slower than another setting"
        return essence(self.error) or ("it ran out of time (--timeout)" if self.timed_out else "ONNX Runtime crashed")

    @property
    def has_crashed(self) -> bool:
        return not (self.finished or self.timed_out)

    @property
    def lacks_cudnn(self) -> bool:
        """ONNX Runtime's error is all that tells."""
        return "cuDNN" in self.error

    @property
    def precision(self) -> Precision:
        if any(re.search("Quant|Integer|QLinear|NBits|^Q[A-Z]", name) for name in self.operators):
            return "quantized"
        return "fp16" if self.half else "fp32"

    @property
    def timing(self) -> Timing:
        """As a reply has it."""
        first_answer_ms = self.start_ms + self.load_ms + self.first_pass[0] if self.first_pass else None
        return Timing(
            **self.setting._asdict(),
            ms=self.ms,
            changing_ms=self.changing_ms,
            agrees=self.agrees,
            error=None if self.ms else self.cause,
            first_answer_ms=first_answer_ms,
            gpu_memory_bytes=self.gpu_memory,
        )


class Bench:
    """The environment's runtime, on one of the machine's GPUs, until a deadline."""

    def __init__(self, snapshot: Snapshot, driver: Driver, deadline: float) -> None:
        self.python, self.runtime, self.deadline = snapshot.environment.python, current(snapshot), deadline
        self.gpu = gpu_build(snapshot, self.runtime).gpu_to_test(driver)
        self.variables = driver.selecting(self.gpu)

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def measure(self, model: str, calls: Calls, trial: Trial, share: float) -> Measured:
        """Aims to take no more than `share` of the time that is left."""
        provider = PROVIDERS_BY_NAME[trial.setting.provider]
        needs_memory = trial.purpose == "compare" and not provider.is_cpu
        request = {
            "trial": asdict(trial),
            "calls": asdict(calls),
            "seconds": self.seconds_left * share * 0.7,  # the rest is for starting, and for a last, longer run
            "plugin": provider.plugin_module,
            "memory_query": memory_query(self.gpu) if needs_memory else None,
        }
        return Measured(trial.setting, **self.ask("replay", model, request))

    def ask(self, job: str, model: str, request: Mapping[str, Any]) -> dict[str, Any]:
        """The last report of `user_python/measure/child.py`, and whether it `timed_out`."""
        if not self.seconds_left:
            return {"timed_out": True}
        view = self.runtime.view.as_request(self.python)
        arguments = {"parent": os.getpid(), "view": view, "job": job, "model": model, "request": request}
        env = {**self.variables, "OPENBLAS_NUM_THREADS": "1"}  # numpy's idle threads would spin on every core
        child = ask(self.python.executable, "measure.child.answer", arguments, self.seconds_left, env=env, flags=["-B"])
        finished = child.wait()
        report = finished.reply() or {}
        if report.pop("is_disk_full", False):
            raise disk_full("The cache's disk filled up with a model's inputs, or with the CPU's answers.")
        return {**report, "timed_out": finished.code is None}
