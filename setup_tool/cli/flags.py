"""Every option, once, and their layout in `--help`. Each is also an IMPRINT_<NAME> variable."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ..errors import SetupError, file_errors
from ..options import PLACEMENTS, PROFILES, SMOKE_TIMEOUT, Options, parse_beside, parse_fallback, parse_without
from ..providers import FALLBACKS, PLUGINS, Provider
from .console import Console

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_SHARED = [field.name for field in dataclasses.fields(Options)]


FOLDER = {"type": click.Path(file_okay=False, path_type=Path), "metavar": "DIR"}
_GROUPS = {
    "Common options": ["--profile", "--venv", "--python", "--fallback", "--dry-run", "--require-gpu"],
    "What is installed": [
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
_OWN_OPTIONS = "Options"  # those in no group, which only one command has


def _seconds(value: str) -> float:
    with suppress(ValueError):
        if 0.05 <= float(value) <= 1e6:
            return float(value)
    raise ValueError(f"{value!r} is not a number of seconds from 0.05 to 1000000.")


SECONDS = {"type": _seconds, "metavar": "SECONDS", "show_default": True}


def _described(provider: Provider) -> str:
    return f"{provider.allowed_by} ({provider.suits})" if provider.suits else provider.allowed_by


def examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  imprint-setup {line}".rstrip() for line in lines)


def option(*names: str, help: str, **settings: Any) -> Decorator:
    variable = next(name for name in names if name.startswith("--")).partition("/")[0][2:]
    settings.setdefault("is_flag", None if {"type", "metavar"} & set(settings) else True)
    return click.option(*names, help=help, envvar=f"IMPRINT_{variable.upper().replace('-', '_')}", **settings)


_FALLBACKS = ", ".join(_described(provider) for provider in FALLBACKS if provider.allowed_by == provider.lock)


_PLUGINS = ", ".join(provider.lock for provider in PLUGINS)

PROFILE = option(
    "--profile",
    type=click.Choice(PROFILES, case_sensitive=False),
    metavar="auto|gpu|cpu",
    help="auto uses the GPU if it works; gpu tests it on every run.  [default: as saved, else auto]",
)


WITHOUT = option("--without", metavar="LIST", help="Leave out cudnn, cufft or both; `none` restores them.")


FALLBACK = option("--fallback", metavar="LIST", help=f"Also try {_FALLBACKS}, `all` or `none`.")


BESIDE = option("--beside", metavar="LIST", help=f"Offer programs {_PLUGINS} beside CUDA too, or `none`.")


ENVIRONMENT = [
    option("--venv", **FOLDER, help="The environment.  [default: VIRTUAL_ENV, else the project's, else ./.venv]"),
    option(
        "--python",
        type=click.Path(path_type=Path),
        help="An interpreter instead, such as conda's; with --venv, the one to create it from.",
    ),
]


LOCKS = option(
    "--locks",
    **FOLDER,
    help="The lists of exact wheels to install.  [default: as remembered, else the project's, else `shipped`]",
)


DATA_DIR = option("--data-dir", **FOLDER, help="Where test results, saved options and tuned settings are kept.")


CACHE_DIR = option("--cache-dir", **FOLDER, help="Where downloads are kept.  [default: the user's cache folder]")


SOURCES = [
    option("--index-url", metavar="URL", help="The package index.  [default: pip's]"),
    option("--wheelhouse", **FOLDER, help="A folder of wheels to look in first."),
    option("--offline", help="Use no network."),
]


REQUIRE_GPU = option("--require-gpu", help="Exit 3 unless the GPU is proven.")


DRY_RUN = option("--dry-run", help="Show what would change, and write nothing.")


SMOKE_TIMEOUT_FLAG = option(
    "--smoke-timeout", **SECONDS, default=SMOKE_TIMEOUT, help="How long the GPU's test may take."
)


FLOW = [
    PROFILE,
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
    option("--no-autoload", help="Leave out the start-up hook that loads CUDA for programs."),
    option("--autoload", help="Put the hook back."),
    option("--retry-gpu", help="Test the GPU again, whatever happened last time."),
    option("--replace", help="Use the locked build, and not the GPU build or vendor's build that is there."),
    SMOKE_TIMEOUT_FLAG,
]


ONE_RUN = [
    REQUIRE_GPU,
    option("--repair", help="Check every locked file by hash, and repair it."),
    option("--no-smoke", help="Install without testing CUDA, as in an image build."),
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
            with Console(as_json, quiet, verbose) as console, file_errors():
                return command(console, options, **values)

        decorated: Callable[..., Any] = wrapper
        for decorator in reversed([*decorators, *_OUTPUT]):
            decorated = decorator(decorated)
        return decorated

    return decorate


def _options(values: dict[str, Any]) -> Options:
    """Takes the shared options out of `values`."""
    source = click.get_current_context().get_parameter_source
    for one, other in (("venv", "python"), ("autoload", "no_autoload")):
        for flag, variable in ((one, other), (other, one)):
            if source(flag) is ParameterSource.COMMANDLINE and source(variable) is ParameterSource.ENVIRONMENT:
                values[variable] = None
    on, off = values.pop("autoload", None), values.pop("no_autoload", None)
    if on and off:
        raise SetupError("usage", "--autoload and --no-autoload contradict each other.", "Give only one.")
    shared = {name: values.pop(name) for name in _SHARED if name in values}
    for name, parse in (("without", parse_without), ("fallback", parse_fallback), ("beside", parse_beside)):
        if shared.get(name) is not None:
            shared[name] = parse(shared[name])
    from_variables = [name for name in shared if source(name) is ParameterSource.ENVIRONMENT]
    if ParameterSource.ENVIRONMENT is source("autoload" if on else "no_autoload"):
        from_variables.append("autoload")
    return Options(
        **shared,
        autoload=bool(on) if on or off else None,
        smoke=not values.pop("no_smoke", False),
        from_variables=tuple(from_variables),
        looks_upwards=True,
    )


class GroupedOptions(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if isinstance(self, click.Group):
            self.format_commands(ctx, formatter)

        ungrouped = {}
        for parameter in self.get_params(ctx):
            record = parameter.get_help_record(ctx)
            if record and isinstance(parameter, click.Option):
                long_name = max(parameter.opts, key=len)
                ungrouped[long_name] = record

        sections: dict[str, list[tuple[str, str]]] = {_OWN_OPTIONS: []}
        for title, names in _GROUPS.items():
            sections[title] = [ungrouped.pop(name) for name in names if name in ungrouped]
        sections[_OWN_OPTIONS] += ungrouped.values()

        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records, col_max=26)
