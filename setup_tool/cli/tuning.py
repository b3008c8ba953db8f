"""The command `tune`, and its text."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from .._plumbing.words import amount, count, duration, sentences, setting_in_words
from ..errors import SetupError
from ..options import Options
from ..providers import ON_CPU, provider_named
from . import flags
from .console import Console
from .flags import GroupedOptions, examples, option, takes
from .render import FAULT, NO_GPU, OK, row, table

if TYPE_CHECKING:
    from ..documents.tuning import Forgotten, ModelResult, Tuned, Verification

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
        from ..commands.forget import forget as forget_models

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
        return setting_in_words(name, {})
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
