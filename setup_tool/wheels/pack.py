"""What we hand on from the environment that we run in: pip for a new environment, and this tool for a bundle."""

import zipfile
from importlib import metadata
from pathlib import Path

from .. import shipped
from ..errors import SetupError
from ..packages import INSTALLER
from .unpack import Unpacked

_WHEEL = b"Wheel-Version: 1.0\nGenerator: imprint-setup\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def own_pip() -> Unpacked:
    """To copy it is far quicker than ensurepip, which some Pythons lack."""
    pip, files = own_distribution("pip"), {}
    for file in pip.files or ():
        is_from_its_wheel = file.suffix != ".pyc" and file.name not in ("INSTALLER", "REQUESTED", "direct_url.json")
        if file.hash and is_from_its_wheel and file.parts[0].startswith("pip"):
            files[file.as_posix()] = f"{file.hash.mode}={file.hash.value}", file.size or 0
    return Unpacked("", Path(str(pip.locate_file(""))), files, "site")


def pack_tool(folder: Path) -> Path:
    """A wheel of this very tool, whether it runs from a wheel or from a checkout."""
    tool, package = own_distribution(INSTALLER), Path(shipped.__file__).parent
    stem = f"imprint_setup-{tool.version}"
    files = {f"{stem}.dist-info/WHEEL": _WHEEL, f"{stem}.dist-info/RECORD": b""}  # an installer writes the real one
    for path in (*package.rglob("*.py"), package / "py.typed"):
        files[path.relative_to(package.parent).as_posix()] = path.read_bytes()
    for path in (*shipped.LOCKS.glob("*.lock.txt"), *shipped.REQUIREMENTS.glob("*.txt"), *shipped.DATA.glob("*.toml")):
        files[f"{package.name}/_shipped/{path.parent.name}/{path.name}"] = path.read_bytes()
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        files[f"{stem}.dist-info/{name}"] = (tool.read_text(name) or "").encode()
    wheel = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for member, data in files.items():
            archive.writestr(zipfile.ZipInfo(member), data)  # undated, so the same files give the same hash
    return wheel


def own_distribution(name: str) -> metadata.Distribution:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        message = f"{name} is not installed in the environment that imprint-setup runs from."
        fix = "Install imprint-setup with pip, pipx or uv, together with its dependencies."
        raise SetupError("tool_incomplete", message, fix) from None
