"""CUDA on an NVIDIA GPU, for a build of any CUDA major."""

from collections.abc import Mapping

from ..documents.stored import Key
from ..environment.plan import Plan
from ..host.driver import Driver
from ..host.driver_faults import driver_fault
from ..host.hardware import cuda_of_runtime, lacks_kernels, missing_build, oldest_gpu_of_cudnn, tables
from ..host.smi import Gpu
from ..messages import Reason
from ..packages import GPU_RUNTIME, cuda_of_library, nvidia_library
from ..target.imprint_runtime.names import CUDA
from ..versions import release
from .candidate import Candidate, Machine


def candidate(machine: Machine, plan: Plan) -> Candidate:
    major, name = plan.lock.cuda_major, plan.lock.name
    return for_major(machine, plan, major, backend_of(major) if name == "gpu" else name)


def backend_of(major: int | None) -> str:
    return f"cuda{major or ''}"


def for_major(machine: Machine, plan: Plan, major: int | None, backend: str) -> Candidate:
    driver, python = machine.driver or Driver("absent"), machine.python
    build = Build(major, plan.version, plan.packages, python.platform)
    gpu = build.gpu_to_test(driver)
    absent = missing_build(GPU_RUNTIME, python.platform, python.glibc)
    gate = Reason("platform_unsupported", f"{absent}.") if absent else None
    if not machine.insists:
        gate = gate or driver_fault(driver)
    return Candidate(
        backend=backend,
        device="cuda",
        provider=CUDA,
        plan=plan,
        gate=gate or build.gate(driver),
        key=Key(gpu.name if gpu else None, driver.version, driver.cuda, python.version, plan.digest),
        variables=driver.selecting(gpu),
        warnings=_which_gpu(driver, gpu),
    )


class Build:
    """A GPU build with its libraries, and what they need of a driver and a GPU."""

    def __init__(self, major: int | None, version: str, packages: Mapping[str, str], platform: str) -> None:
        self._major, self._version, self._platform = major, version, platform
        self._needs = tables().cuda.get(major or 0)
        cudnns = [
            name for name in packages if nvidia_library(name) == "cudnn" and cuda_of_library(name) <= (major or 0)
        ]
        self._cudnn = packages[min(cudnns, key=cuda_of_library)] if cudnns else None

    def gpu_to_test(self, driver: Driver) -> Gpu | None:
        """The first that is known to fit, else the first that may, else any."""
        return min(driver.gpus, key=lambda gpu: (self._misfit(gpu) is not None, not gpu.capability), default=None)

    def gate(self, driver: Driver) -> Reason | None:
        gpu = self.gpu_to_test(driver)
        return (self._misfit(gpu) if gpu else None) or self._old_driver(driver)

    def _misfit(self, gpu: Gpu) -> Reason | None:
        if not gpu.capability:
            return None
        has = f"{gpu.name} has compute capability {gpu.capability}"
        if self._needs and release(gpu.capability) < release(self._needs.capability):
            message = f"{has}, and CUDA {self._major} needs {self._needs.capability}."
            return Reason("gpu_too_old", message, "A newer driver won't help.")
        # The same release exists for other CUDA majors on other indexes, with other kernels.
        is_known_build = self._major is not None and self._major == cuda_of_runtime(self._version)
        if is_known_build and lacks_kernels(self._version, self._platform, gpu.capability):
            message = f"{has}, for which {GPU_RUNTIME} {self._version} has no kernels on {self._platform}."
            return Reason("no_kernel", message, "Another driver won't help.")
        oldest = oldest_gpu_of_cudnn(self._cudnn) if self._cudnn else None
        if oldest and release(gpu.capability) < release(oldest):
            return Reason(
                "gpu_too_old", f"{has}, and cuDNN {self._cudnn} needs {oldest}.", "A newer driver won't help."
            )
        return None

    def _old_driver(self, driver: Driver) -> Reason | None:
        name = f"NVIDIA driver {driver.version}" if driver.version else "The NVIDIA driver"
        if self._major and driver.cuda and release(driver.cuda)[0] < self._major:
            message = f"{name} supports CUDA {driver.cuda}, and the GPU build needs CUDA {self._major}."
        elif self._needs and driver.version and not driver.cuda and release(driver.version)[0] < self._needs.driver:
            message = f"{name} is too old for CUDA {self._major}, which the GPU build needs."
        else:
            return None
        branch = f"{self._needs.driver} or later" if self._needs else f"one that supports CUDA {self._major}"
        fix = f"Update the driver to {branch}, then run `imprint-setup update`."
        if any("nvgpu" in gpu.name or gpu.name.startswith(("Orin", "Xavier", "Tegra")) for gpu in driver.gpus):
            fix = f"A Jetson's driver comes with JetPack: install one that has CUDA {self._major}, or NVIDIA's own "
            fix += f"{GPU_RUNTIME} for your JetPack. Then run `imprint-setup update`."
        return Reason("driver_too_old", message, fix)


def _which_gpu(driver: Driver, gpu: Gpu | None) -> tuple[str, ...]:
    if not (gpu and gpu.uuid) or driver.are_gpus_alike:
        return ()
    advice = f"To use it, set CUDA_VISIBLE_DEVICES={gpu.uuid} or pass imprint_runtime.providers()."
    return (f"Of this machine's different GPUs, {gpu.name} was tested. {advice}",)
