"""What the survey records is what wakes `watch`."""

import os
import shutil

from setup_tool.commands.watch import ChangeDetector
from setup_tool.options import Options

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
