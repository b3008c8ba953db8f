"""The commands for those who make and ship locks: `lock`, `audit` and `bundle`."""

import re
from pathlib import Path
from typing import Any

import click

from ..options import PROFILES, Options
from . import flags
from .console import Console
from .flags import examples, option, takes
from .render import OK


def _targets(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str]:
    from ..host.hardware import tables  # it needs `packaging`, and recovery must not

    platforms = [name for name, platform in tables().platforms.items() if platform.builds]
    known = platforms if parameter.name == "platforms" else tables().pythons
    words = [word.strip() for value in values for word in value.split(",")]
    for word in words:
        if word not in (*known, "all"):
            raise click.BadParameter(f"{word!r} is not one of {', '.join(known)} or all.")
    return words


@click.command(epilog=examples("lock --from requirements.txt", "lock --upgrade", "lock --check"))
@takes(
    option(
        "--from",
        "application",
        type=click.Path(dir_okay=False, path_type=Path),
        metavar="FILE",
        help="Your requirements.txt, pyproject.toml or pylock.toml. The runtime is added.",
    ),
    option("--platform", "platforms", multiple=True, metavar="LIST", callback=_targets, help="Only these platforms."),
    option("--python-version", "pythons", multiple=True, metavar="LIST", callback=_targets, help="Only these Pythons."),
    option("--upgrade", help="Move every pin to the newest release that fits."),
    option("--check", "only_check", help="Write nothing; exit 1 if the locks do not match what they were made from."),
    option("--requirements", **flags.FOLDER, help="Has cpu.txt and gpu.txt.  [default: requirements]"),
    option("--locks", **flags.FOLDER, help="Where to write.  [default: the project's, else beside the requirements]"),
    flags.CACHE_DIR,
    *flags.SOURCES,
)
def lock(console: Console, options: Options, only_check: bool, requirements: Path | None, **asked: Any) -> int:
    """Make an application's locks, then audit them."""
    from ..commands.lock import Request, check_locks, make_locks
    from ..state.settings import locks_in_table
    from . import reports

    locks = options.locks
    if not (locks or requirements):
        locks = locks_in_table()
    requirements = requirements or Path("requirements")
    locks = locks or requirements.absolute().parent / "locks"
    request = Request(requirements=requirements, locks=locks, **asked)
    result = (check_locks if only_check else make_locks)(request, options, console.progress)
    reports.locked(console, result)
    return reports.exit_code(result.findings)


@click.command(epilog=examples("audit", "audit --offline --locks path/to/locks"))
@takes(
    option("--locks", **flags.FOLDER, help="The folder of locks.  [default: ./locks, else shipped]"),
    flags.CACHE_DIR,
    *flags.SOURCES,
)
def audit(console: Console, options: Options) -> int:
    """Check the locks' platform coverage and known defects."""
    from ..commands.audit import audit
    from ..state.settings import locks_of_current_project
    from . import reports

    result = audit(locks_of_current_project(options).path, options, console.progress)
    reports.audit(console, result)
    return reports.exit_code(result.findings)


def _python_version(ctx: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    match = re.fullmatch(r"3\.?(1[1-9]|[2-9]\d)(\.\d+)?", value or "")
    if match:
        return f"3.{match[1]}"
    if value:
        raise click.BadParameter(f"{value!r} is not a version from 3.11 on, such as 3.12.")
    return None


@click.command(
    epilog=examples(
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
    flags.FALLBACK,
    flags.BESIDE,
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
    from ..commands.bundle import bundle
    from . import reports

    reports.bundle(console, bundle(folder, platform, python_version, not no_tool, options, console.progress))
    return OK
