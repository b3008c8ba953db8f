"""Which tool manages an environment, and which project it belongs to."""

from pathlib import Path

from .._plumbing import reads
from ..project.pyproject import NAME, nearest_pyproject, read_pyproject
from ..project.tools import tools_of
from .inventory import Inventory
from .locate import Environment

_RECEIPTS = {"uv-receipt.toml": "uv tool", "pipx_metadata.json": "pipx"}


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


def project_file(environment: Environment) -> Path | None:
    return nearest_pyproject(_project_folders(environment))


def _project_folders(environment: Environment) -> list[Path]:
    """A project's environment is `.venv` in its folder, unless its tool keeps it elsewhere."""
    folders = [environment.root.parent] if environment.root.name == ".venv" else []
    if environment.search and environment.search.project:
        folders.append(environment.search.project.folder)
    return folders
