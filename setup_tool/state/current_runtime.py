"""What a program gets if it starts now: the runtime as packages, and whatever keeps it from the proven one."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .._plumbing.redaction import printable
from .._plumbing.words import quoted
from ..environment import hook
from ..environment.advice import with_this_environment
from ..environment.inventory import Distribution
from ..environment.locate import Environment
from ..environment.overlays import Overlay
from ..environment.program import Program
from ..errors import SetupError
from ..host.hardware import CudaBuild
from ..messages import Finding, Reason, Severity
from ..options import SHIPPED, Options
from ..packages import CPU_RUNTIME, CUDNN_OPTIONAL_FROM, GPU_RUNTIME, versions_of
from ..providers import MAIN, ON_CPU, PLUGINS, Provider, provider_named
from ..smoke.run import View
from ..user_python.imprint_runtime import folders
from ..user_python.imprint_runtime.cuda import by_name
from ..user_python.imprint_runtime.decision import IN_USE, decide, first_with_runtime, is_same_folder
from ..versions import release
from .survey import Snapshot, layout_of, survey


@dataclass(frozen=True)
class Current:
    build: Distribution | None
    overlay: Overlay | None  # or the spare
    view: View
    provider: Provider  # that it was set up for, proven or not
    plugins: Mapping[str, Distribution]  # that programs can import, by provider's name
    plugins_beside: Mapping[str, Distribution]  # of those, the ones of --beside
    cuda_major: int | None = None
    library_names: tuple[str, ...] = ()
    libraries: tuple[Distribution, ...] = ()  # the packages that they come from: NVIDIA's, or PyTorch
    missing_libraries: tuple[str, ...] = ()  # that it was proven with

    @property
    def is_gpu_build(self) -> bool:
        return self.build is not None and self.build.name == GPU_RUNTIME

    @property
    def overlay_packages(self) -> Sequence[Distribution]:
        return self.overlay.packages if self.overlay else ()

    @property
    def kernel_versions(self) -> dict[str, str]:
        """Of the packages that have the providers' kernels."""
        return versions_of(filter(None, [self.build, *self.plugins.values()]))

    def can_use(self, package: Distribution) -> bool:
        """Whether the package is in site-packages, or in an overlay that programs get."""
        return not package.in_overlay or package in (*self.overlay_packages, *self.plugins_beside.values())

    def package_of(self, provider: Provider) -> Distribution | None:
        """The package that has this provider's kernels."""
        return self.plugins.get(provider.name) if provider.plugin else self.build


def current(snapshot: Snapshot) -> Current:
    """A runtime that is too damaged to be imported still counts, so that its damage is what gets reported."""
    contents, inventory, decision = snapshot.contents, snapshot.contents.inventory, snapshot.decision
    overlay = next((each for each in contents.overlays if str(each.folder) == decision.root), None)
    if decision.is_overlay_damaged:
        overlay = contents.active_overlay
    offered = [plugin.folder for plugin in decision.beside if plugin.folder]
    view = View(found=decision.root, plugins=offered)
    if overlay:
        build, view = overlay.build, replace(view, overlay=str(overlay.folder))
    else:
        listed = [inventory.get(GPU_RUNTIME), *inventory.builds, inventory.get(CPU_RUNTIME)]
        build = contents.package_at(decision.build) or next(filter(None, listed), None)

    provider = ON_CPU
    if decision.plugin:
        provider = provider_named(decision.plugin.name) or ON_CPU
    elif build and build.name == GPU_RUNTIME:
        provider = MAIN
    beside = _plugins([package for package in contents.in_overlays if package.site in offered])
    plugins = _plugins([*(overlay.packages if overlay else ()), *inventory.all]) | beside
    now = Current(build, overlay, view, provider, plugins, beside)
    if build is None or not now.is_gpu_build:
        return now
    libraries = by_name(decision.libraries, decision.cuda_major or 0)
    packages = filter(None, map(contents.package_of, libraries.values()))
    return replace(
        now,
        cuda_major=build.cuda_major,
        library_names=tuple(libraries),
        libraries=tuple(dict.fromkeys(packages)),
        missing_libraries=tuple(name for name in decision.required if name not in libraries),
    )


def _plugins(packages: Sequence[Distribution]) -> dict[str, Distribution]:
    """The first copy of each plugin among the packages, by its provider's name."""
    found: dict[str, Distribution] = {}
    for provider in PLUGINS:
        for package in packages:
            if package.name == provider.distribution:
                found.setdefault(provider.name, package)
    return found


def tolerant_survey(options: Options, environment: Environment) -> tuple[Snapshot, list[Finding]]:
    """An environment can be examined even if its locks or its saved files cannot be read."""
    try:
        return survey(options, environment), []
    except SetupError as error:
        plain = replace(options, locks=Path(SHIPPED), data_dir=Path(os.devnull))
        severity: Severity = "info" if error.code == "lock_missing" else "warning"
        return survey(plain, environment), [Finding(error.code, severity, error.message, error.fix)]


def is_cudnn_optional(now: Current) -> bool:
    return now.build is not None and release(now.build.version) >= release(CUDNN_OPTIONAL_FROM)


def gpu_build(snapshot: Snapshot, now: Current) -> CudaBuild:
    """The GPU build that is installed, or else the GPU lock's."""
    platform, lock = snapshot.python.platform, snapshot.locks.get(MAIN.lock)
    if now.build and now.is_gpu_build:
        return CudaBuild(now.cuda_major, now.build.version, versions_of(now.libraries), platform)
    if lock and lock.runtime:
        return CudaBuild(lock.cuda_major, lock.runtime.version, versions_of(lock.pins), platform)
    return CudaBuild(None, "", {}, platform)


@dataclass(frozen=True)
class Interference:
    """Why programs do not get the proven runtime, and what they get instead."""

    reason: Reason
    build: str = CPU_RUNTIME
    version: str | None = None
    is_another_copy: bool = True  # otherwise they import the proven runtime, and only CUDA is withheld

    @property
    def why_not_tuned(self) -> str | None:
        if self.is_another_copy:
            return "programs import another copy of onnxruntime"
        return "the start-up hook does not run" if self.reason.code == "no_autoload" else None


def why_not_tuned(snapshot: Snapshot, interference: Interference | None) -> Reason | None:
    if not snapshot.options.require_tuned:
        return None
    why_no_hook = interference.why_not_tuned if interference else None
    if not snapshot.settings.autoload:
        why_no_hook = "the start-up hook does not run"
    reason = snapshot.tuned_here.why_not_tuned(why_no_hook)
    return reason and with_this_environment(reason, snapshot.environment)


def find_interference(snapshot: Snapshot, program: Program | None, *, expects_gpu: bool) -> Interference | None:
    """Compares the interpreter's answer with the environment, which it reads afresh: a run may have changed it."""
    if program is None:
        message = f"{snapshot.python.executable} does not start with this shell's variables."
        reason = Reason("python_unusable", message, "Check PYTHONHOME and PYTHONPATH.")
        return Interference(reason) if expects_gpu else None
    layout = layout_of(snapshot.environment, snapshot.settings.data_dir)
    layout.sites = list(dict.fromkeys([*filter(folders.is_site, program.path), *layout.sites]))
    decision = decide(layout)
    expected = decision.recorded or first_with_runtime(snapshot.python.own_sites_first)
    needs_hook = snapshot.settings.autoload and bool(decision.overlay or (expects_gpu and layout.record))
    if needs_hook and not program.hook_ran:
        return _instead(program, _hook_did_not_run(snapshot, program))
    if program.file and not is_same_folder(program.root, expected):
        if decision.is_overlay_damaged and is_same_folder(program.root, layout.found):
            return None
        return _instead(program, _shadowed(snapshot, program))
    if program.file is None and decision.overlay:
        return _instead(program, _shadowed(snapshot, program))
    withheld = decision.withheld
    if expects_gpu and withheld and withheld.code != "profile_cpu":  # which a dry run would change
        fix = withheld.remedy if withheld.code == "foreign_library" else "Run `imprint-setup --repair --retry-gpu`."
        reason = Reason(withheld.code, f"Programs do not get CUDA, because {withheld.because}.", fix)
        return replace(_instead(program, reason), is_another_copy=False)
    return None


def find_copy_in_front(snapshot: Snapshot, program: Program | None) -> Interference | None:
    """For a dry run: the one interference that no change to the environment removes."""
    if program is None or program.root is None or _is_in_environment(snapshot, program.root):
        return None
    return _instead(program, _shadowed(snapshot, program))


def _instead(program: Program, reason: Reason) -> Interference:
    if program.file is None or program.root is None:
        return Interference(reason)
    package = os.path.join(program.root, folders.PACKAGE)
    build, version = CPU_RUNTIME, folders.stated_version(program.file)
    if os.path.dirname(program.file) == package:  # otherwise it is a module of that name
        info = folders.build_in(program.root)
        if info:
            version = folders.name_and_version(info)[1]
        if folders.cuda_major_of(package):
            build = GPU_RUNTIME
    return Interference(reason, build, version and printable(version))


def _hook_did_not_run(snapshot: Snapshot, program: Program) -> Reason:
    message = "The start-up hook does not run, so programs find no ONNX Runtime."
    if program.file:
        message = f"The start-up hook does not run, so programs import {program.file} without the GPU's libraries."
    if hook.outdated(hook.wanted_files(snapshot.environment, autoload=True)):
        return Reason("no_autoload", message, "Run `imprint-setup --autoload`.")
    fix = "Let Python read `.pth` files: if a `._pth` file lies beside it, add the line `import site` there."
    return Reason("no_autoload", message, fix)


def _shadowed(snapshot: Snapshot, program: Program) -> Reason:
    cause, fix = _why_it_comes_first(snapshot, program.root)
    what = f"import another ONNX Runtime, {program.file}" if program.file else "find no ONNX Runtime"
    return Reason("runtime_shadowed", f"Programs {what}: {cause}.", fix)


def _why_it_comes_first(snapshot: Snapshot, root: str | None) -> tuple[str, str]:
    """The cause and its remedy. This only words the finding: the interpreter has made it."""
    python = snapshot.python
    if os.environ.get("IMPRINT_OVERLAY") == "0" and (root is None or _is_in_environment(snapshot, root)):
        return "IMPRINT_OVERLAY is 0", "Unset that variable."
    if root is None or (_is_among(root, python.own_sites) and not folders.special_build_in(root)):
        return "start-up code bypasses the hook", "Look for it in a `.pth` file or `sitecustomize.py`."
    if _is_among(root, python.own_sites):
        return "it was installed after ours", "Uninstall it to get ours back. A run treats it as yours."
    if _is_among(root, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))):
        return "it is on PYTHONPATH", "Remove it, or take it off PYTHONPATH."
    if os.path.isfile(os.path.join(root, IN_USE)):  # as under `uv run --with`, whose environment is a temporary one
        owner = quoted(Path(root).parents[2])
        return f"it is the overlay of {owner}, whose packages this environment sees", f"Name that with --venv {owner}."
    if is_same_folder(root, python.user_site):
        return "it is in your user site", "Uninstall it there, or set PYTHONNOUSERSITE=1."
    if is_same_folder(root, os.curdir):
        return "it lies in the working folder", "Rename it, or start programs from another folder."
    return "it comes first on Python's path", "Remove it, or the `.pth` file or `sitecustomize.py` that puts it there."


def _is_in_environment(snapshot: Snapshot, root: str) -> bool:
    environment = snapshot.environment
    return _is_among(root, environment.python.own_sites_first) or root.startswith(f"{environment.home}{os.sep}")


def _is_among(folder: str, others: Iterable[str]) -> bool:
    return any(is_same_folder(folder, other) for other in others)
