"""WebGPU: a plugin on the CPU build, for any GPU with Vulkan, Direct3D 12 or Metal."""

from ..documents.stored import Key
from ..environment.plan import Plan
from ..host.adapters import ALLOW_SOFTWARE, Graphics
from ..messages import Reason
from ..target.imprint_runtime.names import WEBGPU
from .candidate import Candidate, Machine

_BETA = "WebGPU is a beta. A program must ask for it, with providers=imprint_runtime.providers()."


def candidate(machine: Machine, plan: Plan) -> Candidate:
    graphics = machine.graphics or Graphics()
    adapter = graphics.adapter
    name, driver = (adapter.name, adapter.driver) if adapter else (None, None)
    return Candidate(
        backend="webgpu",
        device="webgpu",
        provider=WEBGPU,
        plan=plan,
        gate=_gate(graphics),
        key=Key(name, driver, None, machine.python.version, plan.digest),
        warnings=(_BETA,),
    )


def _gate(graphics: Graphics) -> Reason | None:
    if not graphics.has_loader:
        fix = "Install it (`apt install libvulkan1`, `dnf install vulkan-loader`), with your GPU's Vulkan driver."
        return Reason("vulkan_missing", "WebGPU needs the Vulkan loader, libvulkan.so.1, which is missing.", fix)
    if graphics.adapter:
        return None
    fix = "Install the GPU's graphics driver (in a container: NVIDIA_DRIVER_CAPABILITIES=all, or --device /dev/dri)."
    if graphics.adapters:
        message = f"WebGPU finds only {graphics.adapters[0].name}, which is software and no faster than the CPU."
        return Reason("no_adapter", message, f"{fix} {ALLOW_SOFTWARE}=1 allows it anyway.")
    return Reason("no_adapter", "WebGPU finds no graphics adapter.", fix)
