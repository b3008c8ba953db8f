"""The gates that a provider's descriptor can name. Each says which GPU would be tested, or why none can be. Pure."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..environment.interpreter import Interpreter
from ..environment.plan import Plan
from ..host.adapters import ALLOW_SOFTWARE, Graphics
from ..host.cuda_build import CudaBuild
from ..host.driver import Driver
from ..host.driver_faults import driver_fault
from ..host.hardware import missing_build
from ..messages import Reason
from ..providers import Provider


@dataclass(frozen=True)
class Machine:
    python: Interpreter
    driver: Driver | None = None  # None where it was not asked, as under the profile `cpu`
    graphics: Graphics | None = None  # likewise
    insists: bool = False  # the profile `gpu` tests CUDA even where the driver does not answer

    @property
    def has_nvidia_gpu(self) -> bool:
        return self.driver is not None and self.driver.state == "answering"


@dataclass(frozen=True)
class Hardware:
    """What a provider would run on."""

    refusal: Reason | None = None  # why it cannot; what is unknown refuses nothing
    gpu: str | None = None
    driver: str | None = None
    cuda: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)  # that make a child use that GPU
    warnings: tuple[str, ...] = ()


def hardware_for(provider: Provider, plan: Plan, machine: Machine) -> Hardware:
    if provider.gate == "nvidia-driver":
        return _behind_nvidias_driver(provider, plan, machine)
    if provider.gate == "graphics-adapter":
        return _graphics_adapter(provider, machine.graphics or Graphics())
    return Hardware()


def _behind_nvidias_driver(provider: Provider, plan: Plan, machine: Machine) -> Hardware:
    driver, python = machine.driver or Driver("absent"), machine.python
    build = CudaBuild(plan.cuda_major, plan.version, plan.packages, python.platform)
    gpu = build.gpu_to_test(driver)

    no_build = missing_build(provider.build, python.platform, python.glibc)
    if no_build:
        refusal: Reason | None = Reason("platform_unsupported", f"{no_build}.")
    elif machine.insists:
        refusal = build.gate(driver)
    else:
        refusal = driver_fault(driver) or build.gate(driver)

    if gpu is None:
        return Hardware(refusal, None, driver.version, driver.cuda)
    warnings = []
    if gpu.uuid and not driver.are_gpus_alike:
        advice = f"To use it, set CUDA_VISIBLE_DEVICES={gpu.uuid} or pass imprint_runtime.providers()."
        warnings.append(f"Of this machine's different GPUs, {gpu.name} was tested. {advice}")
    return Hardware(refusal, gpu.name, driver.version, driver.cuda, driver.selecting(gpu), tuple(warnings))


def _graphics_adapter(provider: Provider, graphics: Graphics) -> Hardware:
    if not graphics.has_loader:
        message = f"{provider.title} needs the Vulkan loader, libvulkan.so.1, which is missing."
        fix = "Install it (`apt install libvulkan1`, `dnf install vulkan-loader`), with your GPU's Vulkan driver."
        return Hardware(Reason("vulkan_missing", message, fix))
    if graphics.adapter:
        return Hardware(None, graphics.adapter.name, graphics.adapter.driver)
    fix = "Install the GPU's graphics driver (in a container: NVIDIA_DRIVER_CAPABILITIES=all, or --device /dev/dri)."
    if graphics.adapters:
        name = graphics.adapters[0].name
        message = f"{provider.title} finds only {name}, which is software and no faster than the CPU."
        return Hardware(Reason("no_adapter", message, f"{fix} {ALLOW_SOFTWARE}=1 allows it anyway."))
    return Hardware(Reason("no_adapter", f"{provider.title} finds no graphics adapter.", fix))
