"""Times imprint-setup, uv and pip in turn, on the same locks, wheels and ready-made empty environments.

Run it on Linux with the Python of `.tool`, after scripts/test.py has made that. It needs about 22 GB of disk.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
import uv
from wheelserver import WheelServer

from setup_tool import shipped
from setup_tool.environment.interpreter import describe
from setup_tool.options import Options
from setup_tool.providers import MAIN
from setup_tool.smoke.run import SmokeTest, View
from setup_tool.wheels.configuration import configured_sources

TOOLS = ("imprint-setup", "uv", "pip")
UV_MODES = ("uv, hardlink", "uv, copy")  # plain "uv" chooses by the file system
US = str(Path(sys.executable).with_name("imprint-setup"))
HOOK = (
    "import os, site, sys, time; sys.path.append(sys.argv[1]); start = time.perf_counter();"
    "site.addpackage(sys.argv[1], 'imprint_runtime.pth', set()); print(time.perf_counter() - start)"
)

# What the hook adds to `import onnxruntime` before it loads a library. numpy imports `ctypes` and `re` anyway.
GUARD = (
    "import ctypes, importlib.util, re, time; start = time.perf_counter();"
    "importlib.util.find_spec('onnxruntime').loader; print(time.perf_counter() - start)"
)


class Bench:
    def __init__(self, scratch: Path, index: str) -> None:
        self.scratch, self.index = scratch, index
        self.samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.peak = 0
        settings = ("PIP_", "UV_", "IMPRINT_", "PYTHON")
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith(settings) or k == "PIP_CERT"}
        self.variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        subprocess.run([sys.executable, "-m", "venv", scratch / "empty"], check=True)

    def reset(self, tool: str, *, keep_cache: bool = False, template: str = "empty") -> None:
        for name in ("env",) if keep_cache else ("env", "cache"):
            shutil.rmtree(self.scratch / tool / name, ignore_errors=True)
        shutil.copytree(self.scratch / template, self.scratch / tool / "env", symlinks=True)
        subprocess.run(["sync"], check=True)

    def python(self, tool: str) -> str:
        return str(self.scratch / tool / "env/bin/python")

    def site(self, tool: str) -> Path:
        return next((self.scratch / tool).glob("env/lib/*/site-packages"))

    def install(self, tool: str, profile: str) -> list[str]:
        common = ["--index-url", self.index, "--cache-dir", str(self.scratch / tool / "cache")]
        lock = ["--require-hashes", "-r", str(shipped.LOCKS / f"{'cpu' if profile == 'cpu' else 'gpu'}.lock.txt")]
        with_uv = [uv.find_uv_bin(), "pip", "install", "--no-config", "--python", self.python(tool), *lock]
        return {
            "imprint-setup": [US, "--python", self.python(tool), "--locks", "shipped", "--profile", profile, "--json"],
            "uv": with_uv,
            "uv, hardlink": [*with_uv, "--link-mode", "hardlink"],
            "uv, copy": [*with_uv, "--link-mode", "copy"],
            "pip": [self.python(tool), "-m", "pip", "install", "--trusted-host", "127.0.0.1", *lock],
        }[tool] + common

    def time(self, row: str, tool: str, command: list[str]) -> str:
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            start = time.perf_counter()
            process = subprocess.Popen(command, env=self.variables, stdout=out, stderr=err)
            while "empty cache" in row and tool == "imprint-setup" and process.poll() is None:
                with suppress(OSError, IndexError):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    self.peak = max(self.peak, int(status.split("VmHWM:")[1].split()[0]) * 1024)
                time.sleep(0.01)
            code = process.wait()
            self.samples[row][tool].append(time.perf_counter() - start)
            out.seek(0), err.seek(0)
            if code:
                sys.exit(f"{tool} failed: {err.read()}")
            return out.read()


def cold(bench: Bench, profile: str, tool: str, how: str = "") -> None:
    bench.reset(tool)
    bench.time(f"{profile.upper()} lock, empty cache{how}", tool, bench.install(tool, profile))


def overlays(bench: Bench, runs: int) -> None:
    """In environments where pip has installed the CPU lock."""
    us = TOOLS[0]
    cold(bench, "cpu", "pip")
    shutil.copytree(bench.scratch / "pip/env", bench.scratch / "used", symlinks=True)
    for row in ["First overlay", *["Second overlay, warm cache"] * runs]:
        bench.reset(us, keep_cache=True, template="used")
        bench.time(row, us, bench.install(us, "gpu"))
    [overlay] = (bench.scratch / us).glob("env/.imprint/overlays/*")
    files = [path.stat() for path in overlay.rglob("*") if path.is_file()]
    bench.samples["  its own disk, in MB"][us].append(sum(each.st_size for each in files if each.st_nlink == 1) / 1e6)
    for _ in range(runs):
        start = time.perf_counter()
        if not SmokeTest(describe(bench.python(us)), MAIN, 120).run(View(overlay=str(overlay))).failure:
            bench.samples["CUDA smoke test"][us].append(time.perf_counter() - start)
            bench.time("Overlay: GPU to CPU", us, bench.install(us, "cpu"))
            if json.loads(bench.time("Overlay: CPU back to GPU", us, bench.install(us, "auto")))["downloaded_bytes"]:
                sys.exit("Going back to the GPU build downloaded something.")
    for _ in range(runs * 4):
        for row, arguments in (("Start-up hook", ["-S", "-c", HOOK, str(bench.site(us))]), ("Guard", ["-c", GUARD])):
            seconds = subprocess.check_output([bench.python(us), *arguments], env=bench.variables)
            bench.samples[f"{row}, in ms"][us].append(float(seconds) * 1000)


def nothing_to_do(bench: Bench, suffix: str, runs: int) -> None:
    us = TOOLS[0]
    status = [US, "status", "--python", bench.python(us), "--cache-dir", str(bench.scratch / us / "cache")]
    subprocess.run(bench.install(us, "auto"), env=bench.variables, check=True, capture_output=True)
    bench.time(f"Nothing to do{suffix}, first time", us, bench.install(us, "auto"))
    subprocess.run(status, env=bench.variables, check=True, capture_output=True)
    for _ in range(runs):
        if shutil.which("nvidia-smi"):
            bench.time("nvidia-smi alone", us, ["nvidia-smi"])
        for tool in TOOLS:
            bench.time(f"Nothing to do{suffix}", tool, bench.install(tool, "auto"))
        bench.time(f"status{suffix}", us, status)
    bench.samples[f"status{suffix}"]["pip"] = bench.samples[f"Nothing to do{suffix}"]["pip"]


def crowd(site: Path) -> None:
    for number in range(2000):
        info = site / f"package{number}-1.0.dist-info"
        info.mkdir()
        head = f"Metadata-Version: 2.1\nName: package{number}\nVersion: 1.0\nRequires-Dist: numpy>=1\n"
        (info / "METADATA").write_text(f"{head}\n{'A description. ' * 300}")
        (info / "RECORD").write_text(f"package{number}.py,,\n")
        (site / f"package{number}.py").touch()


def cut_and_run_again(bench: Bench, server: WheelServer, tool: str) -> None:
    """The largest wheel stops at 90%, and the tool is killed once the others are through."""
    bench.reset(tool)
    server.cut, bench.index = "nvidia_cudnn", server.url
    server.was_cut.clear()
    quiet = subprocess.DEVNULL
    with psutil.Popen(bench.install(tool, "gpu"), env=bench.variables, stdout=quiet, stderr=quiet) as process:
        server.was_cut.wait(300)
        time.sleep(8)
        process.kill()
    server.cut, server.sent = None, 0
    bench.time("Cut at 90%, run again", tool, bench.install(tool, "gpu"))
    bench.samples["  its download, in MB"][tool].append(server.sent / 1e6)


def report(bench: Bench) -> None:
    """Each other tool's time is followed by ours as a multiple of it."""
    others = ("uv", *UV_MODES, "pip")
    print(f"{'median, in seconds':44}{TOOLS[0]:>14}{'our range':>17}", *(f"{tool:>16}" for tool in others))
    for row, samples in bench.samples.items():
        ours = samples[TOOLS[0]]
        cells = []
        for tool in others:
            cell = ""
            if samples[tool]:
                cell = f"{median(samples[tool]):.3f} ({median(ours) / median(samples[tool]):.2f})"
            cells.append(f"{cell:>16}")
        spread = f"{min(ours):.3f}-{max(ours):.3f}"
        print(f"{row:44}{median(ours):14.3f}{spread:>17}", *cells)
    print(f"Our peak memory: {bench.peak / 1e6:.0f} MB.")


def cold_installs(bench: Bench, server: WheelServer, runs: int) -> None:
    for _ in range(runs):
        for profile in ("cpu", "gpu"):
            for tool in (*TOOLS[:2], *UV_MODES):
                cold(bench, profile, tool)
    index, bench.index, server.rate = bench.index, server.url, 1e9 / 8
    for tool in (*TOOLS[:2], *UV_MODES):
        cold(bench, "gpu", tool, ", 1 Gbit/s")
    bench.index, server.rate = index, None
    for tool in UV_MODES:
        shutil.rmtree(bench.scratch / tool)


def the_rest(bench: Bench, server: WheelServer, runs: int, cuts: int) -> None:
    overlays(bench, runs)
    cold(bench, "gpu", "pip")  # once, as for the CPU lock: it is slow, and far from the others
    nothing_to_do(bench, "", runs * 3)
    for tool in TOOLS:
        crowd(bench.site(tool))
    nothing_to_do(bench, ", 2,000 packages", runs)
    for _ in range(cuts):
        for tool in TOOLS:
            cut_and_run_again(bench, server, tool)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--cuts", type=int, default=3, help="runs of the download that is cut off")
    parser.add_argument("--only-cold", action="store_true", help="only the installs with an empty cache, and no pip")
    parser.add_argument("--wheelhouse", type=Path, help="serve these wheels on loopback instead of using pip's index")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        wheels = arguments.wheelhouse or scratch / "wheels"
        if not arguments.wheelhouse:
            subprocess.run([US, "bundle", wheels, "--no-tool", "--locks", "shipped", "-q"], check=True)
        server = WheelServer(wheels)
        indexes = [place.url for place in configured_sources(Options()).places if place.is_index]
        bench = Bench(scratch, server.url if arguments.wheelhouse else indexes[0])
        cold_installs(bench, server, arguments.runs)
        if not arguments.only_cold:
            the_rest(bench, server, arguments.runs, arguments.cuts)
        for command in ([uv.find_uv_bin(), "--version"], [bench.python("uv"), "-m", "pip", "--version"]):
            print(*subprocess.check_output(command, text=True).split()[:2], end=", ")
        print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores")
        report(bench)


if __name__ == "__main__":
    main()
