"""An environment on paper: folders and a made-up machine, with the real shipped locks. It starts no process."""

from dataclasses import replace
from pathlib import Path

from setup_tool import shipped
from setup_tool.documents.stored import GpuState, Verdict
from setup_tool.environment.interpreter import Interpreter
from setup_tool.environment.locate import Environment
from setup_tool.host.driver import Driver, Gpu
from setup_tool.install.choose.runtimes import choose
from setup_tool.install.prove.attempts import predict
from setup_tool.lockfile import read_lock
from setup_tool.locking.targets import Target
from setup_tool.options import Options
from setup_tool.state.survey import survey
from setup_tool.state.verdicts import News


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

    def start(self):
        """It stands in for the probe too."""

    def driver(self):
        return self.answer

    def add(self, name, version, by="pip", requires=(), sha256=None):
        info = self.site / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        file = self.site / ("onnxruntime/__init__.py" if name in ("onnxruntime", "onnxruntime-gpu") else f"{name}.so")
        file.parent.mkdir(exist_ok=True)
        file.write_text(name)
        (info / "RECORD").write_text(f"{file.relative_to(self.site).as_posix()},,{len(name)}\n")
        (info / "INSTALLER").write_text(by)
        (info / "METADATA").write_text("".join(f"Requires-Dist: {line}\n" for line in requires))
        if sha256:
            (info / "imprint-wheel.sha256").write_text(sha256)
        return self

    def install(self, lock):
        for pin in read_lock(shipped.LOCKS, lock).select(self.markers).pins:
            self.add(pin.name, pin.version, "imprint-setup", sha256=min(pin.hashes))
        return self

    def own_locks(self):
        folder = self.root.parent / "own"
        folder.mkdir(exist_ok=True)
        for lock in shipped.LOCKS.glob("*.txt"):
            (folder / lock.name).write_text(f"{lock.read_text()}app==1 --hash=sha256:{'a' * 64}\n")
        return folder

    def snapshot(self, **options):
        environment = Environment(self.root, self.root / ".imprint", self.python, exists=True)
        fallback = options.pop("fallback", ())  # WebGPU's probe is a process
        found = survey(Options(**{"locks": Path("shipped"), **options}), environment, self)
        machine = replace(found.machine, graphics=self.graphics)
        return replace(found, machine=machine, settings=replace(found.settings, fallback=fallback))

    def choose(self, **options):
        return choose(self.snapshot(**options))

    def main(self, **options):
        return main_of(self.choose(**options))

    def outcome(self, **options):
        snapshot = self.snapshot(**options)
        return predict(snapshot, choose(snapshot))

    def record(self, result):
        """A verdict on the GPU lock."""
        snapshot = self.snapshot()
        main = main_of(choose(snapshot))
        verdict = Verdict(key=main.key, result=result, packages=main.plan.packages)
        snapshot.verdicts.file.write(GpuState.model_construct(**snapshot.verdicts.changes(News([verdict], verdict))))
        return self


def main_of(candidates):
    return next(candidate for candidate in candidates if candidate.role == "main")
