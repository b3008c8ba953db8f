"""What the survey records is what wakes `watch`."""

import os
import shutil

from setup_tool.commands.watch import ChangeDetector
from setup_tool.environment import hook
from setup_tool.options import Options

from .kit.desk import Desk
from .kit.world import ENGINES


def test_watch_is_not_woken_by_bytecode_or_a_link_and_is_by_a_changed_file(world, in_process):
    world.run()
    shutil.rmtree(world.site / "__pycache__")
    detector = ChangeDetector(Options(locks=world.locks))
    before = detector.read()
    world.program("import onnxruntime")
    os.link(world.site / ENGINES, world.folder / "link")
    assert detector.read() == before
    (world.site / "protobuf_module.py").write_text("edited")
    assert [topic for topic, state in detector.read().items() if state != before[topic]] == ["environment"]


def test_the_hook_is_switched_only_once_its_modules_are_written(tmp_path):
    *modules, pointer, autoload, _, _ = hook.wanted_files(Desk(tmp_path).environment, autoload=True)
    assert (pointer.parts[-2:], autoload.name) == (("imprint_runtime", "__init__.py"), "imprint_autoload.py")
    assert len({module.relative_to(pointer.parent).parts[0] for module in modules}) == 1
