"""Runs pip-compile, kept apart from this machine's constraints and local wheels."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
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
    """Versions only. Asked for hashes, pip-compile would download every platform's wheel."""
    given, narrow, output = scratch / "requirements.in", scratch / "limits.txt", scratch / "pins.txt"
    roots = [requirement for _, requirement in wanted.roots if any_needs(targets, requirement)]
    given.write_text("".join(f"{requirement}\n" for requirement in roots), encoding="utf-8")
    narrow.write_text("".join(f"{name}{limit}\n" for name, limit in limits.items()), encoding="utf-8")
    output.write_text("".join(f"{name}=={version}\n" for name, version in preferred.items()), encoding="utf-8")
    command = [sys.executable, "-m", "piptools", "compile", str(given), "-c", str(narrow), "-o", str(output)]
    command += ["--no-config", "--quiet", "--allow-unsafe", "--strip-extras", "--no-annotate", "--no-emit-options"]
    command += ["--cache-dir", str(scratch)]
    with _where_to_look(catalogue, targets) as settings:
        run = Child(command, _TIMEOUT, env=_pip_variables(settings, scratch), with_stderr=True).wait()
    if run.code != 0:
        raise _failure(run.text, wanted, catalogue)
    pins = {}
    for _, line in logical_lines(output.read_text(encoding="utf-8")):
        with suppress(InvalidRequirement):
            pin = Requirement(line)
            pins[canonical(pin.name)] = Version(next(iter(pin.specifier)).version)
    return pins


def _failure(output: str, wanted: Requirements, catalogue: Catalogue) -> SetupError:
    fix = "Loosen the requirements. Only releases with a wheel for every required platform can be chosen."
    missing = re.search(r"(?:satisfies the requirement|No matching distribution found for) (\S+)", output)
    with suppress(InvalidRequirement):
        requirement = Requirement(missing[1] if missing else "")
        name = canonical(requirement.name)
        if has_only_source_code(catalogue.index, name, requirement.specifier, catalogue.markers):
            return SetupError(
                "resolution_failed",
                f"{requirement} is published only as source code, and a lock holds only wheels.",
                f'Build one with `pip wheel --no-deps "{requirement}" -w wheels`, and add `--wheelhouse wheels` here '
                "and when installing. Or leave it out, and install it with pip beside the lock.",
            )
        if only := only_index_for(catalogue.index, name, catalogue.markers):
            fix += f" By uv's configuration, {name} comes only from {only}; [tool.uv.sources] can name another index."
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line.removeprefix("ERROR: ") for line in lines if line.startswith("ERROR")] or lines[-1:]
    return SetupError(
        "resolution_failed",
        f"pip-compile could not resolve {wanted.name}: {hide_addresses(' '.join(errors))[:600] or 'it timed out'}",
        fix,
    )


@contextmanager
def _where_to_look(catalogue: Catalogue, targets: Sequence[Target]) -> Iterator[dict[str, str]]:
    """pip's settings for it. Plain folders have no ranks, so pip reads them itself: that works without loopback too."""
    sources = catalogue.index.sources
    folders = [source.url for source in sources.having(Role.WHEELHOUSE, Role.LINKS) if source.is_local]
    if len(folders) == len(sources.places):
        yield {"NO_INDEX": "1", "FIND_LINKS": " ".join(folders)}
    else:
        with stub_index(catalogue, targets) as address:
            yield {"INDEX_URL": address}


def _pip_variables(where: dict[str, str], scratch: Path) -> dict[str, str]:
    """Variables and not arguments, so that the index's address stays out of the process list."""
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
    return variables | {f"PIP_{name}": value for name, value in settings.items()}
