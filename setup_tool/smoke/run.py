"""Runs the smoke test in the target's interpreter."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from .._plumbing.children import Finished, ask
from .._plumbing.redaction import anonymous
from .._plumbing.words import listed
from ..environment.interpreter import Interpreter
from ..host.advisories import advisory_named, how_to_avoid
from ..messages import Reason
from ..packages import GPU_RUNTIME
from ..providers import Provider
from ..user_python.imprint_runtime.decision import first_with_runtime
from ..user_python.imprint_runtime.loading import HOW_TO_CLEAR, stem_of
from ..user_python.imprint_runtime.names import CUDA
from ..versions import release
from .causes import SYSTEM_LIBRARIES_HERE, Cause, Report, defective_pools, name_cause, with_the_drivers_cause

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
            "parent": os.getpid(),
            "view": view.as_request(self.python),
            "provider": self.provider.name,
            "plugin": self.provider.plugin_module,
            "skipped": self.provider.skipped_checks,
            "cudnn": self.cudnn,
            "system_libraries": SYSTEM_LIBRARIES_HERE,
        }
        env, flags = {**self.env, **(variables or {})}, [] if self.write_bytecode else ["-B"]
        child = ask(self.python.executable, "smoke.answer", request, self.timeout, env=env, flags=flags)
        return _judge(child.wait(), self.python, view, self.provider)


def _judge(run: Finished, python: Interpreter, view: View, provider: Provider) -> SmokeResult:
    report = Report(**run.reply() or {})
    expected, strays = _by_origin(report, [*python.sites_of_programs, *view.staged, view.overlay])
    chosen_stems = set(map(stem_of, report.chosen))
    duplicates = [path for path in strays.values() if stem_of(path) in chosen_stems]
    strays = {name: anonymous(path) for name, path in strays.items()}
    failure = name_cause(report, run.code, windows=os.name == "nt", memory_limited=_is_memory_limited())
    if failure and provider.is_cuda:
        failure = with_the_drivers_cause(failure, python)
    return SmokeResult(
        failure=failure,
        checks=report.checks,
        libraries=expected | strays,
        warnings=_warnings(report, list(strays.values())),
        foreign=list(dict.fromkeys([*report.foreign, *duplicates])),
    )


def _by_origin(report: Report, roots: Sequence[str | None]) -> tuple[dict[str, str], dict[str, str]]:
    """The loaded libraries that came from the environment, and those that came from elsewhere."""
    folders = {}
    for root in filter(None, roots):
        for top in ("nvidia", ""):  # `nvidia` can be a link to a larger disk
            folders[os.path.realpath(os.path.join(root, top))] = top
    chosen = set(map(os.path.realpath, report.chosen))
    expected, strays = {}, {}
    for name, path in report.libraries.items():
        real = Path(os.path.realpath(path))
        folder = next(filter(real.is_relative_to, folders), None)
        if folder:
            expected[name] = Path(folders[folder], real.relative_to(folder)).as_posix()
        elif str(real) in chosen:  # as in a conda environment's `lib`
            expected[name] = anonymous(path)
        else:
            strays[name] = path
    return expected, strays


def _is_memory_limited() -> bool:
    if sys.platform == "win32":
        return False
    import resource

    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return any(limit != resource.RLIM_INFINITY for limit in limits)


def _warnings(report: Report, strays: list[str]) -> list[Reason]:
    warnings = []
    pools = defective_pools(report.checks)
    if pools and report.finished:
        what = "fails on the GPU"
        if pools[0] in report.wrong:
            what = f"returns wrong numbers on the GPU ({pools[0]} gave {report.wrong[pools[0]]})"
        warnings.append(
            Reason(
                "average_pool_defect",
                f"AveragePool with unequal padding or dilation {what}.",
                _how_to_avoid_the_pool_defect(report),
            )
        )
    if strays:
        warnings.append(
            Reason(
                "system_library_loaded",
                f"CUDA libraries came from the system and not from the wheels: {', '.join(strays)}.",
                "Take that folder out of LD_LIBRARY_PATH, LD_PRELOAD or PATH, or run `imprint-setup --replace`.",
            )
        )
    return warnings


def _how_to_avoid_the_pool_defect(report: Report) -> str:
    is_affected = "`imprint-setup check MODEL` tells whether a model is affected."
    if report.provider != CUDA:
        return is_affected
    known = advisory_named("average-pool")
    if known.fixed and release(report.version) >= release(known.fixed):
        return f"The known defect was fixed in {known.fixed}, so this is a new one. {is_affected}"
    return f"{how_to_avoid(known, GPU_RUNTIME, report.version)} {is_affected}"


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
    files = listed([anonymous(path) for path in foreign[:3]])
    message = f"{what_happened} It had another copy of NVIDIA's libraries within reach: {files}."
    return Cause("foreign_library", message, HOW_TO_CLEAR, lasting=False)


def _variables_without(foreign: Sequence[str]) -> dict[str, str]:
    folders = {os.path.dirname(path) for path in foreign}
    name = "PATH" if os.name == "nt" else "LD_LIBRARY_PATH"
    path = [each for each in os.environ.get(name, "").split(os.pathsep) if os.path.abspath(each) not in folders]
    preloaded = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    names = {os.path.basename(path) for path in foreign}
    kept = [each for each in preloaded if os.path.basename(each) not in names]
    return {name: os.pathsep.join(path), "LD_PRELOAD": " ".join(kept)}
