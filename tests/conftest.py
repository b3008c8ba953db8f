import os
import subprocess
import sys
from collections import Counter

import pytest
from filelock import FileLock
from hypothesis import settings

from .kit import forked
from .kit.world import EXHAUSTIVE, ROOT, TOOL, Machine, World

settings.register_profile("quick", derandomize=True, max_examples=150, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(config, items):
    """Of a test that is marked `sampled(n)`, only every nth case runs, unless EXHAUSTIVE is set."""
    numbers, left_out = Counter(), []
    for item in items:
        mark = item.get_closest_marker("sampled")
        if mark and not EXHAUSTIVE:
            if numbers[item.function] % mark.args[0]:
                left_out.append(item)
            numbers[item.function] += 1
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    forked.start_server()


@pytest.fixture
def world(tmp_path):
    """Every test that uses it also covers a path with a space and a non-ASCII letter."""
    if sys.platform == "darwin":
        pytest.skip("the stand-in GPU needs a platform that has a GPU build")
    made = World(tmp_path / "é x")
    yield made
    made.server.close()


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """One folder for all of xdist's workers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shared"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture
def lavapipe(tmp_path, shared):
    """A machine with a software adapter for WebGPU, and no NVIDIA driver."""
    drivers = list((ROOT / ".lavapipe").glob("share/vulkan/icd.d/*.json"))
    if sys.platform != "linux" or not drivers:
        pytest.skip("needs Mesa's lavapipe in .lavapipe, which .ci/run installs")
    machine = Machine(tmp_path, {name: value for name, value in os.environ.items() if not name.startswith("IMPRINT_")})
    machine.no_driver()
    machine.env |= {"IMPRINT_CACHE_DIR": str(shared / "cache"), "VK_DRIVER_FILES": str(drivers[0])}
    machine.env |= {"XDG_RUNTIME_DIR": str(tmp_path), "LD_LIBRARY_PATH": str(ROOT / ".lavapipe/loader")}
    return machine


@pytest.fixture(scope="session")
def bundle(shared):
    """The real CPU lock's wheels, the tool's own and its dependencies'."""
    command = [*TOOL, "bundle", "usb", "--profile", "cpu", "--cache-dir", "cache"]
    with FileLock(shared / "usb.lock"):
        if not (shared / "usb.done").exists():
            subprocess.run(command, cwd=shared, check=True)
            (shared / "usb.done").touch()
    return shared / "usb"


@pytest.fixture
def in_process(world, monkeypatch):
    """The world's folder and variables, for calls to the API."""
    monkeypatch.chdir(world.folder)
    for name in set(os.environ) - set(world.env):
        monkeypatch.delenv(name)
    for name, value in world.env.items():
        monkeypatch.setenv(name, value)
    return {"locks": world.locks, "cache_dir": world.folder / "cache"}
