"""Warnings on what lies around the runtime: the project, the user's own Python, and programs that are running."""

import os
from contextlib import suppress

from packaging.requirements import Requirement

from .._plumbing import reads
from .._plumbing.words import listed, quoted
from ..environment import processes
from ..environment.locate import python_on_path
from ..environment.neighbours import accepts
from ..environment.plan import advice_on_pin
from ..environment.program import Question
from ..errors import SetupError
from ..options import SHIPPED
from ..project.pyproject import Pyproject
from .folders import usual_locks
from .survey import Snapshot


def warnings_on_project(snapshot: Snapshot, build: str, version: str | None) -> list[str]:
    """For a run and for `status`. `build` and `version` are what programs get."""
    search, defaults = snapshot.environment.search, snapshot.settings.defaults
    warnings = [*(search.warnings if search else ()), *defaults.warnings, *_warnings_on_unused_locks(snapshot)]
    if defaults.project is None or version is None:
        return warnings
    for file in defaults.project.files:
        for requirement in _on_the_runtime(file, snapshot):
            if not accepts(requirement, version):
                asked = f"{file.path} asks for {requirement.name}{requirement.specifier}"
                advice = advice_on_pin(snapshot.locks["cpu"], defaults.project.root.path)
                warnings.append(f"{asked}, and programs get {build} {version}. {advice}")
    return list(dict.fromkeys(warnings))


def warnings_on_new_environment(snapshot: Snapshot) -> list[str]:
    """For one that was made although the user named none: their program does not run in it yet."""
    search, root = snapshot.environment.search, snapshot.environment.root
    if search is None or (search.tool and search.tool.making_installs):
        return []
    if search.tool:
        return [f"{root} is new, and lacks the project's packages. Run `{search.tool.install_command()}`."]
    python = python_on_path()
    if python is None or python.startswith(f"{root}{os.sep}"):
        return []
    with Question(python) as question:
        program = question.answer()
    if program is None or program.file is None:
        return []
    return [
        f"Your `python` has an ONNX Runtime of its own, and does not use the new {root}. "
        f"To set that one up, run `imprint-setup --python {quoted(python)}`."
    ]


def programs_to_restart(snapshot: Snapshot) -> list[str]:
    """Those that are running in the environment. The hook starts with Python, so they keep what they had."""
    environment = snapshot.environment
    if snapshot.options.host or environment.is_the_systems:  # which runs many programs that are not the user's
        return []
    return processes.running_in(environment.root)


def warning_on_running(programs: list[str]) -> str:
    return f"Programs and notebook kernels that are running keep their old runtime. Restart {listed(programs)}."


def _warnings_on_unused_locks(snapshot: Snapshot) -> list[str]:
    """An environment keeps the locks of its first run, and the project may have made its own since."""
    settings = snapshot.settings
    is_stated = "locks" in settings.chosen_folders or "locks" in settings.defaults.values
    if settings.locks_name != SHIPPED or is_stated:
        return []
    with reads.recording(snapshot.reads):
        found = usual_locks(snapshot.options, settings.defaults).path
    if found.resolve() == settings.locks.resolve():
        return []
    message = f"This environment was set up from the shipped locks, and not from those in {found}."
    return [f"{message} To use those, run `imprint-setup --locks {quoted(found)}`. Or give `--locks shipped` once."]


def _on_the_runtime(file: Pyproject, snapshot: Snapshot) -> list[Requirement]:
    """What a project asks of ONNX Runtime on this machine."""
    if "onnxruntime" not in file.text.lower():
        return []
    from ..resolve.pyproject import ranges_for_the_runtime  # most runs do without the resolver's modules
    from ..resolve.toml_file import TomlFile

    with suppress(SetupError):  # which its own tool reports
        asked = [entry.requirement for entry in ranges_for_the_runtime(TomlFile(file.path, file.text))]
        return [each for each in asked if not each.marker or each.marker.evaluate(snapshot.machine.python.markers)]
    return []
