"""Runs the smoke test in the target's interpreter."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from .._plumbing.children import ask
from .._plumbing.redaction import anonymous
from .._plumbing.words import listed
from ..environment.interpreter import Interpreter
from ..host import advisories
from ..messages import Reason
from ..providers import Provider
from ..user_python.imprint_runtime.cuda import HOW_TO_CLEAR, stem_of
from ..user_python.imprint_runtime.decision import first_with_runtime
from .causes import SYSTEM_LIBRARIES_HERE, Cause, Report, defective_operators, name_cause, with_the_drivers_cause

_CAUSED_BY_LIBRARIES = ("wrong_results", "smoke_error", "smoke_crashed", "library_missing", "import_failed")


@dataclass(frozen=True)
class View:
    """The environment as it is about to be, for a child to import from. See `user_python/view.py`."""

    staged: Sequence[str] = ()
    overlay: str | None = None
    leaving: Sequence[str] = ()
    found: str | None = None  # the folder with the runtime, unless that is the environment's own
    plugins: Sequence[str] = ()  # their overlays

    def as_request(self, python: Interpreter) -> dict[str, Any]:
        found = self.found or first_with_runtime([*self.staged, *python.own_sites_first])
        return asdict(self) | {"found": found, "sites": python.sites_of_programs}


@dataclass(frozen=True)
class SmokeResult:
    failure: Cause | None = None
    checks: dict[str, str] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)  # as in their wheels, if they come from one
    warnings: Sequence[Reason] = ()
    foreign: Sequence[str] = ()  # other copies of the chosen libraries, loaded or within the loader's reach
    fails_with: Sequence[str] = ()  # the same, once they are known to make the test fail

    @property
    def ran_on_cpu(self) -> bool:
        return self.checks.get("cpu") == "passed"


@dataclass(frozen=True)
class SmokeTest:
    python: Interpreter
    provider: Provider
    timeout: float
    cudnn: bool = True
    env: Mapping[str, str] = field(default_factory=dict)
    write_bytecode: bool = False

    def run(self, view: View, variables: Mapping[str, str] | None = None) -> SmokeResult:
        """Each run has a child of its own."""
        request = {
            "view": view.as_request(self.python),
            "provider": self.provider.name,
            "plugin": self.provider.plugin_module,
            "skipped": self.provider.skipped_checks,
            "cudnn": self.cudnn,
            "system_libraries": SYSTEM_LIBRARIES_HERE,
        }
        env, flags = {**self.env, **(variables or {})}, [] if self.write_bytecode else ["-B"]
        python = self.python.executable
        child = ask(python, "smoke.answer", request, self.timeout, env=env, flags=flags, is_long_lived=True).wait()
        report = Report(**child.reply() or {})

        failure = name_cause(report, child.code, windows=os.name == "nt", memory_limited=_is_memory_limited())
        if failure and self.provider.is_cuda:
            failure = with_the_drivers_cause(failure, self.python)
        libraries, strays = _by_origin(report, [*self.python.sites_of_programs, *view.staged, view.overlay])
        chosen = set(map(stem_of, report.chosen))
        foreign = report.foreign + [path for path in strays if stem_of(path) in chosen]
        warnings = _warnings(report, self.provider, strays)
        return SmokeResult(failure, report.checks, libraries, warnings, foreign=list(dict.fromkeys(foreign)))


def _by_origin(report: Report, roots: Sequence[str | None]) -> tuple[dict[str, str], list[str]]:
    """Where each loaded library is, and the paths of those that did not come from the environment."""
    folders = {}
    for root in filter(None, roots):
        for top in ("nvidia", ""):  # `nvidia` can be a link to a larger disk
            folders[os.path.realpath(os.path.join(root, top))] = top
    chosen = set(map(os.path.realpath, report.chosen))  # which may be in a conda environment's `lib`
    libraries, strays = {}, []
    for name, path in report.libraries.items():
        real = Path(os.path.realpath(path))
        folder = next(filter(real.is_relative_to, folders), None)
        libraries[name] = Path(folders[folder], real.relative_to(folder)).as_posix() if folder else anonymous(path)
        if not folder and str(real) not in chosen:
            strays.append(path)
    return libraries, strays


def _is_memory_limited() -> bool:
    if sys.platform == "win32":
        return False
    import resource

    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return any(limit != resource.RLIM_INFINITY for limit in limits)


def _warnings(report: Report, provider: Provider, strays: list[str]) -> list[Reason]:
    warnings = []
    if report.finished and defective_operators(report.checks):
        fix = "`imprint-setup check MODEL` tells whether a model is affected."
        known, build = advisories.known()["average-pool"], provider.distribution
        if provider.is_cuda and known.affects(report.version, None):
            fix = f"{advisories.how_to_avoid(known, build, report.version)} {fix}"
        elif provider.is_cuda:
            fix = f"The known defect was fixed in {known.fixed}, so this is a new one. {fix}"
        message = "AveragePool with unequal padding or dilation fails on the GPU, or returns wrong numbers."
        warnings.append(Reason("average_pool_defect", message, fix))
    if strays:
        message = f"CUDA libraries came from the system and not from the wheels: {listed(map(anonymous, strays))}."
        fix = "Take that folder out of LD_LIBRARY_PATH, LD_PRELOAD or PATH, or run `imprint-setup --replace`."
        warnings.append(Reason("system_library_loaded", message, fix))
    return warnings


def judged_without_foreign_copies(result: SmokeResult, test: Callable[[Mapping[str, str]], SmokeResult]) -> SmokeResult:
    """Repeats a failed test with variables that leave those copies out. Only that says something of the runtime."""
    failure, foreign = result.failure, result.foreign
    if not (failure and foreign and failure.code in _CAUSED_BY_LIBRARIES):
        return result
    control = test(_variables_without(foreign))
    if not control.failure:
        return replace(control, foreign=foreign, fails_with=foreign)
    if not control.foreign and control.failure.code in (failure.code, "wrong_results"):
        return replace(control, foreign=foreign)
    return replace(result, failure=blaming(foreign, failure.message), fails_with=foreign)


def blaming(foreign: Sequence[str], what_happened: str) -> Cause:
    files = listed(map(anonymous, foreign[:3]))
    message = f"{what_happened} It had another copy of NVIDIA's libraries within reach: {files}."
    return Cause("foreign_library", message, HOW_TO_CLEAR, lasting=False)


def _variables_without(foreign: Sequence[str]) -> dict[str, str]:
    folders, names = set(map(os.path.dirname, foreign)), set(map(os.path.basename, foreign))
    name = "PATH" if os.name == "nt" else "LD_LIBRARY_PATH"
    path = [each for each in os.environ.get(name, "").split(os.pathsep) if os.path.abspath(each) not in folders]
    preloaded = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    kept = [each for each in preloaded if os.path.basename(each) not in names]
    return {name: os.pathsep.join(path), "LD_PRELOAD": " ".join(kept)}
