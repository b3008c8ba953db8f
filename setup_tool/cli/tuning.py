"""The commands `tune` and `check`, and their text."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from .._plumbing.words import amount, count, duration, sentences, shapes_in_words
from ..environment.access import prepared
from ..errors import SetupError
from ..options import SHIPPED, Options
from ..project.search import project_around, start_folder
from ..project.table import Table, read_table
from ..providers import ON_CPU, provider_named
from . import flags
from .console import Console
from .flags import OwnOptions, examples, option, takes
from .render import FAULT, NO_GPU, OK, row, show, table

if TYPE_CHECKING:
    from ..documents.reports import Checked, Forgotten, ModelResult, Output, Timing, Tuned

Reply = TypeVar("Reply", "Checked", "Forgotten", "Tuned")
_ANSWERS = {True: "right", False: "DIFFER", None: "-"}
_SPINNING = {"in_calls": "no spinning between calls", "never": "no spinning"}
_NEED = {True: "needed", False: "not needed", None: None}
_BETWEEN_SHAPES = re.compile(r"(?<=\d),(?=[^,=]*[^\d,=][^,=]*=)")  # a comma can also stand between sizes
_TONE_OF_ADVICE = {"gpu_faster": "good", "outputs_differ": "error", "model_fails_on_cuda": "error"}


class _TakesACommand(OwnOptions):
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
        "tune -- uvicorn app:api        # use it, then Ctrl-C",
        "tune --share -- python app.py  # for the team too",
        "tune --auto                    # programs tune themselves",
        "tune --forget                  # undo it",
    ),
)
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
@takes(
    option("--long-running", help="Count only the calls, and not the time to start, as for a server."),
    option("--verify", help="Run the command again with the settings, and keep them only if it is no slower."),
    option("--share", help="Write the settings to the project's imprint-tuned.json too, to be committed."),
    option("--auto", help="From now on, have programs record their first calls and be tuned in the background."),
    option("--no-auto", help="Stop programs from tuning themselves."),
    option("--forget", help="Drop the setting of the model that follows, or of every model."),
    option("--timeout", **flags.SECONDS, default=900, help="How long the measuring after the command may take."),
    flags.REQUIRE_GPU,
    *flags.FLOW,
)
def tune(
    console: Console, options: Options, words: tuple[str, ...], forget: bool, auto: bool, no_auto: bool, **given: Any
) -> int:
    """Make a program faster, with no change to its code.

    It runs the command once, replays each model's real inputs with other threads and on any GPU, and saves the best
    setting. Every program in the environment then gets that for this model. With no command, it runs the
    project's tune-command.
    """
    if [forget, auto, no_auto].count(True) > 1 or (forget and given["share"]):
        message = "--forget, --auto and --no-auto exclude each other, and so do --forget and --share."
        raise SetupError("usage", message, "Give only one.")
    if forget:
        from ..tune.forget import forget as forget_models

        _show(console, forget_models(words, options, console.progress), _show_forgotten)
        return OK
    if auto or no_auto:
        options = replace(options, tune="auto" if auto else "off")
        if not (words or given["share"]):
            return _switch(console, options)
    if not words:
        options, words = _projects_command(options)
        while words and words[0] in ("--long-running", "--verify", "--"):
            given |= {words[0][2:].replace("-", "_"): True} if words[0] != "--" else {}
            words = words[1:]
    if not words and given["share"] and not options.tune:
        from ..tune.forget import share_all

        _show(console, share_all(options, console.progress), _show_forgotten)
        return OK
    if not words:
        fix = "For example: `imprint-setup tune -- python app.py`. Or set tune-command in [tool.imprint-setup]."
        raise SetupError("usage", "tune needs a command to run.", fix)
    from ..tune import run as command

    request = command.Request(words, stdout_to_stderr=console.as_json, **given)
    reply = command.tune(request, options, console.progress)
    _show(console, reply, _show_tuned)
    if reply.command_seconds is None:
        return NO_GPU
    ended_otherwise = reply.verification and not reply.verification.ended_as_before
    return FAULT if ended_otherwise or reply.reason.code in ("no_sessions", "no_calls") else OK


def _switch(console: Console, options: Options) -> int:
    """`--auto` and `--no-auto` are saved by a run, as other options are."""
    with prepared(options, console.progress) as environment:
        from ..install.set_up import set_up

        search = environment.search
        if search and not (environment.exists or search.project or search.tool):  # no program would run in a new one
            environment.require()
        code = show(console, set_up(options, environment, console.progress).to_dict(), options.require_gpu)
    on = "A program now keeps a few of its inputs in the cache, until it has ended and its models are tuned."
    row(console, "Tuning", on if options.tune == "auto" else "Programs no longer tune themselves. Their settings stay.")
    return code


def _projects_command(options: Options) -> tuple[Options, tuple[str, ...]]:
    """It runs in the folder of its pyproject.toml, which becomes ours."""
    project = project_around(start_folder())
    table = read_table(project) if project else Table()
    if not (table.path and "tune_command" in table.values):
        return options, ()
    paths: dict[str, Any] = {}
    for name, path in vars(options).items():
        if isinstance(path, Path) and (name, str(path)) != ("locks", SHIPPED):
            is_a_program = name == "python" and len(path.parts) <= 1  # on PATH
            paths[name] = path if is_a_program else path.absolute()
    os.chdir(table.path.parent)
    return replace(options, **paths), tuple(table.values["tune_command"])


def _shapes(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, list[int]]:
    shapes = {}
    for value in chain(*map(_BETWEEN_SHAPES.split, values)):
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
    flags.CACHE_DIR,
    flags.DATA_DIR,
)
def check(console: Console, options: Options, **given: Any) -> int:
    """Test a model on the GPU, and find its best setting."""
    from ..tune.check import Request, check

    request = Request(**given)
    if request.shapes and request.inputs:
        raise SetupError("usage", "--inputs already has shapes, so --shape has nothing to set.", "Give only one.")
    result = check(request, options, console.progress)
    _show(console, result, _show_checked)
    if len(result.settings) == 1:
        return NO_GPU
    return OK if result.reason.code in ("gpu_faster", "gpu_no_faster") else FAULT


def _show(console: Console, reply: Reply, as_text: Callable[[Console, Reply], None]) -> None:
    for warning in reply.warnings:
        console.warn(warning)
    as_text(console, reply)
    console.document(reply.to_dict())


def _table(console: Console, heads: list[str], rows: list[list[str]]) -> None:
    console.line()
    table(console, [heads, *rows])
    console.line()


def _memory(size: int | None) -> str:
    return amount(size) if size else "-"


def _show_tuned(console: Console, reply: Tuned) -> None:
    advice = sentences(reply.reason.message, reply.reason.fix)
    is_done = reply.reason.code in ("tuned", "nothing_tuned")
    if reply.command_seconds is None:
        refusal = "--require-gpu was given, and no GPU is proven, so the command was not run."
        console.warn(refusal, advice, f"[{reply.reason.code}]")
    elif not is_done:
        console.warn(advice)
    if reply.models:
        _show_models(console, reply)
    _show_shared(console, reply.shared_file)
    if is_done:
        row(console, "Done", advice, tone="good")


def _show_models(console: Console, reply: Tuned) -> None:
    names = {model.model: os.path.basename(model.model) for model in reply.models}
    if len(set(names.values())) < len(names):  # only their folders tell some apart
        names = {path: path for path in names}
    heads = ["Model", "Calls", "Was on", "Now on", "Before", "After", "Answers", "GPU memory"]
    columns = len(heads) if reply.has_gpu else -2
    _table(console, heads[:columns], [_cells(names[model.model], model)[:columns] for model in reply.models])
    if reply.judged_by == "later_calls":
        row(console, "Times", "are for one call, once the program is running.")
    else:
        row(console, "Times", "are for this whole run: loading the model, and all its calls.")
    changed = [model for model in reply.models if model.tuned and _changes(model)]
    row(console, "Changes", *(f"{names[model.model]}: {', '.join(_changes(model))}." for model in changed))
    row(console, "Stays", *_reasons([model for model in reply.models if model.reason.code != "tuned"], names))
    row(console, "Note", *_notes(reply, names))
    runs = reply.verification
    if runs:
        calls = "The tuned models' calls" + (", which decide," if reply.judged_by == "later_calls" else "")
        of_command = _took("The command", runs.before_seconds, runs.after_seconds)
        of_calls = _took(calls, runs.calls_before_seconds, runs.calls_after_seconds)
        row(console, "Verified" if runs.kept else "Two runs", of_command, of_calls)


def _reasons(models: list[ModelResult], names: dict[str, str]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for model in models:
        by_reason.setdefault(sentences(model.reason.message, model.reason.fix), []).append(names[model.model])
    return [f"{', '.join(its_models)}: {reason}" for reason, its_models in by_reason.items()]


def _cells(name: str, model: ModelResult) -> list[str]:
    after = _place(model.provider)
    if model.tuned and model.provider == model.before.provider:
        after += ", tuned"
    return [
        name,
        f"{model.calls:,}",
        _place(model.before.provider),
        after,
        duration(model.before_ms),
        duration(model.after_ms),
        _answers(model),
        _memory(model.gpu_memory_bytes),
    ]


def _changes(model: ModelResult) -> list[str]:
    """All but its provider, in plain words."""
    from ..user_python.graphs.rewrites import REWRITES

    changes = [rewrite.words for rewrite in REWRITES if rewrite.name in model.rewrites]
    if model.cuda_graphs:
        changes.append("a CUDA graph for each shape that recurs")
    if model.threads:
        changes.append(count(model.threads, "thread"))
    if model.spinning:
        changes.append(_SPINNING[model.spinning])
    provider = provider_named(model.provider) or ON_CPU
    for detail in model.setting._replace(rewrites=[], cuda_graphs=False, threads=0, spinning="").details:
        changes.append(provider.option_words.get(detail, detail))
    return changes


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
    notes = _reasons([model for model in reply.models if model.reason.code == "tuned" and model.holds_for], names)
    for model in reply.models:
        name = names[model.model]
        if model.reason.code == "tuned" and not model.holds_for and (model.calls_to_pay or 0) > model.sessions:
            notes.append(f"{name} starts slower on the GPU, which pays after about {model.calls_to_pay:,} calls.")
    for folder in {Path(model.copy_file).parents[1] for model in reply.models if model.copy_file}:
        notes.append(f"Rewritten copies, with the models' weights, lie in {folder} until `tune --forget`.")
    if reply.unneeded:
        option = f"--without {','.join(reply.unneeded)}"
        notes.append(f"As it runs here, it would work with `{option}`, which shortens a new install's download.")
    return notes


def _took(what: str, before: float, after: float | None) -> str | None:
    return f"{what} took {duration(before * 1000)} before and {duration(after * 1000)} after." if after else None


def _show_forgotten(console: Console, reply: Forgotten) -> None:
    row(console, "Forgotten", *dict.fromkeys(setting.model for setting in reply.forgotten))
    row(console, "Still tuned" if reply.forgotten else "Tuned", *dict.fromkeys(each.model for each in reply.models))
    _show_shared(console, reply.shared_file)
    if not (reply.forgotten or reply.models):
        row(console, "Done", "No model is tuned in this environment.", tone="good")
        row(console, "Next", "For a program of pipx or `uv tool`, add `--python PROGRAM`.")


def _show_shared(console: Console, file: str | None) -> None:
    if file:
        row(console, "Shared", f"{file} is up to date for this kind of machine. Commit it.")


def _show_checked(console: Console, model: Checked) -> None:
    row(console, "Model", f"{model.model} ({model.precision})")
    row(console, "Inputs", shapes_in_words(model.inputs))
    row(console, "GPU", model.gpu)
    if model.cpu_operators is not None:
        operators = ", ".join(f"{name} x{number}" for name, number in model.cpu_operators.items())
        row(console, "Left on CPU", operators or "nothing")
    row(console, "Outputs", *map(_agreement, model.outputs))
    row(console, "cuDNN", _NEED[model.needs_cudnn])
    heads = ["Median time", "One shape", "Changing", "First answer", "GPU memory", "Answers", ""]
    _table(console, heads, [_cells_of_setting(setting, setting == model.best) for setting in model.settings])
    tone = _TONE_OF_ADVICE.get(model.reason.code, "warning")
    row(console, "Advice", sentences(model.recommendation, model.reason.fix), tone=tone)
    row(console, "Use", f"providers={model.providers}")
    if model.saved:
        row(console, "Saved", "imprint_runtime.providers(model_path) now returns that.")


def _agreement(output: Output) -> str:
    line = f"{output.name}: {'agrees' if output.agrees else 'DIFFERS'}"
    if output.cosine is not None:
        line += f" (largest error {output.max_error:.2g}, cosine {output.cosine:.6f})"
    return line


def _cells_of_setting(setting: Timing, is_best: bool) -> list[str]:
    return [
        str(setting.setting),
        duration(setting.ms),
        duration(setting.changing_ms),
        duration(setting.first_answer_ms),
        _memory(setting.gpu_memory_bytes),
        "fails" if setting.error else _ANSWERS[setting.agrees],
        "<- best" if is_best else "",
    ]
