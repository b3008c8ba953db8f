"""An environment on paper: folders and a made-up machine, with the real shipped locks. It starts no process."""

import base64
import hashlib
import shutil
import zipfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

from setup_tool import shipped
from setup_tool.documents.stored import GpuState, Verdict
from setup_tool.environment.interpreter import Interpreter
from setup_tool.environment.locate import Environment
from setup_tool.environment.overlays import read_overlay
from setup_tool.host.driver import Driver, Gpu
from setup_tool.install.apply import records
from setup_tool.install.choose.runtimes import choose
from setup_tool.install.prove.attempts import execute, predict
from setup_tool.install.prove.outcome import Attempt, offer_beside
from setup_tool.lockfile import read_lock
from setup_tool.locking.targets import Target
from setup_tool.options import Options
from setup_tool.state.survey import survey
from setup_tool.state.verdicts import News

BUILDS = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino")


def driver(cuda="13.0", *capabilities, version="580.65"):
    return Driver("answering", version, cuda, tuple(Gpu(f"GPU {each}", None, each) for each in capabilities or ["8.9"]))


class Desk:
    def __init__(self, folder, platform="linux_x86_64", python="3.12"):
        self.root, self.site = folder / ".venv", folder / ".venv/lib/python/site"
        self.answer, self.graphics = driver(), None
        self.site.mkdir(parents=True, exist_ok=True)
        (self.root / "pyvenv.cfg").touch()
        scheme = dict.fromkeys(["purelib", "platlib", "scripts", "data"], str(self.site))
        self.markers = Target(platform, python, "onnxruntime").markers
        self.python = Interpreter(
            "python", python, str(self.root), True, "", platform, "2.39", scheme, "", [], None, False, self.markers
        )

    def driver(self):
        return self.answer

    def add(self, name, version, by="pip", requires=(), sha256=None, site=None):
        site = site or self.site
        info = site / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        file = "onnxruntime/__init__.py" if name in BUILDS else f"{name}.so"
        (site / file).parent.mkdir(exist_ok=True)
        (site / file).write_text(name)
        checksum = base64.urlsafe_b64encode(hashlib.sha256(name.encode()).digest()).decode().rstrip("=")
        (info / "RECORD").write_text(f"{file},sha256={checksum},{len(name)}\n")
        (info / "INSTALLER").write_text(by)
        (info / "METADATA").write_text("".join(f"Requires-Dist: {line}\n" for line in requires))
        if sha256:
            (info / "imprint-wheel.sha256").write_text(sha256)
        return self

    def install(self, lock):
        self._unpack(self._read_lock(shipped.LOCKS, lock).pins, self.site)
        return self

    def damage(self, name):
        """Cuts every copy of this package's file short."""
        files = list(self.root.rglob("onnxruntime/__init__.py" if name in BUILDS else f"{name}.so"))
        assert files
        for file in files:
            file.write_text("x")
        return self

    def own_locks(self):
        folder = self.root.parent / "own"
        folder.mkdir(exist_ok=True)
        for lock in shipped.LOCKS.glob("*.txt"):
            (folder / lock.name).write_text(f"{lock.read_text()}app==1 --hash=sha256:{'a' * 64}\n")
        return folder

    @property
    def environment(self):
        return Environment(self.root, self.root / ".imprint", self.python, exists=True)

    def snapshot(self, own=False, **options):
        """With `own`, the shipped locks count as the user's own, and so are followed exactly."""
        with (
            patch("setup_tool.state.survey.detect_graphics", lambda: self.graphics),  # the real one is a process
            patch("setup_tool.state.survey.read_lock", self._read_lock),
            patch("setup_tool.environment.hook.wanted_files", lambda environment, autoload: {}),  # paper has no hook
        ):
            found = survey(Options(**{"locks": Path("shipped"), **options}), self.environment, self.driver)
        return replace(found, has_own_locks=own or found.has_own_locks)

    def _read_lock(self, folder, name):
        if folder == shipped.LOCKS:
            return _shipped_lock(name, tuple(self.markers.items()))
        return read_lock(folder, name)

    def choose(self, **options):
        return choose(self.snapshot(**options))

    def main(self, **options):
        return main_of(self.choose(**options))

    def outcome(self, **options):
        snapshot = self.snapshot(**options)
        return predict(snapshot, choose(snapshot))

    def run(self, failures=None, **options):
        """A run whose wheels are on paper, and whose tests pass but for `failures`, which are by backend."""
        snapshot = self.snapshot(**options)
        outcome = execute(snapshot, choose(snapshot), partial(_attempt, failures or {}))
        for package in outcome.remove:
            shutil.rmtree(package.info)
        self._unpack(outcome.install, self.site)
        overlay = self._overlay_of(outcome.plan)
        providers = [offer_beside(plugin, self._overlay_of(plugin.plan)) for plugin in outcome.plugins]
        records.record(outcome)
        place = {"overlay": overlay and overlay.name, "providers": [outcome.pointer.providers[0], *providers]}
        snapshot.active.write(outcome.pointer.model_copy(update=place))
        return outcome

    def _unpack(self, pins, site):
        for pin in pins:
            self.add(pin.name, pin.version, "imprint-setup", sha256=min(pin.hashes), site=site)

    def _overlay_of(self, plan):
        if not plan.new_overlay:
            return plan.overlay
        overlays = self.root / ".imprint/overlays"
        folder = overlays / f"{len(list(overlays.glob('*'))):08x}"
        folder.mkdir(parents=True)
        (folder / "in-use").touch()
        self._unpack(plan.new_overlay, folder)
        return read_overlay(self.environment, folder)

    def record(self, result):
        """A verdict on the GPU lock."""
        snapshot = self.snapshot()
        main = main_of(choose(snapshot))
        verdict = Verdict(key=main.key, result=result, packages=main.plan.packages)
        snapshot.verdicts.file.write(GpuState.model_construct(**snapshot.verdicts.changes(News([verdict], verdict))))
        return self


@cache
def _shipped_lock(name, markers):
    """Parsing the locks would be most of a test's time."""
    lock = read_lock(shipped.LOCKS, name).select(dict(markers))
    return replace(lock, pins=tuple(replace(pin, marker=None) for pin in lock.pins))


def _attempt(failures, candidate, base):
    failure = failures.get(candidate.backend) if candidate.test else None
    if candidate.test != "gpu":
        return Attempt(candidate, base, failure=failure, verdict=candidate.verdict, ran_on_cpu=failure is None)
    verdict = None
    if failure is None or failure.lasting:
        result = "broken" if failure else "ok"
        verdict = Verdict(key=candidate.key, result=result, backend=candidate.backend, packages=candidate.plan.packages)
    return Attempt(candidate, base, failure=failure, verdict=verdict, tested_gpu=True)


def main_of(candidates):
    return next(candidate for candidate in candidates if candidate.role == "main")


def names(packages):
    return sorted(each.name for each in packages)


def unzip_into(site, *wheels):
    """Leaves what pip would where these packages are new, without the second that it takes."""
    for path in wheels:
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(site)
        info = site / f"{'-'.join(path.name.split('-')[:2])}.dist-info"
        (info / "INSTALLER").write_text("pip\n")
        with (info / "RECORD").open("a") as record:
            record.write(f"{info.name}/INSTALLER,,\n")
