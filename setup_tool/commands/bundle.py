"""`bundle`: the locks and their wheels, for a machine without a network."""

import shutil
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from .._plumbing import signals
from .._plumbing.files import draft_of, move
from ..documents import storage
from ..documents.reports import Bundle
from ..documents.stored import BundleManifest
from ..engine.bundle_copy import BUNDLE_FILE
from ..engine.limits import optional_libraries_allowed
from ..engine.settings import resolve
from ..environment.locate import locate_named
from ..environment.plan import wanted_pins
from ..errors import SetupError, file_errors
from ..host.hardware import missing_build, tables
from ..lockfile.lock import BUILD_OF_LOCK, REQUIRED_LOCKS, Lock, Pin
from ..lockfile.read import lock_path, read_lock
from ..messages import Event, Progress
from ..options import Options
from ..packages import CPU_RUNTIME, GPU_RUNTIME, INSTALLER, canonical
from ..providers import allowed_fallbacks
from ..resolve.closure import Catalogue
from ..resolve.targets import Target
from ..wheels.cache import Cache
from ..wheels.claims import claimed
from ..wheels.fetch import Fetcher
from ..wheels.index import Index
from ..wheels.pack import own_distribution, pack_tool
from ..wheels.sources import Sources, configured_sources

_IN_MANIFEST = ("profile", "platform", "python", "without", "fallback", "wheels")


def bundle(
    folder: Path, platform: str | None, python: str | None, with_tool: bool, options: Options, progress: Progress
) -> Bundle:
    here = locate_named(options)
    name, version = platform or here.python.platform, python or here.python.version
    glibc = "99" if platform else here.python.glibc
    if name not in tables().platforms or missing_build(CPU_RUNTIME, name, glibc):
        supported = ", ".join(each for each, known in tables().platforms.items() if known.builds)
        message = f"ONNX Runtime has no build for {name}."
        raise SetupError("platform_unsupported", message, f"--platform takes {supported}.")
    on_cpu, no_gpu = options.profile == "cpu", missing_build(GPU_RUNTIME, name, glibc)
    fallback, without = () if on_cpu else options.fallback or (), options.without or ()
    locks_folder = resolve(options, here).locks
    locks = [
        read_lock(locks_folder, each)
        for each in (*REQUIRED_LOCKS, *(each.lock for each in allowed_fallbacks(fallback)))
    ]
    manifest = storage.read(folder / BUNDLE_FILE, BundleManifest)
    if not manifest.content:
        _refuse_to_overwrite(folder, locks)

    target = Target(name, version, CPU_RUNTIME if on_cpu or no_gpu else GPU_RUNTIME)
    is_here = version == here.python.version and not platform
    markers, tags = (here.python.markers, here.python.tags()) if is_here else (target.markers, list(target.tags))
    selected = [lock.select(markers) for lock in locks if lock.build in (CPU_RUNTIME, target.build)]
    served = [lock for lock in selected if lock.runtime]
    pins = [pin for lock in served for pin in wanted_pins(lock, without if optional_libraries_allowed(lock) else ())]
    file_options = [option for lock in locks for option in lock.options]
    sources = configured_sources(options, file_options=file_options, application=locks[0].application)
    if with_tool:
        progress(Event("step", "Finding the wheels that imprint-setup itself needs"))
        pins += _tool_pins(Target(name, version, CPU_RUNTIME), sources)

    cache = Cache(options.cache_dir)
    with claimed(cache.folder), Fetcher(sources, cache, tags, str(target), progress) as fetcher, file_errors(folder):
        wanted = fetcher.find(list({(pin.name, pin.version): pin for pin in reversed(pins)}.values()))
        folder.mkdir(parents=True, exist_ok=True)
        wheels = [_copy(path, folder / path.name) for path in fetcher.wheels(wanted)]
        wheels += [pack_tool(folder)] if with_tool else []
        signals.past_undoing()  # more wheels do a bundle no harm, but its locks and its manifest belong together
        _copy_locks(locks, folder, locks_folder)
        has_cpu_only = len(served) == 1
        result = Bundle(
            folder=str(folder),
            profile="cpu" if has_cpu_only else "auto",
            platform=name,
            python=version,
            without=without,
            fallback=fallback,
            wheels=sorted(wheel.name for wheel in wheels),
            size_bytes=sum(wheel.stat().st_size for wheel in wheels),
            downloaded_bytes=fetcher.downloaded,
            warnings=[f"{no_gpu}, so the bundle has the CPU build only."] if no_gpu and not on_cpu else [],
        )
    manifest.write(BundleManifest(**{key: value for key, value in result.to_dict().items() if key in _IN_MANIFEST}))
    return result


def _refuse_to_overwrite(folder: Path, locks: list[Lock]) -> None:
    for lock in locks:
        copy = lock_path(folder, lock.name)
        if copy.exists() and copy.read_bytes() != lock.path.read_bytes():
            message = f"{folder} is no bundle, and has another {copy.name}."
            raise SetupError("not_a_bundle", message, "Name a new folder.")


def _copy_locks(locks: list[Lock], folder: Path, source: Path) -> None:
    """A bundle that is made again without a fallback must not keep its lock."""
    for lock in locks:
        _copy(lock.path, lock_path(folder, lock.name))
    if (folder / BUNDLE_FILE).exists() and not folder.samefile(source):
        for name in set(BUILD_OF_LOCK) - {lock.name for lock in locks}:
            lock_path(folder, name).unlink(missing_ok=True)


def _tool_pins(target: Target, sources: Sources) -> list[Pin]:
    """Our dependencies there, at the versions that run here wherever those have a wheel."""
    roots = [
        (INSTALLER, Requirement(line)) for line in own_distribution(INSTALLER).requires or () if "extra" not in line
    ]
    installed = {canonical(each.name): Version(each.version) for each in reversed(list(metadata.distributions()))}
    installed.pop("setuptools", None)  # the one that Python 3.11's venv brings cannot be imported on 3.12
    limits: dict[str, SpecifierSet] = {}
    try:
        with Index(sources) as index:
            catalogue = Catalogue(index, target.markers)
            while True:  # each round narrows a limit, until all hold or no release is left
                nodes = catalogue.closure(roots, [target], {}, installed, limits)
                unmet = {name: n.specifier for name, n in nodes.items() if not n.specifier.contains(n.version, True)}
                if not unmet:
                    return [catalogue.pin(name, node.version) for name, node in nodes.items()]
                limits |= {name: limit & limits.get(name, "") for name, limit in unmet.items()}
    except SetupError as error:
        if error.code != "wheel_missing":
            raise
        raise SetupError(
            error.code, error.message, "imprint-setup itself needs it. --no-tool leaves the tool out."
        ) from None


def _copy(source: Path, destination: Path) -> Path:
    if not (destination.exists() and source.samefile(destination)):
        draft = Path(draft_of(destination))
        try:
            shutil.copyfile(source, draft)
            move(draft, destination)
        finally:
            draft.unlink(missing_ok=True)
    return destination
