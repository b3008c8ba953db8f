"""What stops a run, whichever runtime it would choose."""

import os

from ...environment.advice import NEW_ENVIRONMENT, how_to_reinstall, pip_command
from ...environment.contents import Contents
from ...environment.inventory import Distribution
from ...environment.launch import means_python
from ...errors import SetupError
from ...host.hardware import missing_build, tables
from ...lockfile import Lock
from ...messages import Finding
from ...packages import CPU_RUNTIME, CUDNN_OPTIONAL_FROM, GPU_RUNTIME, RUNTIMES
from ...state.survey import Snapshot
from ...versions import release

# The last release of ONNX Runtime for each Python that we no longer serve.
_LAST_RELEASE = {"3.10": "1.23.2"}


def require_support(snapshot: Snapshot) -> None:
    """Raises an error unless there is a runtime for this Python, this platform and these options."""
    python, gpu_lock, (oldest, *_, newest) = snapshot.python, snapshot.locks.get("gpu"), tables().pythons
    is_too_new = release(python.version) > release(newest) and not snapshot.has_own_locks
    if is_too_new or release(python.version) < release(oldest):
        message = f"{python.executable} is Python {python.version}, and ONNX Runtime now needs {oldest} to {newest}."
        fix = f"For a new environment, run `imprint-setup --venv NEW --python python{newest}`."
        if python.version in _LAST_RELEASE:
            steps = _how_to_install(snapshot.contents, f'"{GPU_RUNTIME}[cuda,cudnn]=={_LAST_RELEASE[python.version]}"')
            fix += f" To stay on {python.version}, {steps}, and call onnxruntime.preload_dlls() first."
        raise SetupError("python_unsupported", message, fix)

    why = missing_build(CPU_RUNTIME, python.platform, python.glibc)
    if why or not snapshot.locks["cpu"].runtime:
        why = why or f"The CPU lock has no onnxruntime for {python}"
        fix = "`imprint-setup audit` lists the platforms that have a build."
        raise SetupError("platform_unsupported", f"{why}.", fix)

    wants_lean = snapshot.settings.without and snapshot.settings.profile != "cpu"
    if wants_lean and gpu_lock and not optional_libraries_allowed(gpu_lock):
        message = f"{gpu_lock.runtime} cannot run without cuDNN or cuFFT: they are optional from {CUDNN_OPTIONAL_FROM}."
        raise SetupError("without_unsupported", message, "Use a newer lock, or `--without none`.")


def _how_to_install(contents: Contents, requirement: str) -> str:
    if not contents.environment.exists or contents.environment.python.externally_managed:
        return f"install {requirement} in a virtual environment of it"
    install = pip_command(contents, "install", requirement)
    builds = [build.name for build in contents.inventory.builds]
    if not builds:
        return f"run `{install}`"
    return f"run `{pip_command(contents, 'uninstall', *builds)}`, then `{install}`"


def optional_libraries_allowed(lock: Lock) -> bool:
    runtime = lock.runtime
    return not runtime or runtime.name != GPU_RUNTIME or release(runtime.version) >= release(CUDNN_OPTIONAL_FROM)


def refusal_to_choose(snapshot: Snapshot) -> SetupError | None:
    """The settings are in doubt, or the environment has another vendor's build."""
    settings, build = snapshot.settings, vendor_build(snapshot.contents)
    if settings.saved.unreadable and snapshot.options.profile is None:  # it may well say `cpu`
        message = f"{settings.saved.path} cannot be read: {settings.saved.unreadable}."
        return SetupError("profile_invalid", message, "Correct it; or give --profile, and the file is set aside.")
    if settings.shared.fault and snapshot.options.tune != "off":  # nothing is to keep a user from ending that
        return settings.shared.fault
    if settings.placement == "overlay" and not settings.autoload:
        message = "An overlay needs the start-up hook, which --no-autoload leaves out."
        return SetupError("usage", message, "Add --autoload, or use `--placement in-place`.")
    if build is None or snapshot.options.replace:
        return None
    message = f"This environment has {build}, another vendor's build of ONNX Runtime, which a run leaves alone."
    fix = "Run `imprint-setup --replace` to swap it for ours, or use another environment with --venv."
    fault = vendor_fault(snapshot.contents, build)
    if fault and fault.severity == "error":
        message, fix = f"{message} {fault.message}", fault.fix
    return SetupError("other_vendor", message, fix)


def refusal_of_a_run(snapshot: Snapshot) -> SetupError | None:
    """The error that a run would stop with before it chooses a runtime. For the commands that only look."""
    python = snapshot.python
    if snapshot.environment.exists and python.externally_managed:
        message = f"{python.executable} is managed by its distributor (PEP 668), so a run does not change it."
        return SetupError("externally_managed", message, NEW_ENVIRONMENT)
    return refusal_to_choose(snapshot)


def require_command(snapshot: Snapshot) -> None:
    """Stops `run` and `tune` if their command cannot start, while nothing has been saved yet."""
    command, environment, search = snapshot.options.command, snapshot.environment, snapshot.environment.search
    if not command:
        return
    activation = environment.activation(snapshot.settings.data_dir)
    variables = activation.variables() if environment.exists else {"PATH": os.defpath, **os.environ}
    try:
        activation.resolved(command, variables)
    except SetupError as error:
        if search and search.tool and not environment.exists:
            raise SetupError(error.code, error.message, f"Run `{search.tool.install_command()}` first.") from None
        raise
    if search and not (environment.exists or search.project or search.tool or means_python(command[0])):
        message = f"{command[0]} is no program of an environment with ONNX Runtime, and this folder has no environment."
        fix = (
            "Name the one that it runs models in, with --venv or --python. If pipx installed it without ONNX Runtime, "
            "add that with `pipx inject`. A program in native code cannot be tuned."
        )
        raise SetupError("no_environment", message, fix)


def read_only(snapshot: Snapshot, what: str) -> SetupError:
    fix = "Run as a user who may write there. For an image, run this in the build, after every `pip install`."
    if snapshot.options.host or snapshot.environment.stands_apart:
        fix = "Run it once as a user who may write there, or install it for yourself with `uv tool install` or pipx."
    return SetupError("not_writable", f"{snapshot.environment.root} is read-only, and needs {what} changed.", fix)


def vendor_build(contents: Contents) -> Distribution | None:
    """The other vendor's build. Of several, the one whose files are in the folder."""
    builds = [build for build in contents.inventory.builds if build.name not in RUNTIMES]
    return min(builds, key=lambda build: build in contents.damaged, default=None)


def vendor_fault(contents: Contents, build: Distribution) -> Finding | None:
    """What another build has done to this one. The fix always keeps the vendor's: we could not install it again."""
    others = [other for other in contents.inventory.builds if other is not build]
    if not others and contents.inventory.is_importable:
        return None
    # An installer would only bring a required build back, over the vendor's.
    demands = contents.neighbours.demands(CPU_RUNTIME)
    unneeded = [other for other in others if other.name != CPU_RUNTIME or not (demands or contents.has_a_projects_tool)]
    fix = how_to_reinstall(contents, build, unneeded)
    if not contents.inventory.is_importable:
        message = f"{build} is hollow: uninstalling another build took the files that both shared."
        return Finding("hollow_package", "error", message, fix)

    names = " and ".join(map(str, others))
    if unneeded != others:
        needed_by = demands[0].by.name if demands else "the project"
        fix += f" Do that whenever {CPU_RUNTIME} is installed again: {needed_by} requires it."
    if build in contents.damaged:
        message = f"{names} was installed over {build}, which silently removes that build's providers."
        return Finding("builds_clash", "error", message, fix)
    message = f"{build} is whole, but shares its folder with {names}, so removing or upgrading either breaks both."
    return Finding("builds_clash", "warning" if unneeded else "info", message, fix)
