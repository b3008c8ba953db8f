"""What a snapshot was read from, so that `memo.py` can tell when it would be read the same again."""

import os
from pathlib import Path

from .. import shipped
from ..environment import hook, overlays, project, swap_folder
from ..environment.locate import names_none
from ..environment.program import Program
from ..lockfile.lock import BUILD_OF_LOCK
from ..lockfile.read import lock_path
from ..smoke.report import DRIVER_LIBRARIES
from .memo import Asked, Memo
from .survey import Snapshot, packages_to_check


def remember(memo: Memo, reply: object, snapshot: Snapshot, program: Program | None) -> None:
    if program and _rests_on_files_and_the_driver(snapshot):
        asked = Asked(snapshot.machine.python.executable, program, always=snapshot.options.require_gpu)
        memo.keep(reply, _files_read(snapshot), snapshot.machine.driver, asked)


def _rests_on_files_and_the_driver(snapshot: Snapshot) -> bool:
    """And not on the time, a system library, a graphics adapter or which Python is active."""
    verdicts, driver = snapshot.verdicts, snapshot.machine.driver
    blamed = {verdict.blamed for verdict in verdicts.history if verdict.blamed}
    if snapshot.settings.profile != "gpu" and (driver is None or driver.state == "absent"):
        blamed.difference_update(DRIVER_LIBRARIES)  # they matter only once a driver answers
    if verdicts.file.document.timeouts or verdicts.file.document.fails_with or blamed:
        return False
    named = snapshot.options.python
    is_by_name = named and os.path.abspath(named) != snapshot.machine.python.executable  # or through a shim
    if snapshot.machine.graphics or names_none(snapshot.options) or is_by_name:
        return False
    if swap_folder.leftovers(snapshot.environment.home) or snapshot.options.repair:
        return False
    return snapshot.environment.exists


def _files_read(snapshot: Snapshot) -> list[str | Path]:
    environment, settings = snapshot.environment, snapshot.settings
    python, home = environment.python, environment.home
    sites = python.own_sites_first
    lock_folders = (settings.locks, settings.named_locks, shipped.LOCKS, Path("locks"))
    files: list[str | Path] = [
        *(python.executable, environment.root / "pyvenv.cfg", environment.root / "conda-meta"),
        *(home, home / overlays.FOLDER, snapshot.active.path, snapshot.checked_file.path),
        *(snapshot.verdicts.file.path, snapshot.models.path, *settings.files),
        *(lock_path(folder, name) for folder in lock_folders for name in BUILD_OF_LOCK),
        *shipped.DATA.glob("*.toml"),
        *sites,
        *(path for site in sites for path in Path(site).glob("*.pth")),
        *hook.wanted_files(environment, helper=True, autoload=True),
        *project.project_files(environment),
        *(path for library in snapshot.decision.libraries for path in library.files),
        environment.root / "lib",
        *(each.folder for each in snapshot.contents.overlays),
        *(saved.model for saved in snapshot.models.document.models),
        os.path.join(snapshot.contents.inventory.folder, "__init__.py"),
    ]
    for package in packages_to_check(snapshot):
        files += [package.info, *(line.path for line in package.record or () if not line.name.endswith(".pyc"))]
    return files
