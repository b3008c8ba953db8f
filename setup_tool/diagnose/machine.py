"""What `doctor` finds wrong with the driver and the GPUs."""

from collections.abc import Iterator

from ..decide import driver_problem, gate
from ..host import machine
from ..host.driver import Driver
from ..messages import Finding, Severity


def machine_findings(driver: Driver, cuda_major: int | None, has_gpu_build: bool) -> Iterator[Finding]:
    """With the CPU build, an unusable GPU is a missed chance. With the GPU build it is a fault."""
    severity: Severity = "error" if has_gpu_build else "warning"
    no_compute = driver.state == "answering" and driver.cuda is None
    cut_off = driver.state == "absent" or driver.trouble in ("error", "no_devices", "not_loaded")
    has_gpu = machine.has_nvidia_hardware() or machine.expects_gpu()
    if machine.in_container() and (no_compute or (cut_off and has_gpu)):
        yield Finding(
            "container_without_gpu",
            severity,
            "This container was started without access to the GPU's compute functions, or has lost it.",
            "Start it with --gpus all and NVIDIA_DRIVER_CAPABILITIES=compute,utility "
            "(Kubernetes: request nvidia.com/gpu).",
        )
    elif reason := driver_problem(driver):
        if driver.trouble == "mismatch":
            yield Finding("driver_mismatch", "error", reason.message, reason.fix or "")
        elif driver.trouble == "hidden":
            yield Finding("gpu_hidden", severity, reason.message, reason.fix or "")
        elif driver.trouble:
            yield Finding("driver_unavailable", "error", reason.message, reason.fix or "")
        else:
            yield Finding(
                "no_driver", severity if has_gpu or has_gpu_build else "info", reason.message, reason.fix or ""
            )
    elif reason := gate(driver, cuda_major):
        yield Finding(reason.code, severity, reason.message, reason.fix or "")
