"""Runs a user's model with one setting, in a child of its own, and judges its answers."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._plumbing.children import ask
from ..documents.reports import Output, Precision
from ..environment.interpreter import Interpreter
from ..providers import Provider
from ..smoke.causes import essence
from ..smoke.run import View

# The largest error as a share of the largest value, and the least cosine. A GPU does fp32 in TF32, with fp16's
# ten bits, and a quantized model rounds every small difference up to a whole step.
TOLERANCES: dict[Precision, tuple[float, float]] = {
    "fp32": (0.02, 0.999),
    "fp16": (0.05, 0.995),
    "quantized": (0.5, 0.95),
}
_NEGLIGIBLE = 1e-6
_EQUAL_SHARE = 0.99  # of whole numbers, where a tie can fall either way


@dataclass(frozen=True)
class Measured:
    """The reply of `target/model.py`."""

    provider: Provider
    options: dict[str, str]
    finished: bool = False
    timed_out: bool = False
    stage: str = "start"
    error: str = ""
    inputs: dict[str, list[int]] = field(default_factory=dict)
    varies_in_use: bool = False
    operators: Sequence[str] = ()
    half: bool = False
    on_cpu: dict[str, int] | None = None
    on_gpu: dict[str, int] | None = None
    outputs: Sequence[Mapping[str, Any]] = ()  # for each sample
    ms: float | None = None
    changing_ms: float | None = None
    runs_without_cudnn: bool = False

    @property
    def cause(self) -> str:
        return essence(self.error) or ("it ran out of time (--timeout)" if self.timed_out else "ONNX Runtime crashed")

    @property
    def lacks_cudnn(self) -> bool:
        """ONNX Runtime's error is all that tells."""
        return "cuDNN" in self.error

    @property
    def precision(self) -> Precision:
        if any(re.search("Quant|Integer|QLinear|NBits|^Q[A-Z]", name) for name in self.operators):
            return "quantized"
        return "fp16" if self.half else "fp32"

    def judged_outputs(self) -> list[Output]:
        """Each output's worst sample."""
        judged = [
            Output(each["name"], _agrees(each, self.precision), each.get("max_error"), each.get("cosine"))
            for each in self.outputs
        ]
        worst = {output.name: output for output in sorted(judged, key=lambda o: (not o.agrees, o.max_error or 0))}
        return [worst[name] for name in dict.fromkeys(output.name for output in judged)]

    @property
    def is_repeated_exactly(self) -> bool:
        """Whether the CPU's second run gave the answers of its first.

        Threads can add in another order, and noise that is small still varies.
        """
        return all(each["equal_share"] == 1 or _is_within(each, 1e-4, 0) for each in self.outputs)


@dataclass(frozen=True)
class Bench:
    python: Interpreter
    view: View
    variables: Mapping[str, str]
    model: Path
    inputs: Sequence[Path]
    shapes: Mapping[str, list[int]]
    deadline: float

    def measure(
        self, provider: Provider, options: dict[str, str], share: float, without_cudnn: bool = False
    ) -> Measured:
        """Times one setting, aiming to take no more than `share` of the time that is left."""
        left = self.deadline - time.monotonic()
        if left <= 0:
            return Measured(provider, options, timed_out=True)
        request = {
            "parent": os.getpid(),
            "view": self.view.as_request(self.python),
            "path": str(self.model.absolute()),
            "inputs": [str(path.absolute()) for path in self.inputs],
            "shapes": self.shapes,
            "provider": provider.name,
            "plugin": provider.plugin_module,
            "options": options,
            "seconds": left * share * 0.7,  # the rest is for starting, and for a last run that takes longer
            "try_without_cudnn": without_cudnn,
        }
        run = ask(self.python.executable, "model", request, left, env=self.variables, flags=["-B"]).wait()
        return Measured(provider, options, timed_out=run.code is None, **run.reply() or {})


def _agrees(output: Mapping[str, Any], precision: Precision) -> bool:
    if output["exact"]:
        return bool(output["equal_share"] >= _EQUAL_SHARE)
    return _is_within(output, *TOLERANCES[precision])


def _is_within(output: Mapping[str, Any], share: float, cosine: float) -> bool:
    error = output.get("max_error")
    if error is None:
        return False
    return bool(error <= _NEGLIGIBLE or (error <= share * output["scale"] and output["cosine"] >= cosine))
