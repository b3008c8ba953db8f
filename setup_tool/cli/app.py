"""The commands and their options. Each imports its module when it runs, so that recovery can come first."""

import itertools
import json
import re
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from .._plumbing import signals
from .._plumbing.redaction import anonymous, hide_addresses
from ..environment.access import prepared, recovered
from ..errors import SetupError
from ..install.memo import Memo
from ..messages import now, silent
from ..options import Options
from ..version import __version__
from . import flags, locking, tuning
from .console import Console, echo, one_line
from .flags import GroupedOptions, OwnOptions, examples, option, takes
from .render import OK

Reply = dict[str, Any]  # a document with its context, as the memo keeps it. `main` shows it.


def run_command(memo: Memo) -> Reply | int:
    """The reply of a command that the memo can repeat, or the exit code of any other."""
    try:
        return cli.main(prog_name="imprint-setup", standalone_mode=False, windows_expand_args=False, obj=memo) or OK
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "imprint-setup"
        message = re.sub(r"\S*@\S*", "...", hide_addresses(error.format_message()))
        raise SetupError("usage", message, f"See `{command} --help`.") from None
    except OSError as error:  # from click's own printing
        Console.lost_output = error
        return OK


class _Commands(GroupedOptions, click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Options before a command's name mean what they do after it."""
        valued = {name for p in self.params if isinstance(p, click.Option) and not p.is_flag for name in p.opts}
        for place, word in enumerate(itertools.takewhile("--".__ne__, args)):
            if word in self.commands and not (place and args[place - 1] in valued):
                args = [word, *args[:place], *args[place + 1 :]]
                break
        if args[:1] == ["install"]:  # for which click would suggest `uninstall`
            raise SetupError("usage", "There is no command `install`.", "To install, run `imprint-setup` by itself.")
        if args[:1] == ["run"]:
            Console.leaves_stdout_alone = True
        elif "--" in args and ctx.obj:  # the memo does not tell apart what follows it
            ctx.obj.switch_off()
        return super().parse_args(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(self.commands, key=lambda name: name != "tune")  # it first, and the others as they are defined


def _memo(console: Console, options: Options, **context: object) -> Memo:
    memo: Memo = click.get_current_context().obj
    output = {"as_json": console.as_json, "quiet": console.quiet, "verbose": console.verbose}
    memo.context = {"console": output, "require_gpu": options.require_gpu, **context}
    memo.context["require_tuned"] = options.require_tuned
    return memo


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    subcommand_metavar="[COMMAND]",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog=examples(
        "                       # the GPU if it works, else the CPU",
        "--dry-run              # the changes, and the download's size",
        "tune -- python app.py  # make my program faster",
        "run -- python app.py   # set up if need be, then run it",
        "doctor                 # why is my GPU not used?",
        "--require-gpu --json   # for scripts",
    ),
)
@takes(*flags.FLOW, *flags.ONE_RUN, click.version_option(__version__, message="%(prog)s %(version)s"))
def cli(console: Console, options: Options) -> Reply:
    """Install the right ONNX Runtime, prove that it works, and make programs faster.

    With no command, set up the environment: on the GPU if that works, else on the CPU. Your own packages stay
    as they are. Every option is also an IMPRINT_<NAME> variable.
    """
    memo = _memo(console, options)
    with prepared(options, console.progress) as environment:
        from ..install.set_up import set_up

        result = set_up(options, environment, console.progress, memo)
    return {**memo.context, "document": result.to_dict()}


@cli.command(
    cls=OwnOptions,
    context_settings={"allow_interspersed_args": False},  # what follows the command's first word is the command's
    epilog=examples("run -- python app.py", "run --require-gpu -- uvicorn app:api"),
)
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
@takes(flags.REQUIRE_GPU, flags.REQUIRE_TUNED, *flags.FLOW)
def run(console: Console, options: Options, words: tuple[str, ...]) -> Reply:
    """Set up if need be, then run a command in the environment.

    Its streams, signals and exit code are its own. With --require-gpu it does not start unless the GPU is proven, and
    a session that asks for the GPU and gets the CPU raises an error. With --require-tuned, so does a session whose
    model `tune` has not seen here.
    """
    if not words:
        raise SetupError("usage", "run needs a command.", "For example: `imprint-setup run -- python app.py`.")
    options = replace(options, command=words)
    signals.stay_interruptible()  # a request to stop must not be lost, and the command started after it
    memo = _memo(console, options, command_starts_at=len(sys.argv) - len(words))
    if Path(memo.cache or "") != Path(options.cache_dir or ""):  # it has taken the command's --cache-dir for ours
        memo.switch_off()
    with prepared(options, console.progress) as environment:
        from ..install.set_up import set_up

        result = set_up(options, environment, console.progress, memo)
    return {**memo.context, "document": result.to_dict()}


@cli.command(epilog=examples("status", "status --json --require-gpu", "status --freeze > running.txt"))
@takes(
    option("--freeze", help="Print the packages that programs get, as name==version lines for a scanner."),
    flags.REQUIRE_GPU,
    flags.REQUIRE_TUNED,
    *flags.ENVIRONMENT,
    flags.LOCKS,
    flags.DATA_DIR,
    flags.CACHE_DIR,
)
def status(console: Console, options: Options, freeze: bool) -> Reply:
    """Show which runtime programs get, and why."""
    from ..commands.status import read_status

    memo = _memo(console, options, freeze=freeze and not console.as_json)  # whose document has the packages
    return {**memo.context, "document": read_status(options, console.progress, memo).to_dict()}


@cli.command(epilog=examples("doctor", "doctor --python ~/miniconda3/envs/app/bin/python"))
@takes(*flags.ENVIRONMENT, flags.TEST_LIMIT, flags.LOCKS, flags.DATA_DIR)
def doctor(console: Console, options: Options) -> int:
    """Diagnose any environment, and change nothing."""
    from ..commands.doctor import diagnose
    from . import reports

    try:
        result = diagnose(options, console.progress)
    except SetupError as error:
        raise SetupError(error.code, anonymous(error.message), anonymous(error.fix)) from None
    reports.diagnosis(console, result)
    return reports.exit_code(result.findings)


@cli.command(cls=OwnOptions, epilog=examples("watch", "watch --interval 5 --json"))
@takes(option("--interval", **flags.SECONDS, default=10, help="How often to look."), *flags.FLOW)
def watch(console: Console, options: Options, interval: float) -> int:
    """Stay running, and update when something changes.

    It follows the locks, the saved profile, the driver, the GPUs and the environment's runtime.
    """
    signals.stay_interruptible()
    with suppress(SetupError):  # the first update reports it
        recovered(options, silent)
    from ..commands.watch import Watcher
    from ..documents.runs import WatchEvent

    def log(event: WatchEvent) -> None:
        if console.quiet and event.event not in ("updated", "failed", "backing_off"):
            return
        if console.as_json:
            echo(json.dumps(event.to_dict()))
        else:
            echo(one_line(f"{event.time} {event.event}: {event.message}"), err=True)

    try:
        Watcher(options, interval, log).run()
    except signals.Terminated:
        log(WatchEvent(time=now(), event="stopped", message="Stopped"))
        Console.lost_output = None  # a log that filled its disk is no failure of the service
        return OK


@cli.command(epilog=examples("clean", "clean --dry-run"))
@takes(flags.DRY_RUN, *flags.ENVIRONMENT, flags.CACHE_DIR)
def clean(console: Console, options: Options) -> int:
    """Free the cache, and GPU packages that nothing uses."""
    from ..commands.clean import clean
    from ..environment.locate import locate_unchecked
    from . import reports

    environment = locate_unchecked(options)  # with none, there is still the cache
    if environment.exists or environment.root.exists():
        environment = recovered(options, console.progress)
    reports.cleaned(console, clean(options, environment, console.progress))
    return OK


@cli.command(epilog=examples("uninstall", "uninstall --dry-run"))
@takes(flags.DRY_RUN, *flags.ENVIRONMENT, flags.LOCKS, flags.DATA_DIR, flags.CACHE_DIR, *flags.SOURCES)
def uninstall(console: Console, options: Options) -> int:
    """Remove what was added; leave a working CPU runtime."""
    environment = recovered(options, console.progress)
    from ..commands.uninstall import uninstall
    from . import reports

    reports.uninstalled(console, uninstall(options, environment, console.progress))
    return OK


# Two more names for giving no command.
_SAME: dict[str, Any] = {"callback": cli.callback, "params": cli.params, "epilog": examples("update --retry-gpu")}
cli.add_command(GroupedOptions("update", help="Run again with the saved profile and options.", **_SAME))
cli.add_command(GroupedOptions("setup", help="The same as giving no command.", hidden=True, **_SAME))
for command in (tuning.tune, tuning.check, locking.lock, locking.audit, locking.bundle):
    cli.add_command(command)
