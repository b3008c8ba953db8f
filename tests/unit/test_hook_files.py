"""Our own files in site-packages, and the order in which they are written."""

from modulefinder import ModuleFinder
from pathlib import Path

from setup_tool.environment import hook

from ..kit.desk import Desk


def test_the_hook_is_switched_only_once_its_modules_are_written(tmp_path):
    *modules, pointer, autoload, _, _ = hook.wanted_files(Desk(tmp_path).environment, autoload=True)
    assert (pointer.parts[-2:], autoload.name) == (("imprint_runtime", "__init__.py"), "imprint_autoload.py")
    assert len({module.relative_to(pointer.parent).parts[0] for module in modules}) == 1


def test_a_freezer_finds_every_module_of_the_hook_by_its_imports(tmp_path):
    files = hook.wanted_files(Desk(tmp_path).environment, autoload=True)
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    finder = ModuleFinder([str(path.parent)])
    finder.import_hook("imprint_runtime")
    found = {Path(module.__file__) for module in finder.modules.values() if module.__file__}
    assert found == {file for file in files if file.parent != path.parent}
