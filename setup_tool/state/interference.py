"""What keeps programs from the runtime that a run chose, going by a plainly started interpreter's answer."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from .._plumbing.redaction import printable
from .._plumbing.words import quoted
from ..documents.runs import Build
from ..environment import hook
from ..environment.program import Program
from ..messages import Reason
from ..user_python.imprint_runtime import folders, records
from ..user_python.imprint_runtime.decision import IN_USE, Decision, decide, first_with_runtime, is_same_folder
from .survey import Snapshot, layout_of


@dataclass(frozen=True)
class Interference:
    """Why programs do not get the proven runtime, and what they get instead."""

    reason: Reason
    runtime: Build
    version: str | None
    is_another_copy: bool = True  # otherwise they import the proven runtime, and only CUDA is withheld


def find_interference(snapshot: Snapshot, program: Program | None, *, expects_gpu: bool) -> Interference | None:
    """Compares the interpreter's answer with the environment, which it reads afresh: a run may have changed it."""
    if program is None:
        return Interference(_python_does_not_start(snapshot), "cpu", None) if expects_gpu else None
    layout = layout_of(snapshot.environment, snapshot.settings.data_dir)
    layout.sites = list(dict.fromkeys([*filter(folders.is_site, program.path), *layout.sites]))
    decision = decide(layout)
    expected = decision.recorded or first_with_runtime(snapshot.environment.python.own_sites_first)
    needs_hook = snapshot.settings.autoload and bool(decision.overlay or (expects_gpu and layout.record))
    if needs_hook and not program.hook_ran:
        return _instead(program, _hook_did_not_run(snapshot, program))
    if program.file and not is_same_folder(program.root, expected):
        is_damaged = decision.is_overlay_damaged and is_same_folder(program.root, layout.found)
        return None if is_damaged else _instead(program, _shadowed(snapshot, program))
    if program.file is None and decision.overlay:
        return _instead(program, _nothing_to_import())
    if expects_gpu and decision.withheld and decision.withheld.code != "profile_cpu":  # which a dry run would change
        return replace(_instead(program, _withheld(decision)), is_another_copy=False)
    return None


def find_copy_in_front(snapshot: Snapshot, program: Program | None) -> Interference | None:
    """For a dry run: the one obstacle that no change to the environment removes."""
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
        return Interference(reason, "cpu", None)
    package = os.path.join(program.root, folders.PACKAGE)
    is_package = os.path.dirname(program.file) == package
    build = folders.build_in(program.root) if is_package else None
    if build:
        version: str | None = folders.name_and_version(build)[1]
    else:
        version = folders.stated_version(program.file)
    has_cuda = is_package and folders.cuda_major_of(package)
    return Interference(reason, "gpu" if has_cuda else "cpu", version and printable(version))


def _python_does_not_start(snapshot: Snapshot) -> Reason:
    message = f"{snapshot.environment.python.executable} does not start with this shell's variables."
    return Reason("python_unusable", message, "Check PYTHONHOME and PYTHONPATH.")


def _nothing_to_import() -> Reason:
    if os.environ.get("IMPRINT_OVERLAY") == "0":
        message = "Programs find no ONNX Runtime: IMPRINT_OVERLAY is 0, and only the overlay has one."
        return Reason("runtime_shadowed", message, "Unset that variable.")
    message = "Programs find no ONNX Runtime: start-up code keeps them from the overlay."
    return Reason("runtime_shadowed", message, "Look for it in a `.pth` file or `sitecustomize.py`.")


def _hook_did_not_run(snapshot: Snapshot, program: Program) -> Reason:
    if program.file:
        message = f"The start-up hook does not run, so programs import {program.file} without the GPU's libraries."
    else:
        message = "The start-up hook does not run, so programs find no ONNX Runtime."
    if hook.outdated(hook.wanted_files(snapshot.environment, autoload=True)):
        return Reason("no_autoload", message, "Run `imprint-setup --autoload`.")
    fix = "Let Python read `.pth` files: if a `._pth` file lies beside it, add the line `import site` there."
    return Reason("no_autoload", message, fix)


def _shadowed(snapshot: Snapshot, program: Program) -> Reason:
    assert program.root
    cause, fix = _why_it_comes_first(snapshot, program.root)
    return Reason("runtime_shadowed", f"Programs import another ONNX Runtime, {program.file}: {cause}.", fix)


def _why_it_comes_first(snapshot: Snapshot, root: str) -> tuple[str, str]:
    """The cause and its remedy. This only words the finding: the interpreter has made it."""
    python = snapshot.environment.python
    on_pythonpath = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    is_in_environment = _is_in_environment(snapshot, root)
    if is_in_environment and os.environ.get("IMPRINT_OVERLAY") == "0":
        return "IMPRINT_OVERLAY is 0", "Unset that variable."
    if _is_among(root, python.own_sites):
        if folders.special_build_in(root):
            return "it was installed after ours", "Uninstall it to get ours back. A run treats it as yours."
        return "the start-up hook does not get to choose", "Look for start-up code that imports it, in a `.pth` file."
    if _is_among(root, list(on_pythonpath)):
        if is_in_environment and is_same_folder(root, python.user_site):  # programs see it without the variable too
            fix = "Uninstall it there; or take it off PYTHONPATH, and set PYTHONNOUSERSITE=1."
            return "it is in your user site, which is also on PYTHONPATH", fix
        return "it is on PYTHONPATH", "Remove it, or take it off PYTHONPATH."
    if os.path.isfile(os.path.join(root, IN_USE)):  # as under `uv run --with`, whose environment is a temporary one
        owner = quoted(Path(root).parents[2])
        return f"it is the overlay of {owner}, whose packages this environment sees", f"Name that with --venv {owner}."
    if is_same_folder(root, python.user_site):
        return "it is in your user site", "Uninstall it there, or set PYTHONNOUSERSITE=1."
    if is_same_folder(root, os.curdir):
        return "it lies in the working folder", "Rename it, or start programs from another folder."
    if is_in_environment:
        return "it was installed in the base environment after ours", "Uninstall it there."
    return "start-up code puts it on the path", "Remove it, or the `.pth` file or `sitecustomize.py` that names it."


def _withheld(decision: Decision) -> Reason:
    assert decision.withheld
    withheld = decision.withheld
    fix = withheld.remedy if withheld.code == "foreign_library" else "Run `imprint-setup --repair --retry-gpu`."
    return Reason(withheld.code, f"Programs do not get CUDA, because {withheld.because}.", fix)


def _is_in_environment(snapshot: Snapshot, root: str) -> bool:
    environment = snapshot.environment
    return _is_among(root, environment.python.own_sites_first) or root.startswith(f"{environment.home}{os.sep}")


def _is_among(folder: str, others: list[str]) -> bool:
    return any(is_same_folder(folder, other) for other in others)
