"""What an environment holds. It is all read by `read_contents`, so that the planners open no file."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .._plumbing import reads
from ..documents.stored import ActiveRuntime
from ..packages import CUDA_LIBRARIES, GPU_RUNTIME
from ..project.pyproject import NAME, nearest_pyproject, read_pyproject
from ..project.tools import TOOLS, tools_of
from ..user_python.imprint_runtime.cuda import Copies, Library, Sources
from ..user_python.imprint_runtime.decision import Decision, plugin_folders
from ..user_python.imprint_runtime.folders import special_build_in
from .inventory import Distribution, Inventory, Neighbours
from .locate import Environment
from .overlays import Overlay, read_overlays

_RECEIPTS = {"uv-receipt.toml": "uv tool", "pipx_metadata.json": "pipx"}


@dataclass(frozen=True, kw_only=True)
class Contents:
    environment: Environment
    inventory: Inventory
    neighbours: Neighbours
    damaged: Mapping[Distribution, str] = field(default_factory=dict)  # what is wrong with each
    overlays: Sequence[Overlay]
    active_overlay: Overlay | None
    plugin_overlays: Sequence[Overlay]  # those that `runtime.json` lists beside the runtime
    manager: str | None  # the project's tool
    project_file: Path | None
    gpu_build: Distribution | None  # in site-packages, if programs get its files whole
    special_builds: Sequence[str]  # any but the plain CPU build, in every folder that programs see
    library_copies: Mapping[int, Sequence[Copies]]  # of each of NVIDIA's libraries, by CUDA major
    library_sizes: Mapping[str, int]  # of the files of those that lie in a plain folder

    @property
    def has_a_projects_tool(self) -> bool:
        return any(tool.name == self.manager for tool in TOOLS)

    @property
    def in_overlays(self) -> list[Distribution]:
        return [package for overlay in self.overlays for package in overlay.packages]

    @property
    def overlays_in_use(self) -> list[Overlay]:
        return list(filter(None, [self.active_overlay, *self.plugin_overlays]))

    def is_intact(self, packages: Iterable[Distribution]) -> bool:
        return self.damaged.keys().isdisjoint(packages)

    def libraries(self, cuda_major: int | None, leaving: Sequence[Distribution] = ()) -> dict[str, Library]:
        """The environment's own NVIDIA libraries that a build for this CUDA major would load, by name."""
        leaving_folders = [package.info for package in leaving]
        libraries = {}
        for copies in self.library_copies.get(cuda_major or 0, ()):
            library = copies.choose(leaving_folders)
            if library:
                libraries[library.name] = library
        return libraries

    def package_of(self, library: Library) -> Distribution | None:
        """None for one that conda put in the environment's `lib`."""
        torch = self.inventory.get("torch")
        if torch and library.source == os.path.join(torch.site, "torch", "lib"):
            return torch
        return self.package_at(library.source)

    def package_at(self, info: str | None) -> Distribution | None:
        return next((each for each in (*self.inventory.all, *self.in_overlays) if each.info == info), None)


def read_contents(
    environment: Environment, active: ActiveRuntime, decision: Decision, cuda_majors: Iterable[int | None]
) -> Contents:
    """`cuda_majors` are the locks'. No file is compared with its RECORD yet."""
    inventory, overlays = Inventory(environment), read_overlays(environment)
    active_overlay = next((overlay for overlay in overlays if overlay.name == active.overlay), None)
    gpu_build = inventory.gpu_build
    for build in inventory.builds:
        if build.info == decision.build:
            # The user has installed it since the overlay was made. It is theirs, although it overwrote the CPU build.
            has_replaced_overlay = active_overlay and not decision.is_overlay_damaged
            if has_replaced_overlay:
                active_overlay = None
            is_listed = active.listed_as == os.path.basename(build.info)
            if build.name == GPU_RUNTIME and not build.ours and (has_replaced_overlay or is_listed):
                gpu_build = build

    majors = {*cuda_majors, *(package.cuda_major for package in inventory.all)}
    majors.update(overlay.build.cuda_major for overlay in overlays if overlay.build)
    sites = environment.python.sites_of_programs if environment.exists else []
    copies, sizes = _read_libraries(Sources(sites), filter(None, majors))
    listed = plugin_folders(active.model_dump())
    return Contents(
        environment=environment,
        inventory=inventory,
        neighbours=Neighbours(inventory, environment.python.markers),
        overlays=overlays,
        active_overlay=active_overlay,
        plugin_overlays=[overlay for overlay in overlays if overlay.name in listed],
        manager=manager_of(environment, inventory),
        project_file=nearest_pyproject(_project_folders(environment)),
        gpu_build=gpu_build,
        special_builds=list(filter(None, map(special_build_in, sites))),
        library_copies=copies,
        library_sizes=sizes,
    )


def _read_libraries(sources: Sources, majors: Iterable[int]) -> tuple[dict[int, list[Copies]], dict[str, int]]:
    reads.note(*sources.plain_folders)
    by_major, sizes = {}, {}
    for major in majors:
        by_major[major] = [sources.copies(name, major) for name in CUDA_LIBRARIES]
        for copies in by_major[major]:
            for library in filter(None, [copies.of_pytorch, copies.of_conda]):
                for path in filter(reads.is_file, library.files):
                    sizes[path] = os.path.getsize(path)
    return by_major, sizes


def manager_of(environment: Environment, inventory: Inventory) -> str | None:
    """The name of a project's tool, conda, pipx or `uv tool`; None for an environment that none of them owns."""
    root = environment.root
    if environment.search and environment.search.tool:
        return environment.search.tool.name
    if (root / "conda-meta").is_dir():
        return "pixi" if ".pixi" in root.parts else "conda"
    for receipt, manager in _RECEIPTS.items():
        if reads.is_file(root / receipt):
            return manager
    for folder in _project_folders(environment):
        for tool in tools_of(read_pyproject(folder / NAME)):
            return tool.name
    for package in inventory.all:
        if package.inside and package.installed_by in ("poetry", "pdm"):
            return package.installed_by
    return None


def _project_folders(environment: Environment) -> list[Path]:
    """A project's environment is `.venv` in its folder, unless its tool keeps it elsewhere."""
    folders = [environment.root.parent] if environment.root.name == ".venv" else []
    if environment.search and environment.search.project:
        folders.append(environment.search.project.folder)
    return folders
