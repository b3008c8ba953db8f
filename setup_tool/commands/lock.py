"""`lock`: makes `locks/` from `requirements/` or from an application's own dependencies, or checks that they match."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

from .. import shipped
from ..documents.reports import Locked, Move
from ..errors import SetupError, file_errors
from ..lockfile.lock import BUILD_OF_LOCK, REQUIRED_LOCKS, Lock, Pin, digest
from ..lockfile.read import lock_path, parse_lock, read_lock
from ..lockfile.write import write_all
from ..messages import Event, Finding, Progress, worst_first
from ..options import Options
from ..packages import canonical
from ..resolve.requirements import Requirements
from ..resolve.solve import Solution, solve
from ..resolve.targets import Target, narrowed, targets_of
from ..resolve.unheeded import unheeded
from ..wheels.cache import Cache
from ..wheels.index import Index
from ..wheels.sources import Sources, configured_sources
from .audit import audit, audit_locks


@dataclass(frozen=True)
class Request:
    requirements: Path
    application: Path | None
    locks: Path
    platforms: Sequence[str]
    pythons: Sequence[str]
    upgrade: bool


@dataclass(frozen=True)
class _Recipe:
    name: str
    wanted: Requirements
    targets: list[Target]
    narrowing: list[str]  # the platforms and Pythons that were named

    def stamp(self, pins: Sequence[Pin]) -> str:
        """Ties a lock's pins to what they were made from."""
        parts = [self.wanted.digest(), *sorted(self.narrowing), digest(pins, {})]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]


def make_locks(request: Request, options: Options, progress: Progress) -> Locked:
    """Writing is the last step, so a run that fails or is interrupted leaves every lock as it was."""
    request = _as_last_time(request)
    texts: dict[str, str] = {}
    moves: list[Move] = []
    notes: list[str] = []
    warnings: list[Finding] = []
    recipes, cache = _recipes(request), Cache(options.cache_dir).folder
    with file_errors(cache):
        cache.mkdir(parents=True, exist_ok=True)  # the resolver copies wheels, and /tmp may be small
    chosen: list[Pin] = []  # so that the locks agree on what they share
    with tempfile.TemporaryDirectory(dir=cache, prefix="lock-") as scratch:
        for recipe in recipes:
            progress(Event("step", f"Resolving {recipe.name}.lock.txt"))
            existing = _existing(request.locks, recipe.name)
            old = list(existing.pins) if existing else []
            preferred = chosen if request.upgrade else chosen + old
            sources = _sources(recipe, request, options)
            try:
                with Index(sources) as index:
                    solution = solve(recipe.wanted, recipe.targets, preferred, index, Path(scratch))
            except SetupError as error:
                if recipe.name in REQUIRED_LOCKS or not request.application or error.code != "resolution_failed":
                    raise
                message = f"There is no {recipe.name} fallback for this application. {error.message}"
                warnings.append(Finding("fallback_left_out", "warning", message, error.fix))
                continue
            new = [pin for pin, _ in solution.pins]
            if recipe.name == "cpu":
                chosen = new
            texts[recipe.name] = _render(recipe, request, solution)
            moves += _moves(recipe.name, old, new)
            notes += solution.stepped_back
            warnings += unheeded(sources, request.application, [pin.name for pin in new])

    locks, contents = _outcome(request, texts)
    file_options = [option for recipe in recipes for option in recipe.wanted.options]
    report = audit_locks(locks, options, progress, file_options or [each for lock in locks for each in lock.options])
    findings = worst_first([*dict.fromkeys(warnings), *report.findings])
    changed = write_all(contents)
    return Locked(
        changed=changed, moves=moves, stepped_back=list(dict.fromkeys(notes)), findings=findings, audit=report
    )


def check_locks(request: Request, options: Options, progress: Progress) -> Locked:
    """Needs no network, and writes nothing."""
    request = _as_last_time(request)
    findings = []
    for recipe in _recipes(request):
        lock, path = _existing(request.locks, recipe.name), lock_path(request.locks, recipe.name)
        is_optional = request.application and recipe.name not in REQUIRED_LOCKS and not path.exists()
        if not is_optional and not (lock and lock.noted("inputs") == [recipe.stamp(lock.pins)]):
            message = f"{path} does not match {recipe.wanted.name}: one of them has changed, or it is missing."
            findings.append(
                Finding("lock_outdated", "error", message, "Run `imprint-setup lock`, and commit the locks.")
            )
    report = audit(request.locks, replace(options, offline=True), progress)
    return Locked(changed=False, moves=[], stepped_back=[], findings=findings, audit=report)


def _as_last_time(request: Request) -> Request:
    """What was not given is as the CPU lock says that it was."""
    lock = _existing(request.locks, "cpu")
    if lock is None:
        return request
    pythons = [word for word in lock.noted("targets") if word[0].isdecimal()]
    platforms = [word for word in lock.noted("targets") if word not in pythons]
    return replace(
        request,
        application=request.application or lock.application,
        platforms=request.platforms or platforms,
        pythons=request.pythons or pythons,
    )


def _recipes(request: Request) -> list[_Recipe]:
    folder = shipped.REQUIREMENTS if request.application else request.requirements
    narrowing = [word for words in (request.platforms, request.pythons) if "all" not in words for word in words]
    recipes = []
    for name, build in BUILD_OF_LOCK.items():
        path = folder / f"{name}.txt"
        if name not in REQUIRED_LOCKS and not path.is_file():
            continue
        wanted = Requirements(build, path, request.application)
        # A marker on the runtime limits the whole lock, as it must for CUDA 12, which has no build for aarch64.
        targets = [target for target in narrowed(build, narrowing) if not wanted.excludes(target.markers)]
        if targets:
            recipes.append(_Recipe(name, wanted, targets, narrowing))
        elif name in REQUIRED_LOCKS:  # as for an application that is only for Macs
            recipes.append(_Recipe(name, Requirements(build, path), targets_of(build), []))
    return recipes


def _sources(recipe: _Recipe, request: Request, options: Options) -> Sources:
    sources = configured_sources(
        options,
        file_options=recipe.wanted.options,
        application=request.application,
        required={canonical(requirement.name) for _, requirement in recipe.wanted.roots},
        for_locking=True,
    )
    if sources.problems:  # the part that cannot be read may be what keeps a stranger's package out
        raise sources.problems[0]
    return sources


def _existing(locks: Path, name: str) -> Lock | None:
    with suppress(SetupError):  # making it again is the cure for a broken lock
        return read_lock(locks, name, unhashed_ok=True)
    return None


def _moves(lock: str, old: list[Pin], new: list[Pin]) -> Iterator[Move]:
    """A package has several pins where its index depends on the platform."""
    for name in sorted({pin.name for pin in old + new}):
        before = [(pin.version, pin.hashes) for pin in old if pin.name == name]
        after = [(pin.version, pin.hashes) for pin in new if pin.name == name]
        removed = [version for version, hashes in before if (version, hashes) not in after]
        added = [version for version, hashes in after if (version, hashes) not in before]
        for was, now in zip_longest(removed, added):
            yield Move(lock, name, was, now)


def _render(recipe: _Recipe, request: Request, solution: Solution) -> str:
    source = request.application.name if request.application else f"{recipe.name}.txt"
    lines = [f"# Made by `imprint-setup lock` from {source}. Change that file, not this one."]
    if request.application:
        lines.append(f"# from: {Path(os.path.relpath(request.application, request.locks)).as_posix()}")
    if recipe.narrowing:
        lines.append(f"# targets: {' '.join(recipe.narrowing)}")
    if recipe.wanted.accepted:
        lines.append(f"# accept: {' '.join(sorted(set(recipe.wanted.accepted)))}")
    lines += [f"# inputs: {recipe.stamp([pin for pin, _ in solution.pins])}", *recipe.wanted.index_lines]
    for pin, via in solution.pins:
        head = f"{pin.name}=={pin.version}" + (f" ; {pin.marker}" if pin.marker else "")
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
