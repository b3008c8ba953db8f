"""Runs pip-compile, kept apart from this machine's constraints and local wheels."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from .._plumbing.children import Child
from .._plumbing.redaction import hide_addresses
from ..errors import SetupError
from ..lockfile.lines import logical_lines
from ..packages import canonical
from ..wheels.index import Index
from ..wheels.sources import Sources
from .requirements import Requirements

_TIMEOUT = 3600


def resolve(
    wanted: Requirements,
    limits: Mapping[str, SpecifierSet],
    preferred: Mapping[str, Version],
    index: Index,
    scratch: Path,
) -> dict[str, Version]:
    """Versions only. Asked for hashes, pip-compile would download every platform's wheel."""
    given, narrow, output = scratch / "requirements.in", scratch / "limits.txt", scratch / "pins.txt"
    given.write_text("".join(f"{requirement}\n" for _, requirement in wanted.roots), encoding="utf-8")
    narrow.write_text("".join(f"{name}{limit}\n" for name, limit in limits.items()), encoding="utf-8")
    output.write_text("".join(f"{name}=={version}\n" for name, version in preferred.items()), encoding="utf-8")
    command = [sys.executable, "-m", "piptools", "compile", str(given), "-c", str(narrow), "-o", str(output)]
    command += ["--no-config", "--quiet", "--allow-unsafe", "--strip-extras", "--no-annotate", "--no-emit-options"]
    command += ["--cache-dir", str(scratch)]
    run = Child(command, _TIMEOUT, env=_pip_variables(index.sources, scratch), with_stderr=True).wait()
    if run.code != 0:
        raise _failure(run.text, wanted, index)
    pins = {}
    for _, line in logical_lines(output.read_text(encoding="utf-8")):
        with suppress(InvalidRequirement):
            pin = Requirement(line)
            pins[canonical(pin.name)] = Version(next(iter(pin.specifier)).version)
    return pins


def _failure(output: str, wanted: Requirements, index: Index) -> SetupError:
    missing = re.search(r"(?:satisfies the requirement|No matching distribution found for) (\S+)", output)
    with suppress(InvalidRequirement):
        requirement = Requirement(missing[1] if missing else "")
        name = canonical(requirement.name)
        index.everything(name)  # an index that refused us is the cause
        if index.has_only_source(name, requirement.specifier):
            return SetupError(
                "resolution_failed",
                f"{requirement} is published only as source code, and a lock holds only wheels.",
                f'Build one with `pip wheel --no-deps "{requirement}" -w wheels`, and add `--wheelhouse wheels` here '
                "and when installing. Or leave it out, and install it with pip beside the lock.",
            )
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line.removeprefix("ERROR: ") for line in lines if line.startswith("ERROR")] or lines[-1:]
    return SetupError(
        "resolution_failed",
        f"pip-compile could not resolve {wanted.name}: {hide_addresses(' '.join(errors))[:600] or 'it timed out'}",
        "Loosen the requirements. Only releases with a wheel for every required platform can be chosen.",
    )


def _pip_variables(sources: Sources, scratch: Path) -> dict[str, str]:
    """Variables and not arguments, so that a password in an address stays out of the process list."""
    indexes = [place.url.replace(" ", "%20") for place in sources.places if place.is_index]
    settings = {
        "CONFIG_FILE": os.devnull,
        "ONLY_BINARY": ":all:",
        "NO_INPUT": "1",
        "NO_INDEX": None if indexes else "1",
        "INDEX_URL": " ".join(indexes[:1]),
        "EXTRA_INDEX_URL": " ".join(indexes[1:]),
        "FIND_LINKS": " ".join(place.url for place in sources.places if not place.is_index),
        "TRUSTED_HOST": " ".join(sources.trusted_hosts),
        "PROXY": sources.proxy,
        "CERT": sources.cert,
        "CLIENT_CERT": sources.client_cert,
        "TIMEOUT": str(sources.timeout),
        "RETRIES": str(sources.retries),
        "CACHE_DIR": str(scratch),
        "DISABLE_PIP_VERSION_CHECK": "1",
    }
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    return inherited | {"TMPDIR": str(scratch)} | {f"PIP_{name}": value for name, value in settings.items() if value}
