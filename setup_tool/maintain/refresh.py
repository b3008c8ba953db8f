"""`lock`: makes `locks/` from `requirements/`."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..errors import SetupError, file_errors
from ..lockfile.lock import Pin
from ..lockfile.read import lock_path, read_lock
from ..messages import Document, Event, Finding, Progress
from ..options import Options
from ..packages import RUNTIME, Build
from ..storage import write_atomically
from ..wheels.cache import Cache
from ..wheels.index import Index
from ..wheels.sources import configured_sources
from .audit import Audit, audit
from .closure import Catalogue, Node
from .resolver import Requirements, resolve
from .targets import describe, marker_for, targets_of

_ROUNDS = 25


class Move(msgspec.Struct, frozen=True):
    """Equal versions mean that the hashes changed."""

    lock: Build
    name: str
    old: str | None
    new: str | None


class Refreshed(Document, frozen=True):
    changed: bool
    moves: list[Move]
    stepped_back: list[str]
    findings: list[Finding]
    audit: Audit


def refresh(requirements: Path, locks: Path, upgrade: bool, options: Options, progress: Progress) -> Refreshed:
    """Writes neither lock until both are resolved."""
    wanted = {build: Requirements(requirements / f"{build}.txt") for build in RUNTIME}
    texts: dict[Path, str] = {}
    moves: list[Move] = []
    notes: list[str] = []
    for build in RUNTIME:
        progress(Event("step", f"Resolving {wanted[build].path}"))
        old = _existing(locks, build)
        preferred = {} if upgrade else {name: Version(pin.version) for name, pin in old.items()}
        pins = _solve(wanted[build], build, preferred, options, notes)
        texts[lock_path(locks, build)] = _render(build, pins)
        moves += _moves(build, old, {pin.name: pin for pin, _ in pins})
    with file_errors(locks):
        stale = {path: text for path, text in texts.items() if not path.exists() or path.read_bytes() != text.encode()}
    for path, text in stale.items():
        write_atomically(path, text)
    report = audit(locks, options, progress)
    return Refreshed(bool(stale), moves, list(dict.fromkeys(notes)), report.findings, report)


def _solve(
    wanted: Requirements, build: Build, preferred: dict[str, Version], options: Options, notes: list[str]
) -> list[tuple[Pin, set[str]]]:
    """Resolve, check the result on every target, narrow what failed, and resolve again."""
    sources = configured_sources(options, lock_options=tuple(wanted.options), shared_only=True)
    limits, cache = dict(wanted.limits), Cache(options.cache_dir).folder
    # A marker on the runtime limits the whole lock, as it must for CUDA 12, which has no build for aarch64.
    everywhere = targets_of(build)
    targets = [target for target in everywhere if not wanted.excludes(RUNTIME[build], target.markers)]
    with file_errors(cache):
        cache.mkdir(parents=True, exist_ok=True)  # the resolver downloads wheels, and /tmp may be small
    with Index(sources) as index, tempfile.TemporaryDirectory(dir=cache, prefix="lock-") as scratch:
        catalogue = Catalogue(index)
        catalogue.releases(RUNTIME[build])  # an unreachable index gets our message, not pip's
        for _ in range(_ROUNDS):
            preferred = {name: v for name, v in preferred.items() if limits.get(name, SpecifierSet()).contains(v, True)}
            chosen = resolve(wanted, limits, preferred, sources, Path(scratch))
            nodes = catalogue.closure(wanted.roots, targets, chosen, preferred, limits)
            narrower = dict(_objections(catalogue, nodes, notes))
            if not narrower:
                break
            limits |= {name: limit & limits.get(name, "") for name, limit in narrower.items()}
        if narrower or RUNTIME[build] not in nodes:
            problem = f"cannot be met for {', '.join(narrower)}" if narrower else f"does not bring in {RUNTIME[build]}"
            raise SetupError("resolution_failed", f"{wanted.path} {problem}.", "Correct the requirements.")
        markers = {name: marker_for(node.targets, targets) for name, node in nodes.items()}
        markers[RUNTIME[build]] = marker_for(nodes[RUNTIME[build]].targets, everywhere)
        return [(catalogue.pin(name, node.version, markers[name]), node.via) for name, node in sorted(nodes.items())]


def _objections(catalogue: Catalogue, nodes: dict[str, Node], notes: list[str]) -> Iterator[tuple[str, SpecifierSet]]:
    for name, node in nodes.items():
        if not node.specifier.contains(node.version, prereleases=True):
            yield name, node.specifier
        elif lacking := catalogue.lacking(name, node.version, node.targets):
            notes.append(f"Stepped back from {name} {node.version}: it has no wheel for {describe(lacking)}.")
            # Every release with a gap at once, since each round costs a resolution.
            gaps = [v for v in {node.version, *catalogue.releases(name)} if catalogue.lacking(name, v, node.targets)]
            usable = [v for v in node.specifier.filter(catalogue.releases(name)) if v not in gaps]
            if not usable:
                raise SetupError(
                    "resolution_failed",
                    f"No allowed release of {name} has every required wheel: "
                    f"{node.version} has none for {describe(lacking)}.",
                    "Allow other releases, or limit the requirement to some platforms with a marker.",
                )
            yield (
                name,
                SpecifierSet(",".join(f"!={v}" for v in gaps if v > min(usable) or v == node.version))
                & f">={min(usable).public}",
            )


def _existing(locks: Path, build: Build) -> dict[str, Pin]:
    with suppress(SetupError):  # making it again is the cure for a broken lock
        return {pin.name: pin for pin in read_lock(locks, build, unhashed_ok=True).pins}
    return {}


def _moves(build: Build, old: dict[str, Pin], new: dict[str, Pin]) -> Iterator[Move]:
    for name in sorted({*old, *new}):
        before, after = old.get(name), new.get(name)
        if not (before and after and (before.version, before.hashes) == (after.version, after.hashes)):
            yield Move(build, name, before.version if before else None, after.version if after else None)


def _render(build: Build, pins: list[tuple[Pin, set[str]]]) -> str:
    lines = [f"# Made by `imprint-setup lock` from {build}.txt. Change that file, not this one."]
    for pin, via in pins:
        head = f"{pin.name}=={pin.version}" + (f" ; {pin.marker}" if pin.marker else "")
        lines.append(" \\\n    --hash=sha256:".join([head, *sorted(pin.hashes)]))
        lines.append(f"    # via {', '.join(sorted(via))}")
    return "\n".join(lines) + "\n"
