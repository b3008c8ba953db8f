"""What keeps programs from the runtime that a run chose, going by a plainly started interpreter's answer."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from .._plumbing.redaction import printable
from .._plumbing.words import quoted
from ..environment import hook
from ..environment.program import Program
from ..messages import Reason
from ..packages import CPU_RUNTIME, GPU_RUNTIME
from ..user_python.imprint_runtime import folders, records
from ..user_python.imprint_runtime.decision import IN_USE, decide, first_with_runtime, is_same_folder
from .survey import Snapshot, layout_of


@dataclass(frozen=True)
class Interference:
    """Why programs do not get the proven runtime, and what they get instead."""

    reason: Reason
    build: str = CPU_RUNTIME
    version: str | None = None
    is_another_copy: bool = True  # otherwise they import the proven runtime, and only CUDA is withheld


def find_interference(snapshot: Snapshot, program: Program | None, *, expects_gpu: bool) -> Interference | None:
    """Compares the interpreter's answer with the environment, which it reads afresh: a run may have changed it."""
    if program is None:
        message = f"{snapshot.environment.python.executable} does not start with this shell's variables."
        reason = Reason("python_unusable", message, "Check PYTHONHOME and PYTHONPATH.")
        return Interference(reason) if expects_gpu else None
    layout = layout_of(snapshot.environment, snapshot.settings.data_dir)
    layout.sites = list(dict.fromkeys([*filter(folders.is_site, program.path), *layout.sites]))
    decision = decide(layout)
    expected = decision.recorded or first_with_runtime(snapshot.environment.python.own_sites_first)
    needs_hook = snapshot.settings.autoload and bool(decision.overlay or (expects_gpu and layout.record))
    if needs_hook and not program.hook_ran:
        return _instead(program, _hook_did_not_run(snapshot, program))
    if program.file and not is_same_folder(program.root, expected):
        if decision.is_overlay_damaged and is_same_folder(program.root, layout.found):
            return None
        return _instead(program, _shadowed(snapshot, program))
    if program.file is None and decision.overlay:
        return _instead(program, _shadowed(snapshot, program))
    withheld = decision.withheld
    if expects_gpu and withheld and withheld.code != "profile_cpu":  # which a dry run would change
        fix = withheld.remedy if withheld.code == "foreign_library" else "Run `imprint-setup --repair --retry-gpu`."
        reason = Reason(withheld.code, f"Programs do not get CUDA, because {withheld.because}.", fix)
        return replace(_instead(program, reason), is_another_copy=False)
    return None


def find_copy_in_front(snapshot: Snapshot, program: Program | None) -> Interference | None:
    """For a dry run: the one interference that no change to the environment removes."""
    if program is None or program.root is None or _is_in_environment(snapshot, program.root):
        return None
    return _instead(program, _shadowed(snapshot, program))


def data_folder_warnings(snapshot: Snapshot) -> list[str]:
    """Warns if programs would look for the GPU's verdict in another folder.

    A read-only environment cannot remember its data folder.
    """
    data_dir = str(snapshot.settings.data_dir)
    if is_same_folder(records.data_folder(str(snapshot.environment.home)), data_dir):
        return []
    return [
        f"Programs do not know of the data folder {data_dir}, and so cannot go by the GPU's test. "
        f"Start them with IMPRINT_DATA_DIR={quoted(data_dir)}."
    ]


def _instead(program: Program, reason: Reason) -> Interference:
    if program.file is None or program.root is None:
        return Interference(reason)
    package = os.path.join(program.root, folders.PACKAGE)
    build, version = CPU_RUNTIME, folders.stated_version(program.file)
    if os.path.dirname(program.file) == package:  # otherwise it is a module of that name
        info = folders.build_in(program.root)
        if info:
            version = folders.name_and_version(info)[1]
        if folders.cuda_major_of(package):
            build = GPU_RUNTIME
    return Interference(reason, build, version and printable(version))


def _hook_did_not_run(snapshot: Snapshot, program: Program) -> Reason:
    message = "The start-up hook does not run, so programs find no ONNX Runtime."
    if program.file:
        message = f"The start-up hook does not run, so programs import {program.file} without the GPU's libraries."
    if hook.outdated(hook.wanted_files(snapshot.environment, autoload=True)):
        return Reason("no_autoload", message, "Run `imprint-setup --autoload`.")
    fix = "Let Python read `.pth` files: if a `._pth` file lies beside it, add the line `import site` there."
    return Reason("no_autoload", message, fix)


def _shadowed(snapshot: Snapshot, program: Program) -> Reason:
    cause, fix = _why_it_comes_first(snapshot, program.root)
    what = f"import another ONNX Runtime, {program.file}" if program.file else "find no ONNX Runtime"
    return Reason("runtime_shadowed", f"Programs {what}: {cause}.", fix)


def _why_it_comes_first(snapshot: Snapshot, root: str | None) -> tuple[str, str]:
    """The cause and its remedy. This only words the finding: the interpreter has made it."""
    python = snapshot.environment.python
    if os.environ.get("IMPRINT_OVERLAY") == "0" and (root is None or _is_in_environment(snapshot, root)):
        return "IMPRINT_OVERLAY is 0", "Unset that variable."
    if root is None or (_is_among(root, python.own_sites) and not folders.special_build_in(root)):
        return "start-up code bypasses the hook", "Look for it in a `.pth` file or `sitecustomize.py`."
    if _is_among(root, python.own_sites):
        return "it was installed after ours", "Uninstall it to get ours back. A run treats it as yours."
    if _is_among(root, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))):
        return "it is on PYTHONPATH", "Remove it, or take it off PYTHONPATH."
    if os.path.isfile(os.path.join(root, IN_USE)):  # as under `uv run --with`, whose environment is a temporary one
        owner = quoted(Path(root).parents[2])
        return f"it is the overlay of {owner}, whose packages this environment sees", f"Name that with --venv {owner}."
    if is_same_folder(root, python.user_site):
        return "it is in your user site", "Uninstall it there, or set PYTHONNOUSERSITE=1."
    if is_same_folder(root, os.curdir):
        return "it lies in the working folder", "Rename it, or start programs from another folder."
    return "it comes first on Python's path", "Remove it, or the `.pth` file or `sitecustomize.py` that puts it there."


def _is_in_environment(snapshot: Snapshot, root: str) -> bool:
    environment = snapshot.environment
    return _is_among(root, environment.python.own_sites_first) or root.startswith(f"{environment.home}{os.sep}")


def _is_among(folder: str, others: Iterable[str]) -> bool:
    return any(is_same_folder(folder, other) for other in others)
