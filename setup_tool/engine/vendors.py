"""Another vendor's build of ONNX Runtime, such as OpenVINO's: what has happened to it, and how to get it back."""

from .._plumbing.words import sentences
from ..environment.contents import Contents
from ..environment.install_commands import how_to_reinstall
from ..environment.inventory import Distribution
from ..messages import Finding
from ..packages import CPU_RUNTIME, RUNTIMES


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
