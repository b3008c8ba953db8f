"""Index pages, stored files and a GPU's name can hold anything. None may end in a crash, a hang or a leak."""

import json

import pytest

from setup_tool import SetupError
from setup_tool.wheels.index import JSON

from .kit.world import TOOL, linux_only
from .test_drawn_files import WHEEL, find


@pytest.mark.parametrize(
    "page",
    [
        (json.dumps({"files": [{"url": WHEEL, "hashes": {"sha256": None}, "size": True}]}), JSON),
        (json.dumps({"files": [{"url": WHEEL, "hashes": {"sha256": "\ud800"}}]}), JSON),
        (json.dumps({"files": [{"url": f"\ud800/\0/{WHEEL}"}]}), JSON),
        ("<![foo[ x ]]>", "text/html"),
    ],
)
def test_any_index_page_gives_a_wheel_or_a_clear_error(world, in_process, page):
    world.server.page = page[0].encode(), page[1]
    with pytest.raises(SetupError) as error:
        find(world.folder)
    assert error.value.code in ("wheel_missing", "index_unreachable", "download_failed", "hash_mismatch")


def test_null_packages_in_a_verdict_do_not_crash_an_application(world):
    world.run()
    state = world.state
    state["verdicts"][0]["packages"] = None
    world.state_file.write_text(json.dumps(state))
    assert world.program("import imprint_runtime as r; print(r.providers()[0])").out == "CUDAExecutionProvider\n"


def test_escape_codes_and_a_huge_list_do_not_reach_the_terminal(world):
    world.set_driver(gpus=["GPU-1, Evil \x1b]0;x\x07\x9b31m GPU, 6.1"])
    with (world.locks / "cpu.lock.txt").open("a") as lock:
        lock.writelines(f"p{number}==1 --hash=sha256:{'a' * 64}\n" for number in range(300))
    status, run = world.text("doctor"), world.text("--offline")
    assert ("Evil" in status.out, {"\x1b", "\x07", "\x9b"} & set(status.out + status.err)) == (True, set())
    assert ("and 283 more" in run.err, len(run.err) < 1000) == (True, True)


@linux_only
def test_a_full_disk_behind_stdout_is_an_error_without_a_traceback(world):
    run = world.text("-c", '"$@" > /dev/full', "sh", *TOOL, "status", "--json", command=["sh"])
    assert (run.code, "could not be written" in run.err, "Exception" in run.err) == (1, True, False)
