"""The commands. Each imports what it needs when it runs, so that the quick ones stay quick."""

import json
import re
from contextlib import suppress
from pathlib import Path

import click

from .. import api
from ..errors import SetupError
from ..messages import Finding, now, silent
from ..options import PROFILES, Options
from ..version import __version__
from . import flags, render
from .console import Console, echo
from .flags import option, takes
from .signals import Terminated

OK, FAULT, NO_GPU = 0, 1, 3


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  imprint-setup {line}".rstrip() for line in lines)


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Options before a command's name mean what they do after it."""
        valued = {name for p in self.params if isinstance(p, click.Option) and not p.is_flag for name in p.opts}
        for place, word in enumerate(args):
            if word in self.commands and not (place and args[place - 1] in valued):
                return super().parse_args(ctx, [word, *args[:place], *args[place + 1 :]])
        return super().parse_args(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def _set_up(console: Console, options: Options) -> int:
    result = api.run(options, console.progress)
    console.show(result, render.result)
    if options.require_gpu and result.gpu_ruled_out:
        console.warn("--require-gpu was given, and no GPU is proven.")
        return NO_GPU
    return OK


def _exit_code(findings: list[Finding]) -> int:
    return FAULT if any(finding.severity == "error" for finding in findings) else OK


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    subcommand_metavar="[COMMAND]",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog=_examples(
        "                       # the GPU if it works, else the CPU",
        "--venv app --dry-run   # see what would change",
        "--require-gpu --json   # for scripts",
        "doctor                 # why is my GPU not used?",
    ),
)
@takes(*flags.FLOW, *flags.ONE_RUN, click.version_option(__version__, message="%(prog)s %(version)s"))
def cli(console: Console, options: Options) -> int:
    """Put the right ONNX Runtime into a Python environment, and prove that it works.

    With no command, bring the environment to a profile, creating it if it is missing. Every option is also an
    IMPRINT_<NAME> variable.
    """
    return _set_up(console, options)


@cli.command(hidden=True)
@takes(*flags.FLOW, *flags.ONE_RUN)
def setup(console: Console, options: Options) -> int:
    """The same as giving no command."""
    return _set_up(console, options)


@cli.command(epilog=_examples("update", "update --retry-gpu"))
@takes(*flags.FLOW, *flags.ONE_RUN)
def update(console: Console, options: Options) -> int:
    """Run again with the saved profile and options."""
    return _set_up(console, options)


@cli.command(epilog=_examples("status", "status --json --require-gpu"))
@takes(*flags.ENVIRONMENT, flags.LOCKS, flags.DATA_DIR, flags.CACHE_DIR, flags.REQUIRE_GPU)
def status(console: Console, options: Options) -> int:
    """Show the CUDA verdict, and whether it still applies here."""
    result = api.look(options, console.progress)
    console.show(result, render.status)
    return NO_GPU if options.require_gpu and result.device != "cuda" else OK


@cli.command(epilog=_examples("doctor", "doctor --python ~/miniconda3/envs/app/bin/python"))
@takes(*flags.ENVIRONMENT, flags.LOCKS, flags.DATA_DIR, flags.SMOKE_TIMEOUT_FLAG)
def doctor(console: Console, options: Options) -> int:
    """Diagnose any environment, and change nothing."""
    from ..diagnose.doctor import diagnose
    from ..privacy import anonymous
    from . import reports

    try:
        result = diagnose(options, console.progress)
    except SetupError as error:
        raise SetupError(error.code, anonymous(error.message), anonymous(error.fix)) from None
    console.show(result, reports.diagnosis)
    return _exit_code(result.findings)


def _shapes(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, list[int]]:
    shapes = {}
    for value in (part for each in values for part in re.split(r"(?<=\d),(?=[^,=]*[^\d,=][^,=]*=)", each)):
        match = re.fullmatch(r"(.+)[=:](\d{1,9}(?:[x,]\d{1,9})*)", value)
        if not match:
            raise click.BadParameter(f"{value!r} is neither INPUT=1x3x224x224 nor DIMENSION=32.")
        shapes[match[1]] = [int(size) for size in re.split("[x,]", match[2])]
    return shapes


@cli.command(
    epilog=_examples(
        "check model.onnx", "check model.onnx --shape batch_size=32", "check model.onnx --inputs sample.npz"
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
    option("--inputs", type=click.Path(path_type=Path), metavar="FILE.npz", help="Real inputs, by name."),
    option("--timeout", **flags.SECONDS, default=900, help="How long the model's runs may take."),
    *flags.ENVIRONMENT,
)
def check(
    console: Console, options: Options, model: Path, shapes: dict[str, list[int]], inputs: Path | None, timeout: float
) -> int:
    """Is this model right, and faster, on this GPU?"""
    from ..diagnose.check import check
    from . import reports

    if shapes and inputs:
        raise SetupError("usage", "--inputs already has shapes, so --shape has nothing to set.", "Give only one.")
    result = check(model, inputs, shapes, timeout, options, console.progress)
    console.show(result, reports.checked)
    return NO_GPU if not result.cuda_available else OK if result.agrees and result.speedup else FAULT


@cli.command(epilog=_examples("watch", "watch --interval 5 --json"))
@takes(option("--interval", **flags.SECONDS, default=10, help="How often to look."), *flags.FLOW)
def watch(console: Console, options: Options, interval: float) -> int:
    """Stay running, and update when something changes.

    It follows the locks, the saved profile, the driver, the GPUs and the environment's runtime.
    """
    from ..provision.start import whole_environment

    with suppress(SetupError):  # the first update reports it
        whole_environment(options, silent)
    from ..provision.watch import Watcher, WatchEvent

    def log(event: WatchEvent) -> None:
        if not console.quiet or event.event in ("updated", "failed", "backing_off"):
            echo(
                json.dumps(event.to_dict()) if console.as_json else f"{event.time} {event.event}: {event.message}",
                err=not console.as_json,
            )

    try:
        Watcher(options, interval, api.run, log).run()
    except Terminated:
        log(WatchEvent(now(), "stopped", "Stopped"))
        return OK


@cli.command(epilog=_examples("clean", "clean --dry-run"))
@takes(*flags.ENVIRONMENT, flags.CACHE_DIR, flags.DRY_RUN)
def clean(console: Console, options: Options) -> int:
    """Free the cache, and NVIDIA wheels that nothing uses."""
    from ..provision.start import whole_environment

    environment = whole_environment(options, console.progress)
    from ..provision.clean import clean

    console.show(clean(options, environment, console.progress), render.cleaned)
    return OK


@cli.command(epilog=_examples("lock", "lock --upgrade"))
@takes(
    option("--upgrade", help="Move every pin to the newest release that fits."),
    option(
        "--requirements", **flags.FOLDER, default="requirements", show_default=True, help="Has cpu.txt and gpu.txt."
    ),
    option("--locks", **flags.FOLDER, help="Where to write.  [default: locks, beside the requirements]"),
    flags.CACHE_DIR,
    *flags.SOURCES,
)
def lock(console: Console, options: Options, upgrade: bool, requirements: Path) -> int:
    """Make locks/ from requirements/, then audit them."""
    from ..maintain.refresh import refresh
    from . import reports

    locks = options.locks or requirements.absolute().parent / "locks"
    result = refresh(requirements, locks, upgrade, options, console.progress)
    console.show(result, reports.refreshed)
    return _exit_code(result.findings)


@cli.command(epilog=_examples("audit", "audit --offline --locks path/to/locks"))
@takes(
    option("--locks", **flags.FOLDER, help="The folder of locks.  [default: ./locks, else shipped]"),
    flags.CACHE_DIR,
    *flags.SOURCES,
)
def audit(console: Console, options: Options) -> int:
    """Check the locks' platform coverage and known defects."""
    from ..maintain.audit import audit
    from ..settings import find_locks
    from . import reports

    result = audit(find_locks(options.locks)[0], options, console.progress)
    console.show(result, reports.audit)
    return _exit_code(result.findings)


def _python_version(ctx: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    match = re.fullmatch(r"3\.?(1[1-9]|[2-9]\d)(\.\d+)?", value or "")
    if value and not match:
        raise click.BadParameter(f"{value!r} is not a version from 3.11 on, such as 3.12.")
    return f"3.{match[1]}" if match else None


@cli.command(
    epilog=_examples(
        "bundle usb",
        "bundle usb --platform win_amd64 --python-version 3.12",
        "--offline --wheelhouse usb --locks usb   # over there",
    )
)
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@takes(
    option("--platform", metavar="NAME", help="linux_x86_64, linux_aarch64, win_amd64, win_arm64 or macos_arm64."),
    option("--python-version", metavar="X.Y", callback=_python_version, help="The other machine's Python."),
    option("--profile", type=click.Choice(PROFILES, case_sensitive=False), help="cpu makes a small bundle."),
    option("--no-tool", help="Leave out imprint-setup itself and its dependencies."),
    flags.WITHOUT,
    *flags.ENVIRONMENT,
    flags.LOCKS,
    flags.CACHE_DIR,
    *flags.SOURCES,
)
def bundle(
    console: Console, options: Options, folder: Path, platform: str | None, python_version: str | None, no_tool: bool
) -> int:
    """Collect locks and wheels for a machine with no network."""
    from ..maintain.bundle import bundle
    from . import reports

    console.show(bundle(folder, platform, python_version, not no_tool, options, console.progress), reports.bundle)
    return OK
