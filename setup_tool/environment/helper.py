"""The `imprint-runtime` package that goes into the environment, with or without its start-up hook."""

from pathlib import Path

from .. import target
from ..packages import HELPER
from .inventory import Inventory


def files(hook: bool) -> dict[str, bytes]:
    names = ["imprint_runtime.py", "imprint_autoload.py"] if hook else ["imprint_runtime.py"]
    found = {name: Path(target.__file__).with_name(name).read_bytes() for name in names}
    return found | ({"imprint_runtime.pth": b"import imprint_autoload\n"} if hook else {})


def is_current(inventory: Inventory, hook: bool) -> bool:
    installed = inventory.inside(HELPER)
    if len(installed) != 1 or not installed[0].record:
        return False
    paths = [Path(line.path) for line in installed[0].record if line.path.endswith((".py", ".pth"))]
    try:
        return {path.name: path.read_bytes() for path in paths} == files(hook)
    except OSError:
        return False
