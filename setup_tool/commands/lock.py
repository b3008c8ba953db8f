"""`lock`: makes `locks/` from `requirements/` or from an application's own dependencies, or checks that they match."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

from .. import shipped
from .._plumbing import signals
from .._plumbing.files import write_atomically
from .._plumbing.words import listed, quoted
from ..documents.reports import Locked, Move
from ..environment.locate import locate_unchecked
from ..errors import SetupError
from ..lockfile import BUILD_OF_LOCK, Lock, Pin, lock_path, parse_lock, read_lock
from ..locking.catalogue import MetadataCache
from ..locking.entries import invalid
from ..locking.projects import export_of
from ..locking.requirements import Recipe, Requirements, recipes_in, without_application
from ..locking.solve import Solution, solve
from ..locking.targets import describe, platforms_and_pythons
from ..messages import Event, Finding, Progress, worst_first
from ..options import Options
from ..project.pyproject import pinned_python
from ..versions import release
from ..wheels.cache import Cache
from ..wheels.configuration import configured_sources
from ..wheels.index import Index
from ..wheels.sources import Sources
from .audit import as_lock_reports_them, audit, audit_locks


@dataclass(frozen=True)
class Request:
    requirements: Path
    application: Path | None
    locks: Path
    platforms: Sequence[str]
    pythons: Sequence[str]
    upgrade: bool


def make_locks(request: Request, options: Options, progress: Progress) -> Locked:
    """Writing is the last step, so a run that fails or is interrupted leaves every lock as it was."""
    recipes = _recipes(request, offline=options.offline)
    application, export = recipes[0].wanted.application, recipes[0].wanted.export
    cache = Cache(options.cache_dir).folder
    cache.mkdir(parents=True, exist_ok=True)  # the resolver writes many files, and /tmp may be small
    with tempfile.TemporaryDirectory(dir=cache, prefix="lock-") as scratch:
        solutions, warnings = _solve_all(recipes, request, options, progress, Path(scratch))

    texts, notes, file_options = {}, [], []
    for recipe in recipes:
        file_options += recipe.wanted.options
        if recipe.name in solutions:
            texts[recipe.name] = _render(recipe, solutions[recipe.name], application, request.locks)
        if not recipe.is_optional:  # nobody has asked for a fallback yet
            notes += solutions[recipe.name].stepped_back
            for error, targets in solutions[recipe.name].left_out.items():
                message = f"{recipe.name}.lock.txt leaves out {describe(targets)}. {error.message}"
                warnings.append(Finding("platform_excluded", "warning", message, error.fix))
    if export and export.folders:
        message = f"The locks lack the packages in {listed(export.folders)}, and have what those need."
        warnings.append(Finding("source_left_out", "warning", message, "Install them beside the locks."))
    if export and request.upgrade:
        notes.append(f"{export.tool.name}'s versions are kept. To move those, upgrade with it first.")

    locks: list[Lock] = []
    moves: list[Move] = []
    contents: dict[Path, bytes | None] = {}
    for name in BUILD_OF_LOCK:
        path = lock_path(request.locks, name)
        if name in texts:
            contents[path] = texts[name].encode()
            locks.append(parse_lock(path, name, texts[name]))
            moves += _moves(name, _existing(request.locks, name).pins, locks[-1].pins)
        elif application and b"\n# from: " in (_content(path) or b""):  # a fallback that it can no longer have
            contents[path] = None
        elif os.path.isfile(path):
            locks.append(read_lock(request.locks, name, unhashed_ok=True))

    report = audit_locks(locks, options, progress, file_options)
    findings = report.findings
    if application:
        findings = as_lock_reports_them(findings, locks, solutions["gpu"].runtime_lines)
    findings = worst_first([*dict.fromkeys(warnings), *findings])
    changed = write_all(contents)
    return Locked(changed=changed, moves=moves, stepped_back=[*dict.fromkeys(notes)], findings=findings, audit=report)


def check_locks(request: Request, options: Options, progress: Progress) -> Locked:
    """Reports the locks that no longer match their requirements. Needs no network, and writes nothing."""
    findings = []
    for recipe in _recipes(request, offline=True):
        lock = _existing(request.locks, recipe.name)
        if lock.noted("inputs") == [recipe.stamp(lock.pins)] or (recipe.is_optional and not lock.path.exists()):
            continue
        message = f"{lock.path} does not match {recipe.wanted.name}: one of them has changed, or it is missing."
        findings.append(Finding("lock_outdated", "error", message, "Run `imprint-setup lock`, and commit the locks."))
    report = audit(request.locks, replace(options, offline=True), progress)
    return Locked(changed=False, moves=[], stepped_back=[], findings=findings, audit=report)


def _recipes(request: Request, *, offline: bool) -> list[Recipe]:
    """The application, platforms and Pythons that were not given are those that the CPU lock remembers."""
    lock = _existing(request.locks, "cpu")
    application = request.application or lock.application
    platforms, pythons = platforms_and_pythons(lock.noted("targets"))
    narrowing: list[str] = []
    for named in (request.platforms or platforms, request.pythons or pythons):
        if "all" not in named:
            narrowing += named
    folder = shipped.REQUIREMENTS if application else request.requirements
    return recipes_in(folder, application, narrowing, export_of(application, offline=offline))


def _solve_all(
    recipes: list[Recipe], request: Request, options: Options, progress: Progress, scratch: Path
) -> tuple[dict[str, Solution], list[Finding]]:
    """A solution for each lock but the fallbacks that the application rules out, and warnings."""
    solutions: dict[str, Solution] = {}
    warnings: list[Finding] = []
    metadata: MetadataCache = {}
    cpu_pins: list[Pin] = []  # the later locks prefer them, so that the locks agree on what they share
    lost: set[tuple[str, str]] = set()  # the machines that the CPU lock left out; no other lock is of use there
    for recipe in recipes:
        solved = replace(recipe, targets=[target for target in recipe.targets if target.machine not in lost])
        if not solved.targets:
            if recipe.is_optional:
                continue
            solved = without_application(recipe.name, shipped.REQUIREMENTS)
        progress(Event("step", f"Resolving {recipe.name}.lock.txt"))
        preferred = cpu_pins if request.upgrade else [*cpu_pins, *_existing(request.locks, recipe.name).pins]
        sources = _sources(recipe.wanted, recipes[0].wanted.application, options)
        warnings += sources.passed_over
        try:
            with Index(sources) as index:
                solutions[recipe.name] = solve(solved.wanted, solved.targets, preferred, index, scratch, metadata)
        except SetupError as error:
            if error.code != "resolution_failed" or not recipe.is_optional:
                raise
            message = f"There is no {recipe.name} fallback for this application. {error.message}"
            warnings.append(Finding("fallback_left_out", "warning", message, "Only --fallback needs it."))
        if recipe.name == "cpu":
            _require_the_targets_in_use(recipe, solutions["cpu"], options)
            cpu_pins = list(dict(solutions["cpu"].pins))
            lost = {target.machine for target in recipe.targets if target not in solutions["cpu"].targets}
    return solutions, warnings


def _sources(wanted: Requirements, application: Path | None, options: Options) -> Sources:
    sources = configured_sources(options, file_options=wanted.options, application=application, for_locking=True)
    if sources.problems:  # the part that cannot be read may be what keeps a stranger's package out
        raise sources.problems[0]
    is_resolved = wanted.export or all(entry.hashes for entry in wanted.entries if not entry.is_ours)
    if application and sources.only_uv_can_rank and not is_resolved:
        export = f"uv pip compile --universal --generate-hashes {quoted(application)} -o requirements.lock.txt"
        message = "uv is given an order for its indexes, so only uv knows which index each package comes from."
        raise invalid(message, f"Run `{export}`, then `imprint-setup lock --from requirements.lock.txt`.")
    return sources


def _require_the_targets_in_use(recipe: Recipe, solution: Solution, options: Options) -> None:
    """It is an error to leave out all of a platform or a Python that was named, or the one that the next run needs."""
    if not (recipe.wanted.application and solution.left_out):
        return
    here = locate_unchecked(options).python
    python = ".".join((pinned_python(recipe.wanted.application.parent) or here.version).split(".")[:2])
    lost = set(recipe.narrowing).difference(*(target.machine for target in solution.targets))
    for error, targets in reversed(solution.left_out.items()):
        for target in targets:
            if not lost.isdisjoint(target.machine):
                raise error
            if target.machine == (here.platform, python):
                raise SetupError(error.code, f"This project has Python {python} here. {error.message}", error.fix)


def _existing(locks: Path, name: str) -> Lock:
    """One that is missing or broken counts as empty, since making it again is the cure."""
    with suppress(SetupError):
        return read_lock(locks, name, unhashed_ok=True)
    return Lock(lock_path(locks, name), name, pins=())


def _moves(lock: str, old: Sequence[Pin], new: Sequence[Pin]) -> Iterator[Move]:
    """The pins that were added, removed or changed. A package has several where its targets were split."""
    for name in sorted({pin.name for pin in (*old, *new)}):
        before = {(pin.version, pin.hashes) for pin in old if pin.name == name}
        after = {(pin.version, pin.hashes) for pin in new if pin.name == name}
        gone, come = (sorted(pins, key=lambda pin: release(pin[0])) for pins in (before - after, after - before))
        for removed, added in zip_longest(gone, come, fillvalue=(None, None)):
            yield Move(lock, name, removed[0], added[0])


def _render(recipe: Recipe, solution: Solution, application: Path | None, folder: Path) -> str:
    wanted, pins = recipe.wanted, dict(solution.pins)
    lines = [
        f"# Made by `imprint-setup lock` from {Path(application or wanted.name).name}. Change that file, not this one."
    ]
    if application:
        lines.append(f"# from: {Path(os.path.relpath(application, folder)).as_posix()}")
    if recipe.narrowing:
        lines.append(f"# targets: {' '.join(recipe.narrowing)}")
    if wanted.accepted:
        lines.append(f"# accept: {' '.join(sorted(set(wanted.accepted)))}")
    lines.append(f"# inputs: {recipe.stamp(pins)}")
    lines += wanted.index_lines
    for pin, via in pins.items():
        head = f"{pin.name}=={pin.version}"
        if pin.marker:
            head += f" ; {pin.marker}"
        lines.append(" \\\n    --hash=sha256:".join([head, *sorted(pin.hashes)]))
        lines.append(f"    # via {', '.join(sorted(via))}")
    return "\n".join(lines) + "\n"


def write_all(contents: Mapping[Path, bytes | None]) -> bool:
    """None removes a file. An error or Ctrl-C puts back what was there. Says whether anything changed."""
    before = {path: _content(path) for path in contents}
    new_folders = {folder for path in contents for folder in path.parents if not folder.exists()}
    try:
        for path in contents:
            _put(path, contents[path])
        signals.past_undoing()  # or a Ctrl-C during the report would exit 130 with the locks changed
    except BaseException:
        for path in contents:
            with suppress(SetupError, OSError):  # the first error is the one to tell
                _put(path, before[path])
        for folder in sorted(new_folders, reverse=True):
            with suppress(OSError):
                folder.rmdir()
        raise
    return before != contents


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _put(path: Path, content: bytes | None) -> None:
    if content is None:
        path.unlink(missing_ok=True)
    elif content != _content(path):
        write_atomically(path, content)
