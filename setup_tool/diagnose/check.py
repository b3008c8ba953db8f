"""`check`: is this model right, and faster, on this GPU?"""

import os
import re
from pathlib import Path
from typing import Literal

import msgspec

from ..child import ask
from ..decide import driver_problem, gate
from ..environment.inventory import Inventory
from ..environment.locate import locate
from ..errors import SetupError
from ..host.driver import detect
from ..host.hardware import numbers
from ..messages import Document, Event, Progress, Reason
from ..options import Options
from ..packages import CUDNN_OPTIONAL_FROM, GPU_RUNTIME
from ..smoke.causes import essence
from ..smoke.run import smoke_test

Precision = Literal["fp32", "fp16", "quantized"]

# The largest error as a share of the largest value, and the least cosine. A GPU does fp32 in TF32, with fp16's
# ten bits, and a quantized model rounds every small difference up to a whole step.
TOLERANCES: dict[Precision, tuple[float, float]] = {
    "fp32": (0.02, 0.999),
    "fp16": (0.05, 0.995),
    "quantized": (0.5, 0.95),
}
_NEGLIGIBLE = 1e-6
_EQUAL_SHARE = 0.99  # of whole numbers, where a tie can fall either way
_WORTH_IT = 1.2


class _Measured(msgspec.Struct, frozen=True):
    name: str
    exact: bool
    equal_share: float
    max_error: float | None = None
    scale: float = 0
    cosine: float | None = None


class _Reply(msgspec.Struct, frozen=True):
    finished: bool = False
    stage: str = "start"
    error: str = ""
    inputs: dict[str, list[int]] = {}
    operators: list[str] = []
    half: bool = False
    cpu_ms: float | None = None
    cuda_ms: float | None = None
    on_cpu: dict[str, int] | None = None
    on_cuda: dict[str, int] | None = None
    outputs: list[_Measured] = []
    runs_without_cudnn: bool = False


class Output(msgspec.Struct, frozen=True):
    name: str
    agrees: bool
    max_error: float | None
    cosine: float | None


class Checked(Document, frozen=True, kw_only=True):
    model: str
    inputs: dict[str, list[int]]
    precision: Precision
    gpu: str | None
    cpu_ms: float | None
    cuda_ms: float | None
    speedup: float | None
    cpu_operators: dict[str, int] | None
    outputs: list[Output]
    agrees: bool | None
    needs_cudnn: bool | None
    reason: Reason
    recommendation: str
    cuda_available: bool


def check(
    model: Path, inputs: Path | None, shapes: dict[str, list[int]], timeout: float, options: Options, progress: Progress
) -> Checked:
    for path in filter(None, (model, inputs)):
        if not path.is_file():
            raise SetupError("file_missing", f"There is no file {path}.", "Check the path.")
    environment, driver = locate(options), detect()
    environment.require()
    inventory, python = Inventory(environment), environment.python
    build = inventory.get(GPU_RUNTIME)
    major = inventory.cuda_major(build) if build else None
    gpu = driver.gpu_for(major)
    selection = driver.selecting(gpu)

    progress(Event("step", "Testing the runtime"))
    no_cuda = driver_problem(driver) or gate(driver, major) or (None if build else _CPU_BUILD)
    outcome = smoke_test(python, options.smoke_timeout, cuda=not no_cuda, cudnn=False, env=selection, flags=["-B"])
    if failure := outcome.failure:
        if not outcome.ran_on_cpu:
            raise SetupError("runtime_broken", failure.message, "Run `imprint-setup` on this environment first.")
        no_cuda = Reason(failure.code, failure.message, failure.fix)

    progress(Event("step", f"Running {model.name} on CPU" + ("" if no_cuda else " and on CUDA")))
    request = {
        "parent": os.getpid(),
        "path": str(model.absolute()),
        "inputs": inputs and str(inputs.absolute()),
        "shapes": shapes,
        "cuda": not no_cuda,
        "cudnn_optional": bool(build and numbers(build.version) >= numbers(CUDNN_OPTIONAL_FROM)),
    }
    run = ask(python.executable, "model", request, timeout, env=selection, flags=["-B"]).wait()
    reply = run.reply(_Reply) or _Reply()
    cause = essence(reply.error) or ("it ran out of time (--timeout)" if run.code is None else "ONNX Runtime crashed")
    if reply.cpu_ms is None:
        raise _unusable(model, reply, cause)

    quantized = any(re.search("Quant|Integer|QLinear|NBits|^Q[A-Z]", name) for name in reply.operators)
    precision: Precision = "quantized" if quantized else "fp16" if reply.half else "fp32"
    outputs = [Output(each.name, _agrees(each, precision), each.max_error, each.cosine) for each in reply.outputs]
    speedup = reply.cpu_ms / reply.cuda_ms if reply.cuda_ms else None
    needs_cudnn = not reply.runs_without_cudnn if speedup else True if "cuDNN" in reply.error else None
    reason = no_cuda or _judge(reply, outputs, speedup, precision, cause)
    return Checked(
        model=str(model),
        inputs=reply.inputs,
        precision=precision,
        gpu=gpu.name if gpu and not no_cuda else None,
        cpu_ms=reply.cpu_ms,
        cuda_ms=reply.cuda_ms,
        speedup=speedup,
        cpu_operators=reply.on_cpu,
        outputs=outputs,
        agrees=all(each.agrees for each in outputs) if outputs else None,
        needs_cudnn=needs_cudnn,
        reason=reason,
        recommendation=f"Only the CPU was tested. {reason.message}" if no_cuda else reason.message,
        cuda_available=not no_cuda,
    )


_CPU_BUILD = Reason("cpu_build", "This environment has no GPU build.", "Run `imprint-setup --profile auto`.")


def _agrees(output: _Measured, precision: Precision) -> bool:
    if output.exact:
        return output.equal_share >= _EQUAL_SHARE
    if output.max_error is None or output.cosine is None:
        return False
    share, cosine = TOLERANCES[precision]
    return output.max_error <= _NEGLIGIBLE or (output.max_error <= share * output.scale and output.cosine >= cosine)


def _judge(reply: _Reply, outputs: list[Output], speedup: float | None, precision: Precision, cause: str) -> Reason:
    if wrong := [each.name for each in outputs if not each.agrees]:
        message = f"Do not use the GPU for this model: CUDA's {', '.join(wrong)} differs from the CPU's."
        return Reason("outputs_differ", message, "Run `imprint-setup doctor`, and try real data with --inputs.")
    if speedup is None:
        fix = "Add cuDNN with `imprint-setup --without none`." if "cuDNN" in cause else "Run `imprint-setup doctor`."
        return Reason("model_fails_on_cuda", f"This model fails on CUDA ({cause}).", fix)
    if speedup < _WORTH_IT or reply.on_cuda == {}:
        fix = (
            "Try its fp32 or fp16 export on the GPU."
            if precision == "quantized"
            else "A larger batch (--shape) may change that."
        )
        return Reason("gpu_no_faster", "Keep this model on CPU: the GPU is no faster at this size.", fix)
    lean = "It needs no cuDNN: `imprint-setup --without cudnn` would do." if reply.runs_without_cudnn else None
    return Reason("gpu_faster", f"Use the GPU: the answers agree, and it is {speedup:.1f} times as fast.", lean)


def _unusable(model: Path, reply: _Reply, cause: str) -> SetupError:
    if reply.stage in ("start", "load"):
        fix = "Check that it is a whole ONNX file, with any external data beside it."
        return SetupError("model_invalid", f"{model} cannot be loaded: {cause}.", fix)
    shapes = ", ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in reply.inputs.items())
    return SetupError(
        "inputs_invalid",
        f"{model} does not run on {shapes}: {cause}." if shapes else f"{cause}.",
        "Give sizes with --shape NAME=1x3x224x224 or --shape DIMENSION=32, or real data with --inputs FILE.npz.",
    )
