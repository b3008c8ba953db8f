"""Runs pip-compile, kept apart from this machine's constraints and local wheels."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from .._plumbing.children import Child
from .._plumbing.redaction import hide_addresses
from ..errors import SetupError
from ..lockfile.lines import logical_lines
from ..packages import canonical
from ..wheels.ranks import has_only_source_code, only_index_for
from ..wheels.source import Role
from .closure import Catalogue
from .requirements import Requirements
from .stub_index import stub_index
from .targets import Target, any_needs

_TIMEOUT = 3600


def resolve(
    wanted: Requirements,
    limits: Mapping[str, SpecifierSet],
    preferred: Mapping[str, Version],
    catalogue: Catalogue,
    targets: Sequence[Target],
    scratch: Path,
) -> dict[str, Version]:
    """The versions that pip-compile chooses. Asked for hashes too, it would download every platform's wheel."""
    input_file = scratch / "requirements.in"
    limits_file = scratch / "limits.txt"
    pins_file = scratch / "pins.txt"
    roots = [str(requirement) for _, requirement in wanted.roots if any_needs(targets, requirement)]
    _write_lines(input_file, roots)
    _write_lines(limits_file, [f"{name}{limit}" for name, limit in limits.items()])
    _write_lines(pins_file, [f"{name}=={version}" for name, version in preferred.items()])

    command = [sys.executable, "-m", "piptools", "compile", str(input_file)]
    command += ["-c", str(limits_file), "-o", str(pins_file)]
    command += ["--no-config", "--quiet", "--allow-unsafe", "--strip-extras", "--no-annotate", "--no-emit-options"]
    command += ["--cache-dir", str(scratch)]
    with _where_to_look(catalogue, targets) as settings:
        run = Child(command, _TIMEOUT, env=_pip_variables(settings, scratch), with_stderr=True).wait()
    if run.code != 0:
        raise _failure(run.text, wanted, catalogue)
    return _read_pins(pins_file)


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def _read_pins(path: Path) -> dict[str, Version]:
    pins = {}
    for _, line in logical_lines(path.read_text(encoding="utf-8")):
        with suppress(InvalidRequirement):
            pin = Requirement(line)
            pins[canonical(pin.name)] = Version(next(iter(pin.specifier)).version)
    return pins


def _failure(output: str, wanted: Requirements, catalogue: Catalogue) -> SetupError:
    """The error for a failed run of pip-compile, with the cause where the index can tell it."""
    fix = "Loosen the requirements. Only releases with a wheel for every required platform can be chosen."
    requirement = _unmet_requirement(output)
    if requirement is not None:
        name = canonical(requirement.name)
        if has_only_source_code(catalogue.index, name, requirement.specifier, catalogue.markers):
            return SetupError(
                "resolution_failed",
                f"{requirement} is published only as source code, and a lock holds only wheels.",
                f'Build one with `pip wheel --no-deps "{requirement}" -w wheels`, and add `--wheelhouse wheels` here '
                "and when installing. Or leave it out, and install it with pip beside the lock.",
            )
        only = only_index_for(catalogue.index, name, catalogue.markers)
        if only:
            fix += f" By uv's configuration, {name} comes only from {only}; [tool.uv.sources] can name another index."
    cause = hide_addresses(" ".join(_error_lines(output)))[:600] or "it timed out"
    return SetupError("resolution_failed", f"pip-compile could not resolve {wanted.name}: {cause}", fix)


def _unmet_requirement(output: str) -> Requirement | None:
    """The requirement that pip says it found no release for."""
    match = re.search(r"(?:satisfies the requirement|No matching distribution found for) (\S+)", output)
    if not match:
        return None
    try:
        return Requirement(match[1])
    except InvalidRequirement:
        return None


def _error_lines(output: str) -> list[str]:
    """The lines that pip marks as errors, or else the last line."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line.removeprefix("ERROR: ") for line in lines if line.startswith("ERROR")]
    return errors or lines[-1:]


@contextmanager
def _where_to_look(catalogue: Catalogue, targets: Sequence[Target]) -> Iterator[dict[str, str]]:
    """The settings that tell pip where the wheels are.

    Plain folders have no ranks, so pip reads them itself: that works without loopback too.
    """
    sources = catalogue.index.sources
    folders = [source.url for source in sources.having(Role.WHEELHOUSE, Role.LINKS) if source.is_local]
    if len(folders) == len(sources.places):
        yield {"NO_INDEX": "1", "FIND_LINKS": " ".join(folders)}
    else:
        with stub_index(catalogue, targets) as address:
            yield {"INDEX_URL": address}


def _pip_variables(where: dict[str, str], scratch: Path) -> dict[str, str]:
    """pip-compile's environment. The settings are variables so that the index's address is not in the process list."""
    settings = where | {
        "CONFIG_FILE": os.devnull,
        "ONLY_BINARY": ":all:",
        "NO_INPUT": "1",
        "TIMEOUT": str(_TIMEOUT),  # our own requests to the real sources have the timeouts and retries
        "RETRIES": "0",
        "CACHE_DIR": str(scratch),
        "DISABLE_PIP_VERSION_CHECK": "1",
    }
    variables = {"TMPDIR": str(scratch), "no_proxy": "*"}
    for name, value in os.environ.items():
        if not name.startswith("PIP_") and not name.lower().endswith("_proxy"):
            variables.setdefault(name, value)
    for name, value in settings.items():
        variables[f"PIP_{name}"] = value
    return variables
