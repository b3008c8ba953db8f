"""Asking the driver: real children, which may hang, crash or not start."""

import shutil
import subprocess

import psutil
import pytest

from setup_tool._plumbing.children import Child
from setup_tool._plumbing.threads import Stop, run_all
from setup_tool.host import driver
from setup_tool.host.driver import Gpu
from setup_tool.host.driver_faults import driver_fault

from .kit.world import GTX, RTX, linux_only, posix_only, wait_for
from .unit.test_cli_driver import mig_table


def test_a_mig_slice_is_not_judged_by_another_card(world):
    world.no_driver()
    world.set_driver(gpus=[GTX, RTX])
    assert world.run("--dry-run", CUDA_VISIBLE_DEVICES="MIG-5c89852c")["reason"]["code"] == "smoke_pending"


@linux_only
def test_the_library_that_nvidia_smi_misses_is_found_beside_it(world, in_process):
    world.no_driver()
    world.set_driver(says="NVIDIA-SMI couldn't find libnvidia-ml.so library in your system.")
    folder = world.folder / "lib64"
    folder.mkdir()
    (folder / "libnvidia-ml.so.1").touch()
    assert f'LD_LIBRARY_PATH="{folder}"' in driver_fault(driver.detect()).fix
    (folder / "libc.so.6").touch()
    assert "LD_PRELOAD=" in driver_fault(driver.detect()).fix


@posix_only
def test_an_old_driver_that_rejects_compute_cap(world, in_process):
    world.set_smi(
        'case "$1" in *compute_cap*) echo "Field is not valid"; exit 2;; --q*) echo "GPU-1, Tesla K80";;'
        '*) echo "Driver Version: 470.1 CUDA Version: 11.4";; esac'
    )
    assert driver.detect() == driver.Driver("answering", "470.1", "11.4", (Gpu("Tesla K80", "GPU-1"),))


def once_both_have_started(monkeypatch, pids, then):
    def wait(child):
        wait_for(lambda: pids.exists() and len(pids.read_text().split()) == 2)
        return then(child)

    monkeypatch.setattr(Child, "wait", wait)


@posix_only
def test_a_hanging_nvidia_smi_and_its_children_are_ended(world, in_process, monkeypatch):
    world.no_driver()
    world.set_smi('sleep 600 & echo $! >> "${0%/*}/pids"; wait')
    pids = world.bin / "pids"
    monkeypatch.setattr(driver, "TIMEOUT", 0)
    once_both_have_started(monkeypatch, pids, Child.wait)
    assert driver.detect() == driver.Driver("failing", trouble="timeout")
    for pid in map(int, pids.read_text().split()):
        wait_for(lambda pid=pid: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")


@posix_only
def test_an_nvidia_smi_whose_answer_is_never_read_is_ended(world, in_process, monkeypatch):
    pids = world.bin / "pids"
    world.set_smi('echo $$ >> "${0%/*}/pids"; exec sleep 600')
    once_both_have_started(monkeypatch, pids, lambda child: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        driver.detect()
    assert [psutil.pid_exists(int(pid)) for pid in pids.read_text().split()] == [False, False]


@posix_only
def test_an_nvidia_smi_that_cannot_be_started(world, in_process):
    world.no_driver()
    world.set_smi("")
    (world.bin / "nvidia-smi").write_bytes(b"\x7fELF")
    assert driver.detect() == driver.Driver("failing", trouble="error")


@posix_only
def test_the_deadline_holds_when_the_child_cannot_be_killed(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(subprocess.Popen, "kill", lambda self: None)
        child = Child(["sleep", "600"], timeout=0.1)
        assert child.wait().code is None
    with child:
        pass


@posix_only
def test_a_child_that_a_thread_waits_for_ends_when_another_job_fails():
    child, stop = Child(["sleep", "600"], timeout=600), Stop()
    with pytest.raises(ZeroDivisionError):
        run_all(lambda job: job(), [lambda: child.wait(stop), lambda: 1 / 0], 2, stop)
    wait_for(lambda: child._process.poll() is not None)


DRIVER_LIBRARY = """
#include <stdlib.h>
#include <string.h>
int cuDriverGetVersion(int *v) { *v = 13020; return 0; }
int cuInit(int flags) { char *s = getenv("CU_INIT"); if (s && !*s) abort(); return s ? atoi(s) : 0; }
int cuDeviceGetCount(int *n) { *n = 1; return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0x11, 16); return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Thor"); return 0; }
int cuDeviceGetAttribute(int *v, int what, int device) { *v = what == 75 ? 11 : 0; return 0; }
"""


@linux_only
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_driver_library_is_asked_when_nvidia_smi_gives_no_version(world, in_process, monkeypatch):
    world.no_driver()
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", world.bin / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER_LIBRARY, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(world.bin))
    thor = Gpu("Thor", "GPU-11111111-1111-1111-1111-111111111111", "11.0")
    assert driver.detect() == driver.Driver("answering", None, "13.2", (thor,))
    for status, state in (("803", "failing"), ("", "failing"), ("34", "absent")):
        monkeypatch.setenv("CU_INIT", status)
        assert driver.detect().state == state
    monkeypatch.delenv("CU_INIT")
    world.set_driver("12.8", "570.1")
    assert driver.detect().cuda == "12.8"

    world.set_driver(gpus=[GTX, RTX], says=mig_table("Enabled", "Disabled"))
    assert driver.detect().gpus == (thor,)
    monkeypatch.setenv("CU_INIT", "100")
    assert driver.detect().trouble == "no_mig_instance"
