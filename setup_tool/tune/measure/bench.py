"""Asks the children that run a user's model, each with one setting, and those that read its graph."""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..._plumbing.children import ask
from ..._plumbing.threads import Stop
from ...documents.reports import Output, Precision, Timing
from ...errors import SetupError
from ...host.driver import Driver, memory_query
from ...install.graph_tools import fetch_graph_tools
from ...messages import Progress, Reason
from ...providers import PROVIDERS_BY_NAME, Provider
from ...smoke.causes import cuda_cause, essence
from ...state.current_runtime import current, gpu_build
from ...state.survey import Snapshot
from ...user_python.imprint_runtime.tuned.setting import Setting
from ..record import FREE_SOME_SPACE, Recording

_KILLED = "it was killed, as when the machine runs out of memory"
MORE_TIME = "Allow more time with --timeout."
_SHARE_OF_ONE_MEASUREMENT = 1 / 6  # of the time that is left. More will follow, and each has to start
_REPEATS, _REPEATS_OF_CHECK = (400, 0.6), (50, 3.0)  # the most calls and seconds for going round the timed calls again

# reference: the CPU, which gives the answers. compare: a setting against those. unoptimised: the same for the CPU
# with graph optimisations off. time: a second measurement, with no comparison.
Purpose = Literal["reference", "compare", "unoptimised", "time"]


def calls_of(recording: Recording, answers: Path) -> dict[str, Any]:
    """What every setting of a model replays. Calls go by their numbers, and the timed ones come first."""
    needed, sample = recording.to_compare()
    kept, resized = recording.kept, dict(enumerate(recording.resized, start=len(recording.kept)))
    files = {number: kept[number].file for number in [*range(len(recording.timed)), *needed, *sample]}
    return {
        "folder": str(answers.parent),  # the recording's
        "files": files | resized,  # only of the calls that are replayed, since a command line has to hold them
        "needed": needed,  # to compare however long that takes
        "sample": sample,  # to compare as far as there is time, the most telling first
        "resized": list(resized) if recording.is_made_up else None,  # otherwise the timed calls show new shapes
        "repeats": _REPEATS_OF_CHECK if recording.is_made_up else _REPEATS,
        "makes_sessions_again": recording.counts["sessions"] > recording.processes,
        "session_options": recording.session_options,
        "answers": str(answers),  # a private folder, for the CPU's answers and for changed copies of the model
    }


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
    shows_its_memory: bool = False  # after an early end too, by running the largest and the smallest calls
    try_without_cudnn: bool = False


class Fault(NamedTuple):
    """How an output is wrong."""

    share: float  # the error, of the right value
    words: str


@dataclass(frozen=True)
class Measured:
    """The reply of `user_python/measure/replay.py`, and what is made of it. Times are in ms, and 0 if not taken."""

    setting: Setting
    finished: bool = False
    timed_out: bool = False
    gave_up: bool = False
    error: str = ""
    operators: Sequence[str] = ()
    description: str = ""  # a digest of what its session tells of the model
    half: bool = False
    on_cpu: dict[str, int] | None = None
    on_gpu: dict[str, int] | None = None
    outputs: Sequence[Mapping[str, Any]] = ()  # for each call
    answered: Sequence[int] = ()  # the calls whose answers the CPU has kept
    varied: Sequence[int] = ()  # those of them whose inputs are neither empty nor constant
    start_ms: float = 0  # of the provider, once in a process
    load_ms: float = 0  # of the session
    first_pass: Sequence[float] = ()  # each call in turn
    again_ms: float = 0  # a second session, and its first call
    ms: float = 0  # a call whose shapes are known
    changing_ms: float = 0  # one whose shapes are new
    processor_ms: float = 0  # in a workload: of all threads, for its average call and that call's pause
    gpu_memory: int = 0  # bytes, if known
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
    def remedy(self) -> str | None:
        """If it has failed for a cause that passes or can be mended, such as a full GPU."""
        cause = cuda_cause(self.error)
        if self.error == _KILLED or (cause and self.provider.is_cpu):
            return "Free some memory, and run this again."
        if cause and not cause.lasting:
            return cause.fix
        return "Add cuDNN with `imprint-setup --without none`." if self.lacks_cudnn else None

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
            ms=self.ms or None,
            changing_ms=self.changing_ms or None,
            agrees=self.agrees,
            error=None if self.ms else self.cause,
            first_answer_ms=first_answer_ms,
            processor_ms=self.processor_ms or None,
            gpu_memory_bytes=self.gpu_memory or None,
        )


@dataclass(frozen=True)
class Graph:
    """The reply of `user_python/graphs/child.py`; or nothing but the `error`, whose message can follow "since"."""

    error: Reason | None = None
    operators: Sequence[str] = ()
    partial_operators: Sequence[str] = ()  # that could make NaN or infinity of finite values
    is_random: bool = False
    is_seeded: bool = False  # by an attribute
    unguarded: Sequence[str] = ()  # the operators whose indices cannot be watched
    ranges: Mapping[str, list[int]] = field(default_factory=dict)
    lookups: Sequence[Mapping[str, Any]] = ()
    divisors: Sequence[str] = ()
    copy: str | None = None  # of the model: nudged, or with fixed numbers if it draws random ones

    def guards_on(self, provider: Provider) -> dict[str, Any]:
        """As an entry of `tuned.json` has them."""
        guards = {"ranges": self.ranges, "lookups": self.lookups, "divisors": self.divisors}
        if provider.is_cpu or not (provider.needs_ordinary_inputs or any(guards.values())):
            return {}
        return {**guards, "ordinary": provider.needs_ordinary_inputs}


@dataclass(frozen=True)
class Copy:
    """A rewritten copy of a model, if any of the rewrites changed it."""

    rewrites: Sequence[str] = ()
    file: str = ""
    sha256: str = ""
    to_compare: str = ""  # the same, with fixed numbers if it draws random ones
    error: Reason | None = None


class Bench:
    """The environment's runtime, on one of the machine's GPUs, until a deadline."""

    def __init__(self, snapshot: Snapshot, driver: Driver, deadline: float, folder: Path, progress: Progress) -> None:
        """`folder` is the recording's."""
        self._snapshot, self.folder, self.progress = snapshot, folder, progress
        self.python, self.runtime, self.deadline = snapshot.environment.python, current(snapshot), deadline
        self.gpu = gpu_build(snapshot, self.runtime).gpu_to_test(driver)
        self.variables = driver.selecting(self.gpu)
        self.stop = Stop()  # ends the children that other threads wait for

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def measure(self, model: str, calls: Mapping[str, Any], trial: Trial) -> Measured:
        provider = PROVIDERS_BY_NAME[trial.setting.provider]
        needs_memory = trial.purpose == "compare" and not provider.is_cpu
        request = {
            **asdict(trial),
            **calls,
            "seconds": self.seconds_left * _SHARE_OF_ONE_MEASUREMENT,
            "plugin": provider.plugin_module,
            "memory_query": memory_query(self.gpu) if needs_memory else None,
        }
        return Measured(trial.setting, **self.ask_runtime("replay", model, request))

    def ask_runtime(self, job: str, model: str, request: Mapping[str, Any]) -> dict[str, Any]:
        view = self.runtime.view.as_request(self.python)
        return self._ask("measure.child.answer", "-B", view=view, job=job, model=model, request=request)

    def ask_onnx(self, job: Literal["facts", "nudge"], model: str, folder: Path) -> Graph:
        """`folder` is for a copy of the model."""
        return Graph(**self._ask_onnx(job, model, folder))

    def rewrite(self, model: str, names: Sequence[str], guards: Mapping[str, Any], folder: Path) -> Copy:
        view = self.runtime.view.as_request(self.python)
        return Copy(**self._ask_onnx("rewrite", model, folder, names=names, guards=guards, view=view))

    def _ask_onnx(self, job: str, model: str, folder: Path, **more: Any) -> dict[str, Any]:
        packages = self._graph_tools
        if isinstance(packages, Reason):
            return {"error": packages}
        request = {"packages": packages, "job": job, "model": model, "folder": str(folder), **more}
        reply = self._ask("graphs.child.answer", "-S", **request)
        if reply.pop("timed_out"):
            return {"error": Reason("out_of_time", "--timeout ran out while its graph was read", MORE_TIME)}
        if not reply or "error" in reply:
            why = f"onnx cannot read its graph ({reply.get('error', 'it crashed')[:200]})"
            return {"error": Reason("model_invalid", why, "It must be an .onnx model.")}
        return reply

    @cached_property
    def _graph_tools(self) -> list[str] | Reason:
        return fetch_graph_tools(self._snapshot, self.folder, self.progress)

    def _ask(self, function: str, flag: str, **request: Any) -> dict[str, Any]:
        """The child's last reply, and whether it `timed_out`."""
        if not self.seconds_left:
            return {"timed_out": True}
        env = {**self.variables, "OPENBLAS_NUM_THREADS": "1"}  # numpy's idle threads would spin on every core
        python, seconds = self.python.executable, self.seconds_left
        child = ask(python, function, request, seconds, env=env, flags=[flag], is_long_lived=True).wait(self.stop)
        reply = child.reply() or {}
        if reply.pop("is_disk_full", False):
            raise SetupError("disk_full", "The cache's disk filled up while a model was measured.", FREE_SOME_SPACE)
        if child.code == -9:  # SIGKILL
            reply["error"] = _KILLED
        return {**reply, "timed_out": child.code is None}
