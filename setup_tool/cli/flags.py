"""Every option, once, and their layout in `--help`. Each is also an IMPRINT_<NAME> variable."""

import functools
import textwrap
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ..errors import SetupError, file_errors
from ..options import PLACEMENTS, PROFILES, SMOKE_TIMEOUT, Options, parsed
from ..providers import FALLBACKS, PLUGINS
from .console import Console

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_GROUPS = {
    "Common options": ["--profile", "--venv", "--python", "--fallback", "--dry-run", "--require-gpu"],
    "What to install": [
        "--placement",
        "--without",
        "--beside",
        "--replace",
        "--locks",
        "--no-autoload",
        "--autoload",
    ],
    "Testing and repair": ["--retry-gpu", "--repair", "--no-smoke", "--smoke-timeout"],
    "Downloads and folders": ["--index-url", "--wheelhouse", "--offline", "--cache-dir", "--data-dir"],
    "Output": ["--json", "--quiet", "--verbose", "--version", "--help"],
}
_ALWAYS_DESCRIBED = ("--require-gpu", "--venv")
# An option on the command line overrules its rival's variable.
_RIVALS = {"venv": "python", "python": "venv", "autoload": "no_autoload", "no_autoload": "autoload"}


def _seconds(value: str) -> float:
    with suppress(ValueError):
        if 0.05 <= float(value) <= 1e6:
            return float(value)
    raise ValueError(f"{value!r} is not a number of seconds from 0.05 to 1000000.")


def examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  imprint-setup {line}".rstrip() for line in lines)


def option(*names: str, help: str, **settings: Any) -> Decorator:
    """Without a type or a metavar, it is a switch."""
    variable = next(name for name in names if name.startswith("--"))[2:].upper().replace("-", "_")
    is_flag = {"type", "metavar"}.isdisjoint(settings) or None
    return click.option(*names, help=help, envvar=f"IMPRINT_{variable}", is_flag=is_flag, **settings)


SECONDS = {"type": _seconds, "metavar": "SECONDS", "show_default": True}
FOLDER = {"type": click.Path(file_okay=False, path_type=Path), "metavar": "DIR"}
_FALLBACKS = ", ".join(
    f"{each.lock} ({each.suits or each.title})" for each in FALLBACKS if each.allowed_by == each.lock
)
_PLUGINS = ", ".join(provider.lock for provider in PLUGINS)

WITHOUT = option("--without", metavar="LIST", help="Leave out cudnn, cufft or both; `none` restores them.")
FALLBACK = option("--fallback", metavar="LIST", help=f"Also try {_FALLBACKS}, `all` or `none`.")
BESIDE = option("--beside", metavar="LIST", help=f"A plugin to offer programs beside CUDA: {_PLUGINS}, or `none`.")
LOCKS = option("--locks", **FOLDER, help="The folder of locks.  [default: as saved, else the project's, else shipped]")
DATA_DIR = option("--data-dir", **FOLDER, help="The data folder, for verdicts, saved options and tuned settings.")
CACHE_DIR = option("--cache-dir", **FOLDER, help="Where downloads are kept.  [default: the user's cache folder]")
REQUIRE_GPU = option("--require-gpu", help="Exit 3 unless the GPU is proven.")
REQUIRE_TUNED = option("--require-tuned", help="Exit 3 unless this machine has the project's models tuned.")
DRY_RUN = option("--dry-run", help="Show what would change, and write nothing.")
TEST_LIMIT = option("--smoke-timeout", **SECONDS, default=SMOKE_TIMEOUT, help="How long the smoke test may take.")
ENVIRONMENT = [
    option("--venv", **FOLDER, help="The environment.  [default: VIRTUAL_ENV, else the project's, else ./.venv]"),
    option("--python", type=click.Path(), help="Or a Python, or a pipx program's name. A new --venv is made from it."),
]
SOURCES = [
    option("--index-url", metavar="URL", help="The package index.  [default: pip's]"),
    option("--wheelhouse", **FOLDER, help="A folder of wheels to look in first."),
    option("--offline", help="Use no network."),
]
FLOW = [
    option(
        "--profile",
        type=click.Choice(PROFILES, case_sensitive=False),
        metavar="auto|gpu|cpu",
        help="auto takes the GPU if it works, gpu tests it on every run, and cpu leaves it alone.  "
        "[default: as saved, else auto]",
    ),
    *ENVIRONMENT,
    LOCKS,
    DATA_DIR,
    CACHE_DIR,
    *SOURCES,
    option(
        "--placement",
        type=click.Choice(PLACEMENTS, case_sensitive=False),
        metavar="WHERE",
        help="overlay keeps the GPU build apart from your packages; in-place puts it in site-packages.  "
        "[default: as saved, else auto]",
    ),
    FALLBACK,
    BESIDE,
    WITHOUT,
    option("--no-autoload", help="Leave out the start-up hook, which overlays and tuned settings need."),
    option("--autoload", help="Put the start-up hook back."),
    option("--retry-gpu", help="Run the smoke test again, whatever its last verdict."),
    option("--replace", help="Replace a GPU build, or another vendor's build, that you installed."),
    TEST_LIMIT,
]
ONE_RUN = [
    REQUIRE_GPU,
    option("--repair", help="Check every locked file by hash, and repair it."),
    option("--no-smoke", help="Install without the smoke test, as in an image build."),
    DRY_RUN,
]
_OUTPUT = [
    option("--json", "as_json", help="Print JSON on stdout."),
    option("-q", "--quiet", help="Print only warnings and errors."),
    option("-v", "--verbose", help="Print details too."),
]


def takes(*decorators: Decorator) -> Decorator:
    """Adds these options. The command gets a console, the shared Options, and its own options by name."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def wrapper(as_json: bool, quiet: bool, verbose: bool, **values: Any) -> Any:
            if click.get_current_context().invoked_subcommand:
                return None
            options = _options(values)
            with closing(Console(as_json, quiet, verbose)) as console, file_errors():
                return command(console, options, **values)

        decorated: Callable[..., Any] = wrapper
        for decorator in reversed([*decorators, *_OUTPUT]):
            decorated = decorator(decorated)
        return decorated

    return decorate


def _options(values: dict[str, Any]) -> Options:
    """Takes the shared options out of `values`."""
    source = click.get_current_context().get_parameter_source
    for name, rival in _RIVALS.items():
        if source(name) is ParameterSource.COMMANDLINE and source(rival) is ParameterSource.ENVIRONMENT:
            values[rival] = None
    shared: dict[str, Any] = {"looks_upwards": True, "from_variables": ()}
    for name, value in list(values.items()):
        field = name.removeprefix("no_")
        if field not in Options.__dataclass_fields__:
            continue
        del values[name]
        if value is None or value is False:
            continue
        if field in shared:
            raise SetupError("usage", f"--{field} and --no-{field} contradict each other.", "Give only one.")
        shared[field] = value if field == name else False
        if source(name) is ParameterSource.ENVIRONMENT:
            shared["from_variables"] += (field,)
    return Options(**parsed(shared))


class GroupedOptions(click.Command):
    """Its help has every option of a run, in groups."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if isinstance(self, click.Group):
            self.format_commands(ctx, formatter)
        rows = _help_rows(self, ctx)
        for title, names in _GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([rows[name] for name in names if name in rows], col_max=26)


class OwnOptions(click.Command):
    """For a command that starts with a run. Its help describes its own options, and only names those of the run."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = _help_rows(self, ctx)
        of_the_run = [name for name in chain(*_GROUPS.values()) if name in rows and name not in _ALWAYS_DESCRIBED]
        with formatter.section("Options"):
            formatter.write_dl([row for name, row in rows.items() if name not in of_the_run])
        with formatter.section("Also, as `imprint-setup --help` describes them"):
            lines = textwrap.wrap(" ".join(of_the_run), formatter.width - 2, break_on_hyphens=False)
            formatter.write("".join(f"  {line}\n" for line in lines))


def _help_rows(command: click.Command, ctx: click.Context) -> dict[str, tuple[str, str]]:
    """By the option's long name."""
    rows = {}
    for parameter in command.get_params(ctx):
        row = parameter.get_help_record(ctx)
        if row and isinstance(parameter, click.Option):
            rows[max(parameter.opts, key=len)] = row
    return rows
