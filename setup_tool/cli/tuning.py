"""The commands `tune` and `check`, and their text."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .._plumbing.words import amount, count, duration, sentences, shapes_in_words
from ..errors import SetupError
from ..options import Options
from ..providers import ON_CPU, provider_named
from . import flags
from .console import Console
from .flags import GroupedOptions, examples, option, takes
from .render import FAULT, NO_GPU, OK, row, table

if TYPE_CHECKING:
    from ..documents.reports import Checked, Forgotten, ModelResult, Output, Timing, Tuned, Verification

_ANSWERS = {True: "right", False: "DIFFER", None: "-"}
_TONE_OF_ADVICE = {"gpu_faster": "good", "outputs_differ": "error", "model_fails_on_cuda": "error"}
_LIBRARIES = {"cudnn": "cuDNN", "cufft": "cuFFT"}


class _TakesACommand(GroupedOptions):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """What follows the command's first word is the command's. A model to forget can have options after it."""
        ctx.allow_interspersed_args = False
        before_the_command = self.make_parser(ctx).parse_args(list(args))[0]
        ctx.allow_interspersed_args = before_the_command.get("forget") is True
        return super().parse_args(ctx, args)


@click.command(
    cls=_TakesACommand,
    epilog=examples(
        "tune -- python app.py input.png",
        "tune --long-running -- uvicorn app:api   # use it, then Ctrl-C",
        "tune --forget",
    ),
)
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
@takes(
    option("--long-running", help="Count only the calls, and not the time to start, as for a server."),
    option("--verify", help="Run the command again with the settings, and keep them only if it is no slower."),
    option("--forget", help="Drop the setting of the model that follows, or of every model."),
    option("--timeout", **flags.SECONDS, default=900, help="How long the measuring after the command may take."),
    *flags.FLOW,
)
def tune(
    console: Console,
    options: Options,
    words: tuple[str, ...],
    long_running: bool,
    verify: bool,
    forget: bool,
    timeout: float,
) -> int:
    """Make a program faster, with no change to its code.

    It runs the command once, replays each model's real inputs on the CPU and the GPU, and saves the best setting.
    Every program in the environment then gets that for this model.
    """
    if forget:
        from ..tune.forget import forget as forget_models

        _show_forgotten(console, forget_models(words, options))
        return OK
    if not words:
        raise SetupError("usage", "tune needs a command to run.", "For example: `imprint-setup tune -- python app.py`.")
    from ..tune import run as command

    request = command.Request(words, long_running, verify, timeout, stdout_to_stderr=console.as_json)
    reply = command.tune(request, options, console.progress)
    _show(console, reply)
    if not reply.has_gpu:
        return NO_GPU
    if reply.reason.code in ("no_sessions", "no_calls"):
        return FAULT
    if reply.verification and not reply.verification.ended_as_before:
        return FAULT
    return OK


def _shapes(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, list[int]]:
    shapes = {}
    for value in (part for each in values for part in re.split(r"(?<=\d),(?=[^,=]*[^\d,=][^,=]*=)", each)):
        match = re.fullmatch(r"(.+)[=:](\d{1,9}(?:[x,]\d{1,9})*)", value)
        if not match:
            raise click.BadParameter(f"{value!r} is neither INPUT=1x3x224x224 nor DIMENSION=32.")
        shapes[match[1]] = [int(size) for size in re.split("[x,]", match[2])]
    return shapes


@click.command(
    epilog=examples(
        "check model.onnx --save",
        "check model.onnx --shape batch_size=32",
        "check model.onnx --inputs short.npz --inputs long.npz",
    )
)
@click.argument("model", type=click.Path(path_type=Path))
@takes(
    option(
        "--shape",
        "shapes",
        multiple=True,
        metavar="NAME=SIZE",
        callback=_shapes,
        help="An input's shape (pixels=1x3x224x224) or a dynamic dimension (batch=32). Repeatable.",
    ),
    option(
        "--inputs", multiple=True, type=click.Path(path_type=Path), metavar="FILE.npz", help="Real inputs. Repeatable."
    ),
    option("--save", help="Keep the best setting, for imprint_runtime.providers(model)."),
    option("--timeout", **flags.SECONDS, default=900, help="How long it may take; it does fewer runs to fit."),
    *flags.ENVIRONMENT,
    flags.DATA_DIR,
)
def check(
    console: Console,
    options: Options,
    model: Path,
    shapes: dict[str, list[int]],
    inputs: tuple[Path, ...],
    save: bool,
    timeout: float,
) -> int:
    """Test a model on the GPU, and find its best setting."""
    from ..tune.check import Request, check

    if shapes and inputs:
        raise SetupError("usage", "--inputs already has shapes, so --shape has nothing to set.", "Give only one.")
    result = check(Request(model, inputs, shapes, timeout, save), options, console.progress)
    _show_checked(console, result)
    if len(result.settings) == 1:
        return NO_GPU
    return OK if result.reason.code in ("gpu_faster", "gpu_no_faster") else FAULT


def _show(console: Console, reply: Tuned) -> None:
    for warning in reply.warnings:
        console.warn(warning)
    advice = sentences(reply.reason.message, reply.reason.fix)
    is_done = reply.reason.code in ("tuned", "nothing_tuned")
    if not reply.has_gpu:
        console.warn("No GPU is known to work here, so the command was not run.", advice, f"[{reply.reason.code}]")
    elif not is_done:
        console.warn(advice)
    if reply.models:
        _show_models(console, reply)
    if is_done:
        row(console, "Done", advice, tone="good")
    console.document(reply.to_dict())


def _show_models(console: Console, reply: Tuned) -> None:
    from ..tune.reply import short_names

    names = short_names([model.model for model in reply.models])
    cells = [["Model", "Calls", "Was on", "Now on", "Before", "After", "Answers", "GPU memory"]]
    cells += [_cells(names[model.model], model) for model in reply.models]
    console.line()
    table(console, cells)
    console.line()
    if reply.judged_by == "later_calls":
        row(console, "Times", "are for one call, once the program is running.")
    else:
        row(console, "Times", "are for this whole run: loading the model, and all its calls.")
    by_reason: dict[str, list[str]] = {}
    for model in reply.models:
        if model.reason.code != "tuned":
            by_reason.setdefault(sentences(model.reason.message, model.reason.fix), []).append(names[model.model])
    row(console, "Stays", *(f"{', '.join(models)}: {reason}" for reason, models in by_reason.items()))
    row(console, "Note", *_notes(reply, names))
    if reply.verification:
        row(console, "Verified" if reply.verification.kept else "Two runs", _verified(reply.verification, reply))


def _cells(name: str, model: ModelResult) -> list[str]:
    after = _place(model.provider)
    if model.tuned and model.provider == model.before.provider:
        after += ", tuned"
    return [
        name,
        f"{model.calls:,}" if model.calls else "-",
        _place(model.before.provider),
        after,
        duration(model.before_ms),
        duration(model.after_ms),
        _answers(model),
        amount(model.gpu_memory_bytes) if model.gpu_memory_bytes else "-",
    ]


def _place(name: str) -> str:
    provider = provider_named(name)
    if provider is None or provider.is_cpu:
        return name.removesuffix("ExecutionProvider")
    return f"GPU ({provider.title})"


def _answers(model: ModelResult) -> str:
    if model.compared is None:
        return "the CPU's" if model.provider == ON_CPU.name else "-"
    if not model.compared:
        return "not compared"
    own = next(setting for setting in model.settings if setting.provider == model.provider)
    if not model.tuned and own.agrees is False:
        return "differ"
    return f"as on CPU in {count(model.compared_calls, 'call')}"


def _notes(reply: Tuned, names: dict[str, str]) -> list[str]:
    notes = []
    for model in reply.models:
        name = names[model.model]
        if model.reason.code == "tuned" and (model.calls_to_pay or 0) > model.sessions:
            notes.append(f"{name} starts slower on the GPU, which pays after about {model.calls_to_pay:,} calls.")
    if reply.unneeded:
        libraries = " or ".join(_LIBRARIES[name] for name in reply.unneeded)
        saving = "nearly halves" if len(reply.unneeded) == len(_LIBRARIES) else "shortens"
        option = f"--without {','.join(reply.unneeded)}"
        notes.append(f"As it runs here, it needs no {libraries}. In a new install, `{option}` {saving} the download.")
    return notes


def _verified(runs: Verification, reply: Tuned) -> str:
    def change(before: float, after: float) -> str:
        return f"{duration(before * 1000)} before and {duration(after * 1000)} after"

    if runs.after_seconds is None:
        return f"The first took {duration(runs.before_seconds * 1000)}, and the second did not end as that did."
    text = f"The command took {change(runs.before_seconds, runs.after_seconds)}."
    if reply.judged_by == "later_calls" and runs.calls_after_seconds:
        calls = change(runs.calls_before_seconds, runs.calls_after_seconds)
        text += f" The tuned models' calls, which decide, took {calls}."
    return text


def _show_forgotten(console: Console, reply: Forgotten) -> None:
    for warning in reply.warnings:
        console.warn(warning)
    row(console, "Forgotten", *(setting.model for setting in reply.forgotten))
    row(console, "Still tuned", *(setting.model for setting in reply.models))
    if not reply.forgotten:
        row(console, "Done", "No model is tuned here.", tone="good")
    console.document(reply.to_dict())


def _show_checked(console: Console, model: Checked) -> None:
    for warning in model.warnings:
        console.warn(warning)
    row(console, "Model", f"{model.model} ({model.precision})")
    row(console, "Inputs", shapes_in_words(model.inputs))
    row(console, "GPU", model.gpu)
    if model.cpu_operators is not None:
        operators = ", ".join(f"{name} x{number}" for name, number in model.cpu_operators.items())
        row(console, "Left on CPU", operators or "nothing")
    row(console, "Outputs", *map(_agreement, model.outputs))
    if model.needs_cudnn is not None:
        row(console, "cuDNN", "needed" if model.needs_cudnn else "not needed")

    cells = [["Median time", "One shape", "Changing", "First answer", "GPU memory", "Answers", ""]]
    for setting in model.settings:
        cells.append(_cells_of_setting(setting, is_best=setting == model.best))
    console.line()
    table(console, cells)
    console.line()

    tone = _TONE_OF_ADVICE.get(model.reason.code, "warning")
    row(console, "Advice", sentences(model.recommendation, model.reason.fix), tone=tone)
    row(console, "Use", f"providers={model.providers}")
    if model.saved:
        row(console, "Saved", "imprint_runtime.providers(model_path) now returns that.")
    console.document(model.to_dict())


def _agreement(output: Output) -> str:
    line = f"{output.name}: {'agrees' if output.agrees else 'DIFFERS'}"
    if output.cosine is not None:
        line += f" (largest error {output.max_error:.2g}, cosine {output.cosine:.6f})"
    return line


def _cells_of_setting(setting: Timing, is_best: bool) -> list[str]:
    return [
        str(setting.setting),
        _milliseconds(setting.ms),
        _milliseconds(setting.changing_ms),
        duration(setting.first_answer_ms),
        amount(setting.gpu_memory_bytes) if setting.gpu_memory_bytes else "-",
        "fails" if setting.error else _ANSWERS[setting.agrees],
        "<- best" if is_best else "",
    ]


def _milliseconds(time: float | None) -> str:
    if time is None:
        return "-"
    return f"{time:.2f} ms" if time >= 0.1 else f"{time:.3f} ms"
