"""`lock`: makes `locks/` from `requirements/` or from an application's own dependencies, or checks that they match."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path

from .. import shipped
from .._plumbing import signals
from .._plumbing.files import write_atomically
from .._plumbing.words import listed, quoted
from ..documents.reports import Locked, Move
from ..environment.locate import locate_unchecked
from ..errors import SetupError, file_errors
from ..lockfile import BUILD_OF_LOCK, REQUIRED_LOCKS, Lock, Pin, lock_path, parse_lock, read_lock
from ..locking.catalogue import MetadataCache
from ..locking.entries import invalid
from ..locking.export import Export, export_of
from ..locking.requirements import Recipe, recipes_in, without_application
from ..locking.solve import Solution, solve
from ..locking.targets import describe, platforms_and_pythons
from ..messages import Event, Finding, Progress, worst_first
from ..options import Options
from ..project.pyproject import pinned_python
from ..wheels.cache import Cache
from ..wheels.index import Index
from ..wheels.sources import Sources, configured_sources
from .audit import as_lock_reports_them, audit, audit_locks, file_options_of

_Release = tuple[str, frozenset[str]]  # a pin's version and hashes


@dataclass(frozen=True)
class Request:
    requirements: Path
    application: Path | None
    locks: Path
    platforms: Sequence[str]
    pythons: Sequence[str]
    upgrade: bool


@dataclass
class _Resolved:
    """The new locks before they are written, and what to report about them."""

    texts: dict[str, str] = field(default_factory=dict)  # by the lock's name
    moves: list[Move] = field(default_factory=list)
    stepped_back: list[str] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    runtime_lines: str = ""  # those that limit the GPU lock's runtime


def make_locks(request: Request, options: Options, progress: Progress) -> Locked:
    """Resolves, audits and writes the locks.

    Writing is the last step, so a run that fails or is interrupted leaves every lock as it was.
    """
    request = _with_previous_choices(request)
    export = export_of(request.application, offline=options.offline)
    recipes = _recipes(request, export)
    cache = Cache(options.cache_dir).folder
    with file_errors(cache):
        cache.mkdir(parents=True, exist_ok=True)  # the resolver copies wheels, and /tmp may be small
    with tempfile.TemporaryDirectory(dir=cache, prefix="lock-") as scratch:
        resolved = _resolve_all(recipes, request, options, progress, Path(scratch))

    if export and export.folders:
        message = f"The locks lack the packages in {listed(export.folders)}, and have what those need."
        resolved.warnings.append(Finding("source_left_out", "warning", message, "Install them beside the locks."))
    if export and request.upgrade:
        resolved.stepped_back.append(f"{export.tool.name}'s versions are kept. To move those, upgrade with it first.")

    locks, contents = _outcome(request, resolved.texts)
    file_options = []
    for recipe in recipes:
        file_options += recipe.wanted.options
    report = audit_locks(locks, options, progress, file_options or file_options_of(locks))
    findings = report.findings
    if request.application:
        findings = as_lock_reports_them(findings, locks, resolved.runtime_lines)
    findings = worst_first([*dict.fromkeys(resolved.warnings), *findings])
    changed = write_all(contents)
    return Locked(
        changed=changed,
        moves=resolved.moves,
        stepped_back=list(dict.fromkeys(resolved.stepped_back)),
        findings=findings,
        audit=report,
    )


def check_locks(request: Request, options: Options, progress: Progress) -> Locked:
    """Reports the locks that no longer match their requirements. Needs no network, and writes nothing."""
    request = _with_previous_choices(request)
    findings = []
    for recipe in _recipes(request, export_of(request.application, offline=True)):
        lock = _existing(request.locks, recipe.name)
        path = lock_path(request.locks, recipe.name)
        if _is_optional(recipe, request) and not path.exists():
            continue
        if lock and recipe.matches(lock):
            continue
        message = f"{path} does not match {recipe.wanted.name}: one of them has changed, or it is missing."
        findings.append(Finding("lock_outdated", "error", message, "Run `imprint-setup lock`, and commit the locks."))
    report = audit(request.locks, replace(options, offline=True), progress)
    return Locked(changed=False, moves=[], stepped_back=[], findings=findings, audit=report)


def _resolve_all(
    recipes: list[Recipe], request: Request, options: Options, progress: Progress, scratch: Path
) -> _Resolved:
    resolved = _Resolved()
    metadata: MetadataCache = {}
    cpu_pins: list[Pin] = []  # the later locks prefer them, so that the locks agree on what they share
    lost: set[tuple[str, str]] = set()  # the machines that the CPU lock left out; no other lock is of use there
    for recipe in recipes:
        solved = replace(recipe, targets=[target for target in recipe.targets if target.machine not in lost])
        if not solved.targets:
            if _is_optional(recipe, request):
                continue
            solved = without_application(recipe.name, shipped.REQUIREMENTS)
        progress(Event("step", f"Resolving {recipe.name}.lock.txt"))
        old = _existing_pins(request.locks, recipe.name)
        preferred = list(cpu_pins)
        if not request.upgrade:
            preferred += old
        sources = _sources(recipe, request, options)
        try:
            with Index(sources) as index:
                solution = solve(solved.wanted, solved.targets, preferred, index, scratch, metadata)
        except SetupError as error:
            if error.code != "resolution_failed" or not _is_optional(recipe, request):
                raise
            message = f"There is no {recipe.name} fallback for this application. {error.message}"
            resolved.warnings.append(Finding("fallback_left_out", "warning", message, "Only --fallback needs it."))
            continue
        new = [pin for pin, _ in solution.pins]
        if recipe.name == "cpu":
            _require_the_targets_in_use(recipe, options, solution)
            cpu_pins = new
            lost = {target.machine for target in recipe.targets if target not in solution.targets}
        if recipe.name == "gpu":
            resolved.runtime_lines = solution.runtime_lines
        resolved.texts[recipe.name] = _render(recipe, request, solution)
        resolved.moves += _moves(recipe.name, old, new)
        if not _is_optional(recipe, request):  # nobody has asked for a fallback yet
            resolved.stepped_back += solution.stepped_back
            resolved.warnings += _targets_left_out(solved, solution)
        resolved.warnings += sources.passed_over
    return resolved


def _require_the_targets_in_use(recipe: Recipe, options: Options, solution: Solution) -> None:
    """It is an error to leave out all of a platform or a Python that was named, or the one that the next run needs."""
    if not (recipe.wanted.application and solution.left_out):
        return
    here, pinned = locate_unchecked(options).python, pinned_python(recipe.wanted.application.parent)
    python = ".".join(pinned.split(".")[:2]) if pinned else here.version
    lost = [word for word in recipe.narrowing if not any(word in target.machine for target in solution.targets)]
    for error, targets in reversed(solution.left_out.items()):
        if any(word in target.machine for target in targets for word in lost):
            raise error
        if any(target.machine == (here.platform, python) for target in targets):
            raise SetupError(error.code, f"This project has Python {python} here. {error.message}", error.fix)


def _targets_left_out(recipe: Recipe, solution: Solution) -> Iterator[Finding]:
    subject = "The locks leave out" if recipe.name == "cpu" else "Only the CPU lock serves"
    for error, targets in solution.left_out.items():
        message = f"{subject} {describe(targets, recipe.targets)}. {error.message}"
        yield Finding("platform_excluded", "warning", message, error.fix)


def _is_optional(recipe: Recipe, request: Request) -> bool:
    """An application may do without a fallback's lock, since its dependencies may not resolve with that runtime."""
    return request.application is not None and recipe.name not in REQUIRED_LOCKS


def _with_previous_choices(request: Request) -> Request:
    """Fills in the application, platforms and Pythons that were not given, from the notes in the CPU lock."""
    lock = _existing(request.locks, "cpu")
    if lock is None:
        return request
    platforms, pythons = platforms_and_pythons(lock.noted("targets"))
    return replace(
        request,
        application=request.application or lock.application,
        platforms=request.platforms or platforms,
        pythons=request.pythons or pythons,
    )


def _recipes(request: Request, export: Export | None) -> list[Recipe]:
    folder = shipped.REQUIREMENTS if request.application else request.requirements
    narrowing: list[str] = []
    for named in (request.platforms, request.pythons):
        if "all" not in named:
            narrowing += named
    return recipes_in(folder, request.application, narrowing, export)


def _sources(recipe: Recipe, request: Request, options: Options) -> Sources:
    wanted, application = recipe.wanted, request.application
    sources = configured_sources(options, file_options=wanted.options, application=application, for_locking=True)
    if sources.problems:  # the part that cannot be read may be what keeps a stranger's package out
        raise sources.problems[0]
    is_resolved = wanted.export or all(entry.hashes for entry in wanted.entries if not entry.is_ours)
    if application and sources.only_uv_can_rank and not is_resolved:
        export = f"uv pip compile --universal --generate-hashes {quoted(application)} -o requirements.lock.txt"
        message = "uv is given an order for its indexes, so only uv knows which index each package comes from."
        raise invalid(message, f"Run `{export}`, then `imprint-setup lock --from requirements.lock.txt`.")
    return sources


def _existing(locks: Path, name: str) -> Lock | None:
    with suppress(SetupError):  # making it again is the cure for a broken lock
        return read_lock(locks, name, unhashed_ok=True)
    return None


def _existing_pins(locks: Path, name: str) -> list[Pin]:
    lock = _existing(locks, name)
    if lock is None:
        return []
    return list(lock.pins)


def _moves(lock: str, old: list[Pin], new: list[Pin]) -> Iterator[Move]:
    """The pins that were added, removed or changed. A package has several where its index depends on the platform."""
    for name in sorted({pin.name for pin in old + new}):
        before = _releases_of(name, old)
        after = _releases_of(name, new)
        removed = _versions_only_in(before, after)
        added = _versions_only_in(after, before)
        for old_version, new_version in zip_longest(removed, added):
            yield Move(lock, name, old_version, new_version)


def _releases_of(name: str, pins: list[Pin]) -> list[_Release]:
    return [(pin.version, pin.hashes) for pin in pins if pin.name == name]


def _versions_only_in(these: list[_Release], those: list[_Release]) -> list[str]:
    return [version for version, hashes in these if (version, hashes) not in those]


def _render(recipe: Recipe, request: Request, solution: Solution) -> str:
    source = request.application.name if request.application else f"{recipe.name}.txt"
    lines = [f"# Made by `imprint-setup lock` from {source}. Change that file, not this one."]
    if request.application:
        lines.append(f"# from: {Path(os.path.relpath(request.application, request.locks)).as_posix()}")
    if recipe.narrowing:
        lines.append(f"# targets: {' '.join(recipe.narrowing)}")
    if recipe.wanted.accepted:
        lines.append(f"# accept: {' '.join(sorted(set(recipe.wanted.accepted)))}")
    pins = [pin for pin, _ in solution.pins]
    lines.append(f"# inputs: {recipe.stamp(pins)}")
    lines += recipe.wanted.index_lines
    for pin, via in solution.pins:
        head = f"{pin.name}=={pin.version}"
        if pin.marker:
            head += f" ; {pin.marker}"
        lines.append(" \\\n    --hash=sha256:".join([head, *sorted(pin.hashes)]))
        lines.append(f"    # via {', '.join(sorted(via))}")
    return "\n".join(lines) + "\n"


def _outcome(request: Request, texts: dict[str, str]) -> tuple[list[Lock], dict[Path, bytes | None]]:
    """The locks that the folder will hold, and what to write for that. None removes a file."""
    locks = []
    contents: dict[Path, bytes | None] = {}
    for name in BUILD_OF_LOCK:
        path = lock_path(request.locks, name)
        if name in texts:
            contents[path] = texts[name].encode()
            locks.append(parse_lock(path, name, texts[name]))
        elif os.path.isfile(path):
            with file_errors(path):
                was_made_from_an_application = b"\n# from: " in path.read_bytes()
            if request.application and was_made_from_an_application:  # which can no longer have this fallback
                contents[path] = None
            else:
                locks.append(read_lock(request.locks, name, unhashed_ok=True))
    return locks, contents


def write_all(contents: Mapping[Path, bytes | None]) -> bool:
    """None removes a file. An error or Ctrl-C puts back what was there. Says whether anything changed."""
    before = {path: _content(path) for path in contents}
    changing = [path for path in contents if contents[path] != before[path]]
    new_folders = {folder for path in changing for folder in path.parents if not folder.exists()}
    try:
        for path in changing:
            _put(path, contents[path])
        signals.past_undoing()  # or a Ctrl-C during the report would exit 130 with the locks changed
    except BaseException:
        for path in changing:
            with suppress(SetupError):  # the first error is the one to tell
                if _content(path) != before[path]:
                    _put(path, before[path])
        for folder in sorted(new_folders, reverse=True):
            with suppress(OSError):
                folder.rmdir()
        raise
    return bool(changing)


def _content(path: Path) -> bytes | None:
    with file_errors(path):
        return path.read_bytes() if path.is_file() else None


def _put(path: Path, content: bytes | None) -> None:
    if content is None:
        with file_errors(path):
            path.unlink()
    else:
        write_atomically(path, content)
