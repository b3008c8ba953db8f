"""The one family of errors, each with a code, a cause and a next step."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager


class SetupError(Exception):
    """Something that stopped the run. A GPU that fails its test is a result, not one of these."""

    def __init__(self, code: str, message: str, fix: str) -> None:
        self.code = code
        self.message = message
        self.fix = fix
        super().__init__(self.code, self.message, self.fix)

    def __str__(self) -> str:
        return f"{self.message} {self.fix}"

    def to_dict(self) -> dict[str, object]:
        """The document that `--json` prints for this failure."""
        return {"schema": 1, "error": {"code": self.code, "message": self.message, "fix": self.fix}}


@contextmanager
def file_errors(place: str | os.PathLike[str] = "a file") -> Iterator[None]:
    """Turn the operating system's complaints into ours. `place` is named when the error names no path."""
    try:
        yield
    except OSError as error:
        path, cause = error.filename or os.fspath(place), error.strerror or error
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            fix = "Free some space (`imprint-setup clean` may help) and run again."
            raise SetupError("disk_full", f"The disk filled up while writing {path}.", fix) from error
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            fix = "Run as a user who may write there, or choose another folder (--venv, --data-dir, --cache-dir)."
            raise SetupError("not_writable", f"Cannot use {path}: {cause}.", fix) from error
        if error.errno == errno.EEXIST and os.path.islink(path) and not os.path.exists(path):
            message = f"{path} is a link to {os.readlink(path)}, which is missing."
            raise SetupError("file_error", message, "Mount its disk, or remove the link.") from error
        raise SetupError("file_error", f"Cannot use {path}: {cause}.", "Check that path, then run again.") from error
