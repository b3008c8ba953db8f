"""What `nvidia-smi` and the driver's library say, and what we conclude."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from setup_tool._plumbing.children import Finished
from setup_tool.host import driver
from setup_tool.host.driver import Driver, Gpu, Header, Library, conclude, read_gpus, read_header
from setup_tool.host.driver_faults import TROUBLES
from setup_tool.host.hardware import CudaBuild

from ..kit.world import GTX, RTX

HEADER = "| Driver Version: 580.65.06   CUDA Version: 13.0 |"
THOR = Gpu("Thor", "GPU-1", "11.0")


@pytest.fixture
def concluded(monkeypatch):
    def concluded(table=HEADER, rows=(GTX, RTX), visible=None, **library):
        """With no table, there is no nvidia-smi."""
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        header = read_header(Finished(table.encode(), 0)) if table else Header()
        return conclude(header, read_gpus(Finished("\n".join(rows).encode(), 0)), lambda: Library(**library))

    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    return concluded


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


def test_every_trouble_has_a_cause_and_a_fix():
    assert {*driver._COMPLAINTS.values(), *driver._INIT_ERRORS.values(), "crash", "error", "hidden"} == set(TROUBLES)


def test_a_jetsons_uuid_is_not_taken_for_its_name(concluded):
    uuid = "e0cf6c5a-1b2d-5f3e-9a41-7c0d2e8b6f13"
    found = concluded(rows=[f"{uuid}, Orin (nvgpu), 8.7", RTX], visible=f"GPU-{uuid}")
    assert found.gpus == (Gpu("Orin (nvgpu)", f"GPU-{uuid}", "8.7"),)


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
def test_cuda_visible_devices(concluded, visible, capabilities):
    found = concluded(visible=visible)
    assert [gpu.capability for gpu in found.gpus] == capabilities
    assert found.trouble == (None if capabilities else "hidden")


def test_among_different_gpus_a_number_counts_in_the_librarys_order(concluded, monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_ORDER")
    assert concluded(visible="0", gpus=(THOR,)).gpus == (THOR,)


def test_a_mig_slice_is_of_the_first_gpu_only_if_all_are_alike(concluded):
    assert concluded(visible="MIG-5c89852c").gpus == ()
    alike = concluded(rows=[GTX, GTX.replace("GPU-a", "GPU-b")], visible="MIG-5c89852c")
    assert [gpu.capability for gpu in alike.gpus] == ["6.1"]


@pytest.mark.parametrize(("table", "visible"), [("\n| MIG devices: |", None), ("", "MIG-1f292bf8"), ("", None)])
def test_whether_programs_get_a_mig_slice(concluded, table, visible):
    assert concluded(HEADER + table, [RTX], visible).is_mig == bool(table or visible)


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
def test_mig_mode_without_an_instance(concluded, table, trouble):
    assert concluded(table, [RTX, RTX.replace("GPU-0", "GPU-1")]).trouble == trouble


@pytest.mark.parametrize(
    ("facts", "state", "trouble"),
    [
        ({}, "absent", None),
        ({"loaded": True, "status": 34}, "absent", None),
        ({"loaded": True}, "failing", "timeout"),
        ({"loaded": True, "status": 803}, "failing", "mismatch"),
        ({"loaded": True, "status": 100}, "failing", "no_devices"),
        ({"loaded": True, "status": 100, "visible": ""}, "failing", "hidden"),
        ({"loaded": True, "status": 0, "gpus": (THOR,)}, "answering", None),
    ],
)
def test_without_nvidia_smi_the_library_decides(concluded, facts, state, trouble):
    found = concluded(None, (), **facts)
    assert (found.state, found.trouble) == (state, trouble)


@pytest.mark.parametrize(
    ("build", "cudnn", "version", "cuda", "capability", "code"),
    [
        ((13, "1.32.0"), "9.29", "580.1", "13.0", "7.5", None),
        ((13, "1.32.0"), "9.29", "570.1", "12.8", "8.9", "driver_too_old"),
        ((13, "1.32.0"), "9.29", "570.1", None, "8.9", "driver_too_old"),
        ((13, "1.32.0"), "9.29", "570.1", "12.8", "6.1", "gpu_too_old"),
        ((13, "1.32.0"), "9.29", "580.1", "13.0", "10.0", "no_kernel"),
        ((13, "1.32.0"), "9.29", None, None, None, None),
        ((12, "1.26.0"), "9.10", "570.1", "12.8", "6.1", None),
        ((12, "1.26.0"), "9.11", "570.1", "12.8", "6.1", "gpu_too_old"),
    ],
)
def test_what_is_known_not_to_fit_is_refused(build, cudnn, version, cuda, capability, code):
    cuda_build = CudaBuild(*build, {f"nvidia-cudnn-cu{build[0]}": cudnn}, "linux_x86_64")
    refusal = cuda_build.gate(Driver("answering", version, cuda, (Gpu("A GPU", None, capability),)))
    assert (refusal and refusal.code) == code
