"""Runs a user's model with one setting, in a child of its own. `check` and `tune` both measure with it."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..._plumbing.children import ask
from ...documents.reports import Output, Precision
from ...environment.interpreter import Interpreter
from ...errors import SetupError
from ...host import driver as smi
from ...host.driver import Driver, Gpu
from ...providers import Provider
from ...smoke.causes import essence
from ...smoke.run import View
from ...user_python.imprint_runtime.tuned import session_options

# reference: the CPU, which gives the answers. compare: a setting against those. unoptimised: the same for the CPU
# with graph optimisations off. time: a second measurement, with no comparison.
Purpose = Literal["reference", "compare", "unoptimised", "time"]


@dataclass(frozen=True)
class Subject:
    """What is measured."""

    model: str
    workload: Mapping[str, Any]  # see `user_python/workloads.py`
    folder: Path  # a private one, for the CPU's answers and for changed copies of the model
    program_options: Mapping[str, Any] = field(default_factory=session_options.nothing)


@dataclass(frozen=True)
class Trial:
    """One measurement to make."""

    provider: Provider
    options: dict[str, str]
    purpose: Purpose = "compare"
    timed: int | None = None  # how many of the first calls; by default as many as there is time for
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
    """The reply of `user_python/model.py`, and what is made of it. Times are in milliseconds."""

    provider: Provider
    options: dict[str, str]
    finished: bool = False
    timed_out: bool = False
    gave_up: bool = False
    stage: str = "start"
    error: str = ""
    is_disk_full: bool = False
    inputs: dict[str, list[int]] = field(default_factory=dict)
    varies_in_use: bool = False
    has_open_sizes: bool = False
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
    def first_answer_ms(self) -> float | None:
        """In a new process, from the moment that it asks for the session."""
        if not self.first_pass:
            return None
        return self.start_ms + self.load_ms + self.first_pass[0]


@dataclass(frozen=True)
class Bench:
    python: Interpreter
    view: View
    driver: Driver
    gpu: Gpu | None
    deadline: float
    versions: Mapping[str, str]  # of the runtime and its plugins

    @property
    def variables(self) -> dict[str, str]:
        return self.driver.selecting(self.gpu)

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def measure(self, subject: Subject, trial: Trial, share: float) -> Measured:
        """Aims to take no more than `share` of the time that is left."""
        left = self.seconds_left
        if not left:
            return Measured(trial.provider, trial.options, timed_out=True)
        request = {
            **vars(trial),
            "parent": os.getpid(),
            "view": self.view.as_request(self.python),
            "model": subject.model,
            "workload": subject.workload,
            "answers": str(subject.folder),
            "program_options": subject.program_options,
            "provider": trial.provider.name,
            "plugin": trial.provider.plugin_module,
            "seconds": left * share * 0.7,  # the rest is for starting, and for a last run that takes longer
            "memory_query": smi.memory_query(self.gpu),
        }
        variables = {**self.variables, "OPENBLAS_NUM_THREADS": "1"}  # numpy's idle threads would spin on every core
        run = ask(self.python.executable, "measure.child.answer", request, left, env=variables, flags=["-B"]).wait()
        reply = run.reply() or {}
        require_disk_space(reply, subject.folder)
        return Measured(trial.provider, trial.options, timed_out=run.code is None, **reply)


def require_disk_space(reply: Mapping[str, Any], folder: Path) -> None:
    if reply.get("is_disk_full"):
        message = f"The disk of {folder} filled up with the CPU's answers, or with a copy of the model."
        raise SetupError("disk_full", message, "Free some space, or name another folder with --cache-dir.")
