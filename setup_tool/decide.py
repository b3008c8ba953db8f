"""The decision table. Pure: facts go in, and an action and its reason come out."""

from datetime import datetime
from enum import Enum, auto

import msgspec

from .host.driver import Driver, too_old
from .host.hardware import tables
from .host.trouble import NO_DRIVER, TROUBLE
from .messages import Reason
from .options import Profile
from .state import Verdict


class Action(Enum):
    CPU = auto()  # install the CPU build
    FALL_BACK = auto()  # the same, unless the environment came with a GPU runtime that works
    LEAVE = auto()  # leave the GPU build that is there, whichever it is
    INSTALL = auto()  # the lock's GPU build, with no proof that CUDA works
    PROVE = auto()  # install the lock's GPU build and smoke-test it
    PROVEN = auto()


class Decision(msgspec.Struct, frozen=True):
    action: Action
    reason: Reason


class Facts(msgspec.Struct, frozen=True, kw_only=True):
    profile: Profile
    smoke: bool = True
    no_gpu_build: str | None = None  # why this platform has none
    driver: Driver = Driver("absent")
    cuda_major: int | None = None  # that the GPU lock needs
    gpu_build_intact: bool = False  # any GPU build
    lock_installed: bool = False  # the GPU lock's packages, whole
    conflict: Reason | None = None
    verdict: Verdict | None = None  # for exactly this key
    paused_until: datetime | None = None


def decide(facts: Facts) -> Decision:
    """The first row that fits wins. What is unknown does not gate."""
    is_auto, verdict = facts.profile == "auto", facts.verdict
    if facts.profile == "cpu":
        return Decision(Action.CPU, Reason("profile_cpu", "The profile is cpu."))
    if facts.no_gpu_build:
        return Decision(Action.CPU, Reason("platform_unsupported", f"{facts.no_gpu_build}."))
    if is_auto and (reason := driver_problem(facts.driver)):
        return Decision(Action.LEAVE if facts.gpu_build_intact else Action.CPU, reason)
    if reason := gate(facts.driver, facts.cuda_major) or facts.conflict:
        return Decision(Action.FALL_BACK, reason)
    if is_auto and verdict and verdict.result == "broken":
        return Decision(Action.FALL_BACK, _known_broken(verdict))
    if is_auto and verdict and facts.lock_installed:
        return Decision(Action.PROVEN, proven(verdict))
    if not facts.smoke:
        return Decision(Action.INSTALL, _SKIPPED)
    if is_auto and facts.paused_until:
        return Decision(Action.LEAVE if facts.lock_installed else Action.FALL_BACK, _paused(facts.paused_until))
    return Decision(Action.PROVE, Reason("smoke_pending", "The smoke test decides whether CUDA works here."))


def after_failure(profile: Profile, message: str, fix: str, *, lasting: bool) -> Decision:
    if not lasting:
        return Decision(Action.INSTALL, Reason("smoke_inconclusive", message, f"{fix} The next run tests again."))
    return Decision(Action.FALL_BACK if profile == "auto" else Action.INSTALL, Reason("smoke_failed", message, fix))


def driver_problem(driver: Driver) -> Reason | None:
    if driver.state == "absent":
        return Reason("no_gpu", *NO_DRIVER)
    return Reason("driver_unavailable", *TROUBLE[driver.trouble]) if driver.trouble else None


def gate(driver: Driver, cuda_major: int | None) -> Reason | None:
    """Why this machine cannot run a runtime that was built for `cuda_major`."""
    needs = tables().cuda.get(cuda_major or 0)
    if needs and driver.gpus and all(too_old(gpu, cuda_major) for gpu in driver.gpus):
        gpu = driver.gpus[0]
        return Reason(
            "gpu_too_old",
            f"{gpu.name} has compute capability {gpu.capability}, and CUDA {cuda_major} needs {needs.capability}.",
            "A newer driver won't help. Use a newer GPU, or --locks made for an older CUDA.",
        )
    if cuda_major and driver.cuda and int(driver.cuda.partition(".")[0]) < cuda_major:
        branch = f"{needs.driver} or later" if needs else f"one that supports CUDA {cuda_major}"
        name = f"NVIDIA driver {driver.version}" if driver.version else "The NVIDIA driver"
        return Reason(
            "driver_too_old",
            f"{name} supports CUDA {driver.cuda}, and the GPU build needs CUDA {cuda_major}.",
            f"Update the driver to {branch}, then run `imprint-setup update`.",
        )
    return None


def proven(verdict: Verdict) -> Reason:
    return Reason("gpu_ok", f"CUDA passed the smoke test on {verdict.key.gpu or 'this GPU'}.")


def _known_broken(verdict: Verdict) -> Reason:
    return Reason(
        "verdict_broken",
        f"CUDA failed its smoke test here before. {verdict.reason}".strip(),
        f"{verdict.fix or ''} To test again now, add --retry-gpu.".strip(),
    )


def _paused(until: datetime) -> Reason:
    return Reason(
        "smoke_inconclusive",
        f"The smoke test keeps timing out, so it is not run again before {until:%Y-%m-%d %H:%M} UTC.",
        "Check the GPU with `nvidia-smi`. To test again now, add --retry-gpu.",
    )


_SKIPPED = Reason(
    "smoke_skipped",
    "The GPU build is installed, and CUDA was not tested (--no-smoke).",
    "Run `imprint-setup update` on the machine with the GPU.",
)
