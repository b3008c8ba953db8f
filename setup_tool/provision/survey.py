"""Reads everything that the decision rests on, and changes nothing."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from ..decide import Facts
from ..environment.integrity import intact_gpu_build
from ..environment.inventory import Inventory
from ..environment.locate import Environment
from ..environment.neighbours import Neighbours
from ..environment.plan import Plan, Planner
from ..errors import SetupError
from ..host.driver import Driver, Probe
from ..host.hardware import missing_build, numbers, tables
from ..lockfile.lock import Lock, digest
from ..lockfile.read import read_lock
from ..options import Options
from ..packages import CUDNN_OPTIONAL_FROM, Build
from ..settings import resolve
from ..smoke.report import SYSTEM_LIBRARIES
from ..smoke.run import unloadable
from ..state import Key, State, Verdict
from ..storage import writable


class Survey:
    def __init__(self, options: Options, environment: Environment, probe: Probe) -> None:
        self.options, self.environment, self.python = options, environment, environment.python
        self.settings = resolve(options, environment)
        self.state = State(self.settings.data_dir)
        self.probe = probe
        self._locks: dict[Build, Lock] = {}
        self._verified: set[str] = set()  # hashed or unpacked in this run
        self.read_inventory()

    def read_inventory(self, unpacked: Collection[str] | None = None) -> None:
        """After a swap, which `unpacked` these packages; or after an undo."""
        self.inventory = Inventory(self.environment)
        self.neighbours = Neighbours(self.inventory, self.python.markers)
        self.planner = Planner(self.inventory, self.neighbours, self.settings.without)
        self._verified = set() if unpacked is None else self._verified | set(unpacked)
        self._plans: dict[tuple[Build, bool], Plan] = {}

    @property
    def driver(self) -> Driver:
        return self.probe.driver()

    @cached_property
    def writable(self) -> bool:
        return writable(self.environment.home) and (
            not self.environment.exists or writable(Path(self.python.scheme["purelib"]))
        )

    def lock(self, build: Build) -> Lock:
        if build not in self._locks:
            self._locks[build] = read_lock(self.settings.locks, build).select(self.python.markers)
        return self._locks[build]

    def plan(self, build: Build, *, keep_runtime: bool = False, by_hash: bool = False) -> Plan:
        if by_hash or (build, keep_runtime) not in self._plans:
            lock = self.lock(build)
            hashed = {pin.name for pin in lock.pins if by_hash or self.options.repair} - self._verified
            plan = self._plans[build, keep_runtime] = self.planner.plan(lock, hashed, keep_runtime=keep_runtime)
            self._verified |= set() if keep_runtime else hashed - set(plan.damaged)
        return self._plans[build, keep_runtime]

    def key(self, runtime: str, cuda_major: int | None) -> Key:
        gpu = self.driver.gpu_for(cuda_major)
        return Key(gpu.name if gpu else None, self.driver.version, self.driver.cuda, self.python.version, runtime)

    def lock_key(self) -> Key:
        return self.key(self.plan("gpu").digest, self.lock("gpu").cuda_major)

    def fingerprint(self) -> str:
        """Identifies the runtime that is installed, whoever installed it."""
        return digest([], {**self.inventory.versions(), "python": self.python.version})

    def standing(self, verdict: Verdict | None) -> Verdict | None:
        """The verdict, unless we were told to forget it or the system library that it blamed is there now."""
        if verdict is None or self.options.retry_gpu:
            return None
        if verdict.blamed in SYSTEM_LIBRARIES and not unloadable(self.python, [verdict.blamed]):
            return None
        return verdict

    def facts(self) -> Facts:
        """Reads no more than the decision table will get to: the cpu profile probes no hardware."""
        profile = self.settings.profile
        self._require_support()
        if profile == "cpu":
            return Facts(profile=profile)
        lock = self.lock("gpu")
        absent = missing_build("gpu", self.python.platform, self.python.glibc)
        if absent or not lock.runtime:
            return Facts(profile=profile, no_gpu_build=absent or f"{lock.path} has no GPU build for {self.python}")
        if self.settings.without and numbers(lock.runtime.version) < numbers(CUDNN_OPTIONAL_FROM):
            raise SetupError(
                "without_unsupported",
                f"{lock.runtime} cannot run without cuDNN or cuFFT: they are optional from {CUDNN_OPTIONAL_FROM}.",
                "Use a newer lock, or `--without none`.",
            )
        if profile == "auto" and self.driver.state != "answering":
            intact = intact_gpu_build(self.inventory, self.options.repair)
            return Facts(profile=profile, driver=self.driver, gpu_build_intact=bool(intact))
        plan, key = self.plan("gpu"), self.lock_key()
        return Facts(
            profile=profile,
            smoke=self.options.smoke,
            driver=self.driver,
            cuda_major=lock.cuda_major,
            lock_installed=plan.empty,
            conflict=plan.conflict,
            verdict=self.standing(self.state.verdict_for(key)),
            paused_until=None if self.options.retry_gpu else self.state.paused_until(key),
        )

    def _require_support(self) -> None:
        python, oldest = self.python, tables().pythons[0]
        if numbers(python.version) < numbers(oldest):
            raise SetupError(
                "python_unsupported",
                f"{python.executable} is Python {python.version}, and ONNX Runtime needs {oldest} or later.",
                "Give --venv a new folder, or --python a newer interpreter.",
            )
        why = missing_build("cpu", python.platform, python.glibc)
        if why or not self.lock("cpu").runtime:
            raise SetupError(
                "platform_unsupported",
                f"{why or f'The CPU lock has no onnxruntime for {python}'}.",
                "`imprint-setup audit` lists the platforms that have a build.",
            )
