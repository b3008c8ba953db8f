"""The order in which our own files are written."""

from setup_tool.environment import hook

from ..kit.desk import Desk


def test_the_hook_is_switched_only_once_its_modules_are_written(tmp_path):
    *modules, pointer, autoload, _, _ = hook.wanted_files(Desk(tmp_path).environment, autoload=True)
    assert (pointer.parts[-2:], autoload.name) == (("imprint_runtime", "__init__.py"), "imprint_autoload.py")
    assert len({module.relative_to(pointer.parent).parts[0] for module in modules}) == 1
