"""Detection: what `nvidia-smi` prints, and what we conclude."""

import shutil
import subprocess

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from setup_tool._plumbing.children import Child, Finished
from setup_tool.host import driver
from setup_tool.host.driver import Gpu, Header, read_gpus, read_header
from setup_tool.host.driver_faults import driver_fault

from .kit.world import GTX, RTX, linux_only, posix_only, wait_for


@pytest.mark.parametrize(
    ("text", "code", "expected"),
    [
        ("| NVIDIA-SMI 555.42.03   Driver Version: 555.85   CUDA Version: 12.5 |", 0, Header("555.85", "12.5")),
        ("| NVIDIA-SMI 610.1   KMD Version: 610.62   CUDA UMD Version: 13.3 |", 0, Header("610.62", "13.3")),
        ("| NVIDIA-SMI 390.25   Driver Version: 390.25   |", 0, Header("390.25")),
        ("| Driver Version: 470.57.02   CUDA Version: N/A |\n| 0 Quadro 1.5", 0, Header("470.57.02")),
        ("| Driver Version: 470.82.01   CUDA Version: 11.4 |\nWARNING: infoROM", 14, Header("470.82.01", "11.4")),
        ("Driver/library version mismatch\nNVML library version: 535.161", 18, Header(trouble="mismatch")),
        ("NVIDIA-SMI has failed because it couldn't communicate with the driver.", 9, Header(trouble="not_loaded")),
        ("No devices were found", 6, Header(trouble="no_devices")),
        ("Failed to initialize NVML: Insufficient Permissions", 4, Header(trouble="permission")),
        ("Failed to initialize NVML: Unknown Error", 255, Header(trouble="error")),
        ("Failed to initialize NVML: GPU access blocked by the operating system", 17, Header(trouble="blocked")),
        ("NVIDIA-SMI couldn't find libnvidia-ml.so library in your system.", 12, Header(trouble="no_nvml")),
        ("", -11, Header(trouble="crash")),
        ("", None, Header(trouble="timeout")),
    ],
)
def test_headers(text, code, expected):
    assert (
        read_header(Finished(b"\xff\xfe\x81\n" + text.replace("\n", "\r\n").encode(), code))._replace(said="")
        == expected
    )


@given(st.binary(), st.binary(), st.integers(1, 999), st.integers(1, 99), st.booleans())
def test_a_header_is_read_amid_any_noise(before, after, branch, major, new):
    labels = ("KMD", "CUDA UMD") if new else ("Driver", "CUDA")
    line = f"\n| NVIDIA-SMI 1.2  {labels[0]} Version: {branch}.07  {labels[1]} Version: {major}.1 |\r\n"
    assert read_header(Finished(before + line.encode() + after, 0)) == Header(f"{branch}.07", f"{major}.1")
    assert read_header(Finished(before, 0)).trouble


def test_gpu_rows_among_errors_and_other_devices():
    text = f"{RTX}\r\nUnable to determine the device handle for GPU1: Unknown Error\r\nGPU-1, NVIDIA NPU, [N/A]\r\n"
    gpus = read_gpus(Finished(f"{text}[N/A], Orin (nvgpu), 8.7\nGPU-2, Tesla P100, [N/A]\n".encode(), 0))
    rtx = Gpu("NVIDIA GeForce RTX 4080", RTX.split(",")[0], "8.9")
    assert gpus == (rtx, Gpu("Orin (nvgpu)", None, "8.7"), Gpu("Tesla P100", "GPU-2"))


@pytest.mark.parametrize(
    ("visible", "capabilities"),
    [
        ("1", ["8.9"]),
        ("1,0", ["8.9", "6.1"]),
        ("0,7,1", ["6.1"]),
        ("GPU-0000", ["8.9"]),
        ("-1", []),
        ("2", []),
        ("x", []),
    ],
)
def test_cuda_visible_devices(world, in_process, monkeypatch, visible, capabilities):
    world.set_driver(gpus=[GTX, RTX])
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = driver.detect()
    assert [gpu.capability for gpu in found.gpus] == capabilities
    assert found.trouble == (None if capabilities else "hidden")


def test_a_mig_slice_is_not_judged_by_another_card(world, in_process, monkeypatch):
    world.no_driver()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-5c89852c-d268-c3f3-1b07-005d5ae1dc3f")
    world.set_driver(gpus=[GTX, RTX])
    assert world.run("--dry-run", CUDA_VISIBLE_DEVICES="MIG-5c89852c")["reason"]["code"] == "smoke_pending"
    world.set_driver(gpus=[GTX, GTX.replace("GPU-a", "GPU-b")])
    assert [gpu.capability for gpu in driver.detect().gpus] == ["6.1"]


def mig_table(*modes, instances="|  No MIG devices found      |"):
    rows = [f"|          |          | {mode:>20} |" for mode in modes]
    return "\n".join(["| Driver Version: 580.65.06   CUDA Version: 13.0 |", *rows, "| MIG devices:  |", instances])


@pytest.mark.parametrize(
    ("table", "trouble"),
    [
        (mig_table("Enabled", "Enabled"), "no_mig_instance"),
        (mig_table("Enabled", "Disabled*"), "no_mig_instance"),
        (mig_table("Enabled", "Disabled"), None),
        (mig_table("Enabled", "Enabled", instances="|  0    2   0   0  |  26MiB / 40448MiB |"), None),
    ],
    ids=["both", "until a reset", "one of two", "an instance"],
)
def test_mig_mode_without_an_instance(world, in_process, table, trouble):
    world.no_driver()
    world.set_driver(gpus=[RTX, RTX.replace("GPU-0", "GPU-1")], says=table)
    assert driver.detect().trouble == trouble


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


@posix_only
def test_a_hanging_nvidia_smi_and_its_children_are_ended(world, in_process, monkeypatch):
    world.no_driver()
    world.set_smi('sleep 600 & echo $! >> "${0%/*}/pids"; wait')
    monkeypatch.setattr(driver, "TIMEOUT", 1)
    assert driver.detect() == driver.Driver("failing", trouble="timeout")
    for pid in map(int, (world.bin / "pids").read_text().split()):
        wait_for(lambda pid=pid: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")


@posix_only
def test_a_probe_that_was_started_and_never_read_is_ended(world, in_process):
    pids = world.bin / "pids"
    world.set_smi('echo $$ >> "${0%/*}/pids"; exec sleep 600')
    with driver.Probe() as probe:
        probe.start()
        probe.start()
        wait_for(lambda: pids.exists() and len(pids.read_text().split()) >= 2)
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
