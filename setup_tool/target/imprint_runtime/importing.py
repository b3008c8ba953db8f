"""What happens at `import onnxruntime`: which copy a program gets, the guard, and loading the GPU's libraries."""

from __future__ import annotations

import os
import sys

from . import cuda, records, sessions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

IN_USE = "in-use"  # a file in each overlay, which every program that imported it keeps open and locked

_selected: tuple[dict[str, Any], str | None] | None = None
_prepared = False
_webgpu_registered = False


def redirect(spec: Any) -> None:
    from importlib.machinery import PathFinder

    # A copy that the user put in front, as with PYTHONPATH, is the one that they asked for.
    if not spec.origin or _is_in_our_site(spec.origin):
        _, folder = _selection()
        redirected = PathFinder.find_spec(spec.name, [folder]) if folder else None
        if redirected:
            vars(spec).update(vars(redirected))


def complete(spec: Any) -> None:
    redirect(spec)
    if spec.name == "onnxruntime" and spec.origin:
        _prepare_around(spec.loader, os.path.dirname(spec.origin))


def find_distributions(name: str) -> list[Any]:
    from importlib.metadata import Distribution

    overlay = records.active().get("overlay")
    if not overlay or _bypassed():
        return []
    folder, prefix = os.path.join(records.home(), overlay), name.replace("-", "_") + "-"
    entries = os.listdir(folder) if os.path.isdir(folder) else []
    return [Distribution.at(os.path.join(folder, entry)) for entry in entries if entry.startswith(prefix)]


def import_runtime() -> Any:
    """onnxruntime with its libraries loaded, with or without the hook."""
    import onnxruntime

    if not _prepared:
        _finish(onnxruntime, _load_cuda(os.path.dirname(onnxruntime.__file__)))
    return onnxruntime


def register_webgpu(onnxruntime: Any) -> bool:
    global _webgpu_registered
    if not _webgpu_registered:
        try:
            sessions.register_webgpu(onnxruntime)
        except Exception as error:
            sessions.warn(f"WebGPU is off: its plugin did not load ({error}). {_run('update')}")
            return False
        _webgpu_registered = True
    return True


def _run(command: str) -> str:
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return f"Run `imprint-setup {command} --python {python}`."


def _is_in_our_site(origin: str) -> bool:
    return os.path.realpath(os.path.dirname(os.path.dirname(origin))) == os.path.realpath(records.SITE)


def _bypassed() -> bool:
    return os.environ.get("IMPRINT_OVERLAY") == "0"


def _selection() -> tuple[dict[str, Any], str | None]:
    """The record of the active runtime, and the folder to import it from if that is not site-packages."""
    global _selected
    while _selected is None:
        record = records.active()
        name = _folder_named_by(record)
        folder = os.path.join(records.home(), name) if name else None
        if folder is None:
            _selected = record, None
        elif _hold(folder) and has_files(folder, record):
            _selected = record, folder
        elif record == records.active():  # otherwise a run has just replaced it, and we take the new one
            sessions.warn(f"The GPU is off: files of its runtime are missing or changed. {_run('update')}")
            _selected = {}, None
    return _selected


def _folder_named_by(record: dict[str, Any]) -> str | None:
    if _bypassed():
        return None
    if record.get("overlay"):
        return str(record["overlay"])
    still_listed = record.get("spare") and os.path.isdir(os.path.join(records.SITE, str(record.get("listed_as"))))
    if still_listed and not has_files(records.SITE, record):
        return str(record["spare"])
    return None


def _hold(folder: str) -> bool:
    """Keeps a run from deleting the folder until this process ends."""
    try:
        descriptor = os.open(os.path.join(folder, IN_USE), os.O_RDONLY)
    except OSError:
        return False
    if sys.platform != "win32":  # there, the open file is enough
        import contextlib
        import fcntl

        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_SH)
    return True


def has_files(root: str, record: dict[str, Any]) -> bool:
    sizes = records.as_dict(record.get("files"))
    return all(cuda.has_size(os.path.join(root, path), size) for path, size in sizes.items())


def _prepare_around(loader: Any, package: str) -> None:
    execute = loader.exec_module

    def exec_module(module: Any) -> None:
        if module.__name__ != "onnxruntime" or _prepared:
            execute(module)
            return
        fault = _never_failing(_load_cuda, package)  # first, because some builds (1.27) link the CUDA runtime
        execute(module)
        _never_failing(_finish, module, fault)

    loader.exec_module = exec_module


def _never_failing(step: Any, *arguments: Any) -> Any:
    try:
        return step(*arguments)
    except Exception as error:
        sessions.warn(f"Could not prepare the GPU ({error!r}). {_run('doctor')}")
        return None


def _load_cuda(package: str) -> str | None:
    """The guard: loads the libraries only if they are whole, and otherwise says what is wrong."""
    major = cuda.major_of(package)
    if major is None:
        return None
    record, folder = _selection()
    sites = [path for path in sys.path if path.endswith("-packages")]
    libraries = cuda.find(sites + ([folder] if folder else []), major)
    is_recorded_build = bool(folder) or os.path.isdir(os.path.join(records.SITE, str(record.get("listed_as"))))
    fault = cuda.fault(libraries, records.as_list(record.get("libraries")) if is_recorded_build else [])
    if fault is None:
        cuda.load(libraries)
    return fault


def _finish(onnxruntime: Any, fault: str | None) -> None:
    global _prepared
    _prepared = True
    if os.environ.get("IMPRINT_TRACE", "0") not in ("", "0"):
        sessions.trace(onnxruntime, fault)
    if fault:
        sessions.warn(f"CUDA is off, because {fault}. {_run('update')}")
        sessions.withhold_cuda(onnxruntime)
        return
    if sessions.CUDA in onnxruntime.get_available_providers():
        for line in cuda.preload_dlls(onnxruntime).splitlines():
            if "torch" not in line.lower():  # its advice on PyTorch's CUDA version does not hold here
                sessions.write_error(line)
    if _selection()[0].get("backend") == "webgpu" and not _bypassed():
        register_webgpu(onnxruntime)
