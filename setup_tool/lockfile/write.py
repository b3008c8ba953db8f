"""Changes a folder of locks as a whole, since locks from two runs need not fit together."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from .._plumbing import signals
from .._plumbing.files import write_atomically
from ..errors import SetupError, file_errors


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
