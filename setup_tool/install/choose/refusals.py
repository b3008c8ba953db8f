"""What stops a run, whichever runtime it would choose."""

import os

from ..._plumbing.words import sentences
from ...environment.advice import NEW_ENVIRONMENT, how_to_reinstall, pip_command
from ...environment.contents import Contents
from ...environment.inventory import Distribution
from ...environment.launch import Activation, means_python
from ...errors import SetupError
from ...host.hardware import missing_build, tables
from ...lockfile import Lock
from ...messages import Finding
from ...packages import CPU_RUNTIME, CUDNN_OPTIONAL_FROM, GPU_RUNTIME, RUNTIMES
from ...state.settings import require_usable
from ...state.survey import Snapshot
from ...versions import release

# The last release of ONNX Runtime for each Python that we no longer serve.
_LAST_RELEASE = {"3.10": "1.23.2"}


def require_support(snapshot: Snapshot) -> None:
    _require_python(snapshot)
    python, gpu_lock = snapshot.machine.python, snapshot.locks.get("gpu")
    why = missing_build(CPU_RUNTIME, python.platform, python.glibc)
    if why or not snapshot.locks["cpu"].runtime:
        raise SetupError(
            "platform_unsupported",
            f"{why or f'The CPU lock has no onnxruntime for {python}'}.",
            "`imprint-setup audit` lists the platforms that have a build.",
        )
    wants_lean = snapshot.settings.without and snapshot.settings.profile != "cpu"
    if wants_lean and gpu_lock and not optional_libraries_allowed(gpu_lock):
        raise SetupError(
            "without_unsupported",
            f"{gpu_lock.runtime} cannot run without cuDNN or cuFFT: they are optional from {CUDNN_OPTIONAL_FROM}.",
            "Use a newer lock, or `--without none`.",
        )


def optional_libraries_allowed(lock: Lock) -> bool:
    runtime = lock.runtime
    return not runtime or runtime.name != GPU_RUNTIME or release(runtime.version) >= release(CUDNN_OPTIONAL_FROM)


def refuse_other_vendors(snapshot: Snapshot) -> None:
    build = vendor_build(snapshot.contents)
    if build is None or snapshot.options.replace:
        return
    message = f"This environment has {build}, another vendor's build of ONNX Runtime, which a run leaves alone."
    fix = "Run `imprint-setup --replace` to swap it for ours, or use another environment with --venv."
    fault = vendor_fault(snapshot.contents, build)
    if fault and fault.severity == "error":
        message, fix = f"{message} {fault.message}", fault.fix
    raise SetupError("other_vendor", message, fix)


def require_command(snapshot: Snapshot) -> None:
    """Stops `run` and `tune` if their command cannot start, while nothing has been saved yet."""
    command, environment, search = snapshot.options.command, snapshot.environment, snapshot.environment.search
    if not command:
        return
    activation = Activation.of(environment, snapshot.settings.data_dir)
    variables = activation.variables() if environment.exists else {"PATH": os.defpath, **os.environ}
    try:
        activation.resolved(command, variables)
    except SetupError as error:
        if search and search.tool and not environment.exists:
            raise SetupError(error.code, error.message, f"Run `{search.tool.install_command()}` first.") from None
        raise
    if search and not (environment.exists or search.project or search.tool or means_python(command[0])):
        raise SetupError(
            "no_environment",
            f"{command[0]} is no program of an environment with ONNX Runtime, and this folder has no environment.",
            "Name the one that it runs models in, with --venv or --python. For a new one, add `--venv .venv`.",
        )


def refusal_of_a_run(snapshot: Snapshot) -> SetupError | None:
    """The error that a run would stop with before it chooses a runtime. For the commands that only look."""
    environment = snapshot.environment
    if environment.exists and environment.python.externally_managed:
        return SetupError(
            "externally_managed",
            f"{environment.python.executable} is managed by its distributor (PEP 668), so a run does not change it.",
            NEW_ENVIRONMENT,
        )
    try:
        require_usable(snapshot.settings, snapshot.options)
        refuse_other_vendors(snapshot)
    except SetupError as error:
        return error
    return None


def read_only(snapshot: Snapshot, what: str) -> SetupError:
    fix = "Run as a user who may write there. If it is part of an image, rebuild that with these locks and options."
    if snapshot.options.host or snapshot.environment.stands_apart:
        fix = "Run it once as a user who may write there, or install it for yourself with `uv tool install` or pipx."
    return SetupError("not_writable", f"{snapshot.environment.root} is read-only, and needs {what} changed.", fix)


def _require_python(snapshot: Snapshot) -> None:
    python, (oldest, *_, newest) = snapshot.machine.python, tables().pythons
    has = f"{python.executable} is Python {python.version}"
    if release(python.version) < release(oldest):
        fix = f"For a new environment, run `imprint-setup --venv NEW --python python{newest}`."
        if last := _LAST_RELEASE.get(python.version):
            steps = _how_to_install_by_hand(snapshot.contents, f'"{GPU_RUNTIME}[cuda,cudnn]=={last}"')
            fix += f" To stay on {python.version}, {steps}, and call onnxruntime.preload_dlls() first."
        raise SetupError("python_unsupported", f"{has}, and ONNX Runtime now needs {oldest} or later.", fix)
    if release(python.version) > release(newest) and not snapshot.has_own_locks:
        raise SetupError(
            "python_unsupported",
            f"{has}, and ONNX Runtime has wheels only up to {newest}.",
            f"Run `imprint-setup --venv NEW --python python{newest}`.",
        )


def _how_to_install_by_hand(contents: Contents, requirement: str) -> str:
    environment = contents.environment
    if not environment.exists or environment.python.externally_managed:
        return f"install {requirement} in a virtual environment of it"
    install = pip_command(contents, "install", requirement)
    builds = [build.name for build in contents.inventory.builds]
    if not builds:
        return f"run `{install}`"
    return f"run `{pip_command(contents, 'uninstall', *builds)}`, then `{install}`"


def vendor_build(contents: Contents) -> Distribution | None:
    """The other vendor's build. Of several, the one whose files are in the folder."""
    builds = [build for build in contents.inventory.builds if build.name not in RUNTIMES]
    for build in builds:
        if build not in contents.damaged:
            return build
    if builds:
        return builds[0]
    return None


def vendor_fault(contents: Contents, build: Distribution) -> Finding | None:
    """What another build has done to this one. The fix always keeps the vendor's: we could not install it again."""
    others = [other for other in contents.inventory.builds if other is not build]
    needed_by = _who_needs_the_cpu_build(contents)
    # An installer would only bring a required build back, over the vendor's.
    unneeded = [other for other in others if not (other.name == CPU_RUNTIME and needed_by)]
    names = " and ".join(map(str, others))

    if not contents.inventory.is_importable:
        message = f"{build} is hollow: uninstalling another build took the files that both shared."
        return Finding("hollow_package", "error", message, how_to_reinstall(contents, build, unneeded))
    if not others:
        return None

    fix = how_to_reinstall(contents, build, unneeded)
    if unneeded != others:
        fix = sentences(fix, f"Do that whenever {CPU_RUNTIME} is installed again: {needed_by} requires it.")
    if build in contents.damaged:
        message = f"{names} was installed over {build}, which silently removes that build's providers."
        return Finding("builds_clash", "error", message, fix)
    message = f"{build} is whole, but shares its folder with {names}, so removing or upgrading either breaks both."
    if unneeded:
        return Finding("builds_clash", "warning", message, fix)
    return Finding("builds_clash", "info", message, fix)


def _who_needs_the_cpu_build(contents: Contents) -> str | None:
    demands = contents.neighbours.demands(CPU_RUNTIME)
    if demands:
        return demands[0].by.name
    if contents.has_a_projects_tool:
        return "the project"
    return None
