"""What a CUDA build of ONNX Runtime and its libraries need of a driver and a GPU."""

from collections.abc import Mapping

from ..messages import Reason
from ..packages import GPU_RUNTIME, cuda_of_library, nvidia_library
from ..versions import major, release
from .driver import Driver
from .hardware import cuda_of_runtime, lacks_kernels, oldest_gpu_of_cudnn, tables
from .smi import Gpu


class CudaBuild:
    """What is unknown, of the build or of the machine, rules nothing out."""

    def __init__(self, cuda_major: int | None, version: str, packages: Mapping[str, str], platform: str) -> None:
        self._cuda, self._version, self._platform = cuda_major, version, platform
        self._needs = tables().cuda.get(cuda_major or 0)
        self._cudnn = _cudnn_version(packages, cuda_major or 0)

    def gpu_to_test(self, driver: Driver) -> Gpu | None:
        """The first that is known to fit, else the first that may, else any."""
        return min(driver.gpus, key=lambda gpu: (self._misfit(gpu) is not None, not gpu.capability), default=None)

    def gate(self, driver: Driver) -> Reason | None:
        """The GPU comes first: no driver helps one that is too old."""
        gpu = self.gpu_to_test(driver)
        if gpu and self._misfit(gpu):
            return self._misfit(gpu)
        return self._old_driver(driver)

    def _misfit(self, gpu: Gpu) -> Reason | None:
        if not gpu.capability:
            return None
        has = f"{gpu.name} has compute capability {gpu.capability}"
        if self._needs and release(gpu.capability) < release(self._needs.capability):
            message = f"{has}, and CUDA {self._cuda} needs {self._needs.capability}."
            return Reason("gpu_too_old", message, "A newer driver won't help.")
        # The same release exists for other CUDA majors on other indexes, with other kernels.
        is_known_build = self._cuda is not None and self._cuda == cuda_of_runtime(self._version)
        if is_known_build and lacks_kernels(self._version, self._platform, gpu.capability):
            message = f"{has}, for which {GPU_RUNTIME} {self._version} has no kernels on {self._platform}."
            return Reason("no_kernel", message, "Another driver won't help.")
        oldest = self._cudnn and oldest_gpu_of_cudnn(self._cudnn)
        if oldest and release(gpu.capability) < release(oldest):
            message = f"{has}, and cuDNN {self._cudnn} needs {oldest}."
            return Reason("gpu_too_old", message, "A newer driver won't help.")
        return None

    def _old_driver(self, driver: Driver) -> Reason | None:
        name = f"NVIDIA driver {driver.version}" if driver.version else "The NVIDIA driver"
        if self._cuda and driver.cuda and major(driver.cuda) < self._cuda:
            message = f"{name} supports CUDA {driver.cuda}, and the GPU build needs CUDA {self._cuda}."
        elif self._needs and driver.version and not driver.cuda and major(driver.version) < self._needs.driver:
            message = f"{name} is too old for CUDA {self._cuda}, which the GPU build needs."
        else:
            return None
        return Reason("driver_too_old", message, self._how_to_update(driver))

    def _how_to_update(self, driver: Driver) -> str:
        if any(map(_is_jetson, driver.gpus)):
            return (
                f"A Jetson's driver comes with JetPack: install one that has CUDA {self._cuda}, or NVIDIA's own "
                f"{GPU_RUNTIME} for your JetPack. Then run `imprint-setup update`."
            )
        branch = f"{self._needs.driver} or later" if self._needs else f"one that supports CUDA {self._cuda}"
        return f"Update the driver to {branch}, then run `imprint-setup update`."


def _cudnn_version(packages: Mapping[str, str], cuda_major: int) -> str | None:
    """The version of the cuDNN that gets loaded: one for an older CUDA is someone else's, and comes first."""
    for name in sorted(packages, key=cuda_of_library):
        if nvidia_library(name) == "cudnn" and cuda_of_library(name) <= cuda_major:
            return packages[name]
    return None


def _is_jetson(gpu: Gpu) -> bool:
    return "nvgpu" in gpu.name or gpu.name.startswith(("Orin", "Xavier", "Tegra"))
