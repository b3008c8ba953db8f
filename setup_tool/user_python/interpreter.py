"""What this interpreter is, where it installs, and which wheels it accepts."""

from __future__ import annotations

import importlib
import os
import platform
import site
import sys
import sysconfig
import types

HOME = ".imprint"  # system Pythons can share a prefix, so theirs has the version in its name


def describe() -> dict[str, object]:
    paths = sysconfig.get_paths()
    is_venv = sys.prefix != sys.base_prefix
    version = "{}.{}".format(*sys.version_info)
    system, machine = platform.system(), platform.machine()
    libc, libc_version = platform.libc_ver() if system == "Linux" else ("", "")
    home, headers = f"{HOME}-{version}", paths["include"]
    if is_venv:
        home, headers = HOME, os.path.join(sys.prefix, "include", "site", f"python{version}")
    user_site = None
    if not is_venv or sys.base_prefix in site.PREFIXES:  # the latter with --system-site-packages
        user_site = site.getusersitepackages()
    return {
        "executable": sys.executable,
        "version": version,
        "prefix": sys.prefix,
        "is_venv": is_venv,
        "home": os.path.join(paths["data"], home),
        "platform": _platform(system, machine),
        "glibc": libc_version if libc == "glibc" else None,
        "scheme": {name: paths[name] for name in ("purelib", "platlib", "scripts", "data")},
        "headers": headers,
        "sites": [path for path in sys.path if path.endswith("-packages")],
        "user_site": user_site,
        "externally_managed": not is_venv and os.path.isfile(os.path.join(paths["stdlib"], "EXTERNALLY-MANAGED")),
        "is_free_threaded": bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
        "markers": {
            "implementation_name": sys.implementation.name,
            "implementation_version": "{}.{}.{}".format(*sys.implementation.version),
            "os_name": os.name,
            "platform_machine": machine,
            "platform_python_implementation": platform.python_implementation(),
            "platform_release": platform.release(),
            "platform_system": system,
            "platform_version": platform.version(),
            "python_full_version": platform.python_version(),
            "python_version": version,
            "sys_platform": sys.platform,
        },
    }


def _platform(system: str, machine: str) -> str:
    if system == "Windows":  # the interpreter's architecture counts, and may be an emulated one
        return sysconfig.get_platform().replace("-", "_")
    name = "macos" if system == "Darwin" else system.lower()
    if sys.maxsize <= 2**32:
        machine = "32bit"
    return f"{name}_{machine}"


def tags(packaging: str) -> list[str]:
    """The environment may have no `packaging` yet, so the parent lends the folder of its own, and nothing else."""
    for name in list(sys.modules):
        if name.partition(".")[0] == "packaging":
            del sys.modules[name]
    lent = sys.modules["packaging"] = types.ModuleType("packaging")
    lent.__path__ = [packaging]
    return [str(tag) for tag in importlib.import_module("packaging.tags").sys_tags()]
