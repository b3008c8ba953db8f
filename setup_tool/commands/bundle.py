"""`bundle`: the locks and their wheels, for a machine without a network."""

import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from .. import shipped
from .._plumbing import signals
from .._plumbing.files import draft_of, move
from ..documents import storage
from ..documents.base import plain
from ..documents.reports import Bundle
from ..documents.stored import BundleManifest
from ..environment.locate import locate_unchecked
from ..errors import SetupError, file_errors
from ..host.hardware import missing_build, tables
from ..install.choose.plan import wanted_pins
from ..install.choose.refusals import optional_libraries_allowed
from ..lockfile import BUILD_OF_LOCK, REQUIRED_LOCKS, Lock, Pin, graph_lock, lock_path, read_lock
from ..locking.catalogue import Catalogue
from ..locking.entries import Line, entry_on, for_build
from ..locking.solve import Group, Unmet
from ..locking.targets import Target
from ..messages import Event, Progress
from ..options import Options
from ..packages import CPU_RUNTIME, GPU_RUNTIME, INSTALLER, canonical
from ..providers import allowed_fallbacks
from ..state.bundle_copy import BUNDLE_FILE
from ..state.settings import resolve
from ..wheels.cache import Cache, claimed
from ..wheels.configuration import configured_sources
from ..wheels.fetch import Fetcher
from ..wheels.index import Index
from ..wheels.sources import Sources
from ..wheels.unpack import own_distribution
from .audit import file_options_of

_WHEEL = b"Wheel-Version: 1.0\nGenerator: imprint-setup\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_IN_MANIFEST = {"profile", "platform", "python", "without", "fallback", "beside", "wheels"}


def bundle(
    folder: Path, platform: str | None, python: str | None, with_tool: bool, options: Options, progress: Progress
) -> Bundle:
    here = locate_unchecked(options)
    glibc = "99" if platform else here.python.glibc  # another machine's is not known, and rules nothing out
    target, warnings = _target(platform or here.python.platform, python or here.python.version, glibc, options)
    markers, tags = target.markers, list(map(str, target.tags))
    if target.python == here.python.version and not platform:
        markers, tags = here.python.markers, here.python.tags()

    without, fallback, beside = options.without or (), options.fallback or (), options.beside or ()
    if options.profile == "cpu":
        fallback = beside = ()
    locks_folder = resolve(options, here).locks
    names = [*REQUIRED_LOCKS, *(provider.lock for provider in allowed_fallbacks([*fallback, *beside]))]
    locks = [read_lock(locks_folder, name) for name in names]
    manifest = storage.read(folder / BUNDLE_FILE, BundleManifest)
    for lock in locks:
        copy = lock_path(folder, lock.name)
        if not manifest.content and copy.exists() and copy.read_bytes() != lock.path.read_bytes():
            raise SetupError("not_a_bundle", f"{folder} is no bundle, and has another {copy.name}.", "Name a new one.")

    served = [lock.select(markers) for lock in locks if lock.build in (CPU_RUNTIME, target.build)]
    served = [lock for lock in served if lock.runtime]
    pins = []
    for lock in served:
        pins += wanted_pins(lock, without if optional_libraries_allowed(lock) else ())
    sources = configured_sources(options, file_options=file_options_of(locks), application=locks[0].application)
    if with_tool:
        progress(Event("step", "Finding the wheels that imprint-setup itself needs"))
        pins += _tool_pins(target._replace(build=CPU_RUNTIME), sources)

    cache = Cache(options.cache_dir)
    with claimed(cache.folder), Fetcher(sources, cache, tags, str(target), progress) as fetcher, file_errors(folder):
        wanted = fetcher.find(_each_once(pins))
        if len(served) > 1:
            try:
                graph = graph_lock(locks_folder)
                wanted += fetcher.find(_each_once([*pins, *graph.select(markers).pins_but_runtime])[len(wanted) :])
                locks.append(graph)
            except SetupError as error:
                if error.code not in ("wheel_missing", "lock_missing"):
                    raise
                warnings.append(f"`tune` will try no GPU with this bundle, which lacks its tools. {error.message}")
        folder.mkdir(parents=True, exist_ok=True)
        wheels = [_copy(path, folder / path.name) for path in fetcher.wheels(wanted)]
        if with_tool:
            wheels.append(_pack_tool(folder))
        signals.past_undoing()  # more wheels do a bundle no harm, but its locks and its manifest belong together
        _copy_locks(locks, folder, locks_folder)
        result = Bundle(
            folder=str(folder),
            profile="auto" if len(served) > 1 else "cpu",
            platform=target.platform,
            python=target.python,
            without=without,
            fallback=fallback,
            beside=beside,
            wheels=sorted(wheel.name for wheel in wheels),
            size_bytes=sum(wheel.stat().st_size for wheel in wheels),
            downloaded_bytes=fetcher.downloaded,
            warnings=warnings,
        )
    manifest.write(BundleManifest(**plain(result.model_dump(include=_IN_MANIFEST))))
    return result


def _target(platform: str, python: str, glibc: str | None, options: Options) -> tuple[Target, list[str]]:
    """The other machine with the best build that it can have, and a warning if that is not the one asked for."""
    if platform not in tables().platforms or missing_build(CPU_RUNTIME, platform, glibc):
        supported = ", ".join(name for name, known in tables().platforms.items() if known.builds)
        message = f"ONNX Runtime has no build for {platform}."
        raise SetupError("platform_unsupported", message, f"--platform takes {supported}.")
    if options.profile == "cpu":
        return Target(platform, python, CPU_RUNTIME), []
    no_gpu_build = missing_build(GPU_RUNTIME, platform, glibc)
    if no_gpu_build:
        return Target(platform, python, CPU_RUNTIME), [f"{no_gpu_build}, so the bundle has the CPU build only."]
    return Target(platform, python, GPU_RUNTIME), []


def _each_once(pins: Sequence[Pin]) -> list[Pin]:
    first: dict[tuple[str, str], Pin] = {}
    for pin in pins:
        first.setdefault((pin.name, pin.version), pin)
    return list(first.values())


def _copy_locks(locks: list[Lock], folder: Path, source: Path) -> None:
    """A bundle that is made again without a fallback must not keep its lock."""
    for lock in locks:
        _copy(lock.path, lock_path(folder, lock.name))
    if (folder / BUNDLE_FILE).exists() and not folder.samefile(source):
        for name in set(BUILD_OF_LOCK) - {lock.name for lock in locks}:
            lock_path(folder, name).unlink(missing_ok=True)


def _tool_pins(target: Target, sources: Sources) -> list[Pin]:
    """Our dependencies there, at the versions that run here wherever those have a wheel."""
    entries = []
    for text in own_distribution(INSTALLER).requires or ():
        entry = entry_on(Line(Path(INSTALLER), None, text))
        if entry.holds_on(target):
            entries.append(replace(entry, requirement=for_build(entry.requirement, target.build)))
    installed: dict[str, Version] = {}
    for distribution in metadata.distributions():
        installed.setdefault(canonical(distribution.name), Version(distribution.version))
    installed.pop("setuptools", None)  # the one that Python 3.11's venv brings cannot be imported on 3.12
    with Index(sources) as index, tempfile.TemporaryDirectory() as scratch:
        catalogue = Catalogue(index, {})
        group = Group({target: entries}, catalogue)
        try:
            group.solve(installed, Path(scratch))
        except Unmet as error:
            fix = "imprint-setup itself needs it. --no-tool leaves the tool out."
            raise SetupError("wheel_missing", error.message, fix) from None
        return [catalogue.pin(name, group.chosen[name]) for name in group.needs]


def _copy(source: Path, destination: Path) -> Path:
    if not (destination.exists() and source.samefile(destination)):
        draft = Path(draft_of(destination))
        try:
            shutil.copyfile(source, draft)
            move(draft, destination)
        finally:
            draft.unlink(missing_ok=True)
    return destination


def _pack_tool(folder: Path) -> Path:
    """A wheel of this very tool, whether it runs from a wheel or from a checkout."""
    tool, package = own_distribution(INSTALLER), Path(shipped.__file__).parent
    stem = f"imprint_setup-{tool.version}"
    files = {f"{stem}.dist-info/WHEEL": _WHEEL, f"{stem}.dist-info/RECORD": b""}  # an installer writes the real one
    for path in (*package.rglob("*.py"), package / "py.typed"):
        files[path.relative_to(package.parent).as_posix()] = path.read_bytes()
    for path in (*shipped.LOCKS.glob("*.lock.txt"), *shipped.REQUIREMENTS.glob("*.txt"), *shipped.DATA.glob("*.toml")):
        files[f"{package.name}/_shipped/{path.parent.name}/{path.name}"] = path.read_bytes()
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        files[f"{stem}.dist-info/{name}"] = (tool.read_text(name) or "").encode()
    wheel = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for member, data in files.items():
            archive.writestr(zipfile.ZipInfo(member), data)  # undated, so the same files give the same hash
    return wheel
