"""Leaves a reply with `memo.py`, if it rests on nothing but the files that the survey read and the driver's answer."""

import os

from ..environment import swap_folder
from ..environment.activation import Activation
from ..environment.notebook import is_in_a_cell
from ..environment.program import Program
from ..smoke.report import DRIVER_LIBRARIES
from .memo import Asked, Memo
from .survey import Snapshot


def remember(memo: Memo, reply: object, snapshot: Snapshot, program: Program | None) -> None:
    if program and _is_repeatable(snapshot):
        asked = Asked(snapshot.machine.python.executable, program, always=snapshot.options.require_gpu)
        memo.context["activation"] = Activation.of(snapshot.environment, snapshot.settings.data_dir)
        memo.keep(reply, snapshot.reads, snapshot.machine.driver, asked)


def _is_repeatable(snapshot: Snapshot) -> bool:
    state = snapshot.verdicts.file.document
    if state.timeouts:  # the pause after them ends by itself
        return False
    if state.fails_with or _blames_a_library(snapshot) or snapshot.machine.graphics:  # only a child can tell of these
        return False
    if _depends_on_the_active_python(snapshot) or swap_folder.leftovers(snapshot.environment.home):
        return False
    return snapshot.environment.exists and not snapshot.options.repair


def _blames_a_library(snapshot: Snapshot) -> bool:
    blamed, driver = snapshot.verdicts.blamed, snapshot.machine.driver
    if snapshot.settings.profile != "gpu" and (driver is None or driver.state == "absent"):
        blamed = blamed.difference(DRIVER_LIBRARIES)  # they matter only once a driver answers
    return bool(blamed)


def _depends_on_the_active_python(snapshot: Snapshot) -> bool:
    named = snapshot.options.python
    if named and os.path.abspath(named) != snapshot.machine.python.executable:  # by name, or through a shim
        return True
    if snapshot.options.looks_upwards and not (named or snapshot.options.venv) and is_in_a_cell():
        return True  # another kernel has the same variables
    if snapshot.environment.is_a_scripts and snapshot.options.command[0] in ("python", "python3"):
        return True  # the memo does not know which script follows
    return snapshot.environment.is_a_guess
