"""Which files in `.imprint` we can show to be ours. It may be a link, or hold a data folder or the user's own files."""

import os
from contextlib import suppress
from pathlib import Path

from .._plumbing.files import draft_of, files_under
from ..documents import storage
from ..documents.stored import (
    ActiveRuntime,
    CheckedFiles,
    GpuState,
    KnownDigests,
    Remembered,
    SavedModels,
    SavedProfile,
    Stored,
    TunedModels,
)
from ..environment import overlays, swap_folder
from ..environment.access import HOLDER_FILE, LOCK_FILE, holder_of
from ..errors import SetupError
from ..target.imprint_runtime.decision import is_same_folder
from ..target.imprint_runtime.identity import DIGESTS_FILE
from ..target.imprint_runtime.records import TUNED_FILE
from . import bundle_copy, verdicts
from .checked_files import CHECKED_FILE
from .models import MODELS_FILE
from .record import DATA_LOCK
from .settings import PROFILE_FILE, REMEMBERED_FILE
from .survey import ACTIVE_FILE, Snapshot

_OF_DATA_FOLDER: dict[str, type[Stored]] = {
    verdicts.FILE: GpuState,
    MODELS_FILE: SavedModels,
    PROFILE_FILE: SavedProfile,
    TUNED_FILE: TunedModels,
    DIGESTS_FILE: KnownDigests,
}
_OF_ENVIRONMENT: dict[str, type[Stored]] = {
    ACTIVE_FILE: ActiveRuntime,
    CHECKED_FILE: CheckedFiles,
    REMEMBERED_FILE: Remembered,  # last, since it says which the data folder is
}
_RECORDS = _OF_DATA_FOLDER | _OF_ENVIRONMENT


def own_records(snapshot: Snapshot) -> list[Path]:
    """The records that hold nothing but what we wrote. An application keeps its own keys in some of them."""
    home, data_dir = snapshot.environment.home, snapshot.settings.data_dir
    is_a_named_data_folder = data_dir != home and is_same_folder(str(data_dir), str(home))  # through a link
    kinds = _OF_ENVIRONMENT if is_a_named_data_folder else _RECORDS
    return [home / name for name, kind in kinds.items() if _is_wholly_ours(home / name, kind)]


def own_lock_files(home: Path) -> list[Path]:
    """A file lock is empty."""
    locks = [home / DATA_LOCK, home / LOCK_FILE]
    return [path for path in locks if os.path.isfile(path) and not path.is_symlink() and path.stat().st_size == 0]


def drafts(home: Path) -> list[Path]:
    """The half-written records of a run that was killed."""
    return [Path(draft) for name in _RECORDS if os.path.isfile(draft := draft_of(home / name))]


def others_files(snapshot: Snapshot) -> list[str]:
    """All that would be left in `.imprint` without ours."""
    environment, home = snapshot.environment, snapshot.environment.home
    ours = set(map(str, [*own_records(snapshot), *own_lock_files(home), *drafts(home)]))
    if (holder_of(home) or "").isdecimal():
        ours.add(str(home / HOLDER_FILE))
    for overlay in overlays.removable(environment):
        ours.update(overlays.files_of(overlay))
    for files in bundle_copy.copies_in(home).values():
        ours.update(files)
    swaps = swap_folder.leftovers(home)
    entries = [entry for entry in sorted(home.glob("*")) if entry not in swaps]
    return [path for entry in entries for path in _files_or_folder(entry) if path not in ours]


def _files_or_folder(entry: Path) -> list[str]:
    """Only `overlays` and the like are searched. The user's own folder may be vast."""
    if entry.name == overlays.FOLDER or entry.name.startswith("locks-"):
        return files_under(entry)
    return [str(entry)]


def _is_wholly_ours(path: Path, kind: type[Stored]) -> bool:
    with suppress(SetupError):
        content = storage.read(path, kind, megabytes=64).content
        return not path.is_symlink() and "schema" in content and set(content) <= {"schema", *kind.model_fields}
    return False
