"""`bundle`: the locks and their wheels, for a machine without a network."""

import shutil
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..environment.locate import locate
from ..errors import SetupError, file_errors
from ..host.hardware import missing_build, tables
from ..lockfile.lock import Pin
from ..lockfile.read import lock_path, read_lock
from ..messages import Document, Event, Progress
from ..options import Options, Profile
from ..packages import INSTALLER, RUNTIME, Build, canonical, left_out
from ..settings import BUNDLE_FILE, resolve
from ..storage import JsonFile, rename
from ..wheels.cache import Cache
from ..wheels.fetch import Fetcher
from ..wheels.index import Index
from ..wheels.pack import own_distribution, pack_tool
from ..wheels.sources import Sources, configured_sources
from .closure import Catalogue
from .targets import Target


class Bundle(Document, frozen=True):
    folder: str
    profile: Profile
    platform: str
    python: str
    without: tuple[str, ...]
    wheels: list[str]
    size_bytes: int
    downloaded_bytes: int
    warnings: list[str]


def bundle(
    folder: Path, platform: str | None, python: str | None, with_tool: bool, options: Options, progress: Progress
) -> Bundle:
    here = locate(options)
    locks_folder = resolve(options, here).locks
    locks = {build: read_lock(locks_folder, build) for build in RUNTIME}
    name, version = platform or here.python.platform, python or here.python.version
    glibc = "99" if platform else here.python.glibc
    if name not in tables().platforms or missing_build("cpu", name, glibc):
        supported = ", ".join(each for each, known in tables().platforms.items() if known.builds)
        raise SetupError(
            "platform_unsupported", f"ONNX Runtime has no build for {name}.", f"--platform takes {supported}."
        )
    no_gpu = None if options.profile == "cpu" else missing_build("gpu", name, glibc)
    builds: list[Build] = ["cpu"] if options.profile == "cpu" or no_gpu else ["cpu", "gpu"]
    manifest = JsonFile.read(folder / BUNDLE_FILE)
    for lock in locks.values():
        copy = lock_path(folder, lock.build)
        if copy.exists() and not manifest.content and copy.read_bytes() != lock.path.read_bytes():
            raise SetupError(
                "not_a_bundle", f"{folder} is no bundle, and has another {copy.name}.", "Name a new folder."
            )

    target, without = Target(name, version, builds[-1]), options.without or ()
    is_here = (name, version) == (here.python.platform, here.python.version) and not platform
    markers, tags = (here.python.markers, here.python.tags()) if is_here else (target.markers, list(target.tags))
    pins = [pin for build in builds for pin in locks[build].select(markers).pins if not left_out(pin.name, without)]
    sources = configured_sources(options, lock_options=tuple(o for lock in locks.values() for o in lock.options))
    if with_tool:
        progress(Event("step", "Finding the wheels that imprint-setup itself needs"))
        pins += _tool_pins(Target(name, version, "cpu"), sources)

    def store(path: Path, _sha256: str, _check: Callable[[], None]) -> Path:
        return _copy(path, folder / path.name)

    with Fetcher(sources, Cache(options.cache_dir), tags, str(target), progress) as fetcher, file_errors(folder):
        wanted = fetcher.find(list({(pin.name, pin.version): pin for pin in reversed(pins)}.values()))
        folder.mkdir(parents=True, exist_ok=True)
        wheels = fetcher.get(wanted, store) + ([pack_tool(folder)] if with_tool else [])
        for lock in locks.values():
            _copy(lock.path, lock_path(folder, lock.build))
        result = Bundle(
            folder=str(folder),
            profile="auto" if "gpu" in builds else "cpu",
            platform=name,
            python=version,
            without=without,
            wheels=sorted(wheel.name for wheel in wheels),
            size_bytes=sum(wheel.stat().st_size for wheel in wheels),
            downloaded_bytes=fetcher.downloaded,
            warnings=[f"{no_gpu}, so the bundle has the CPU build only."] if no_gpu else [],
        )
    manifest.write({key: result.to_dict()[key] for key in ("profile", "platform", "python", "without", "wheels")})
    return result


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
            catalogue = Catalogue(index)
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
        draft = destination.with_name(f".{destination.name}.tmp")
        try:
            shutil.copyfile(source, draft)
            rename(draft, destination)
        finally:
            draft.unlink(missing_ok=True)
    return destination
