"""Makes wheels of files at hand: pip for a new environment, and this tool for a bundle."""

import zipfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from .. import shipped
from .._plumbing.threads import Stop
from ..errors import SetupError
from ..packages import INSTALLER
from .cache import sha256_of
from .unpack import EarlyInflation, Unpacked, unpack

_WHEEL = b"Wheel-Version: 1.0\nGenerator: imprint-setup\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_WRITTEN_ON_INSTALL = ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json", "WHEEL")


def pack(folder: Path, name: str, version: str, files: Mapping[str, bytes]) -> Path:
    stem = f"{name.replace('-', '_')}-{version}"
    members = {
        f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n".encode(),
        f"{stem}.dist-info/WHEEL": _WHEEL,
        f"{stem}.dist-info/RECORD": b"",  # unpacking writes the real one
        **files,
    }
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, data in members.items():
            archive.writestr(zipfile.ZipInfo(member), data)  # undated, so the same files give the same hash
    return path


def unpacked_pip(folder: Path) -> Unpacked:
    """Our own pip, for a new environment: far quicker than ensurepip, which some Pythons lack."""
    pip = own_distribution("pip")
    files = {
        file.as_posix(): file.read_binary()
        for file in pip.files or ()
        if file.parts[0].startswith("pip") and file.suffix != ".pyc"
        if not (file.parent.suffix == ".dist-info" and file.name in _WRITTEN_ON_INSTALL)
    }
    wheel, stop = pack(folder, "pip", pip.version, files), Stop()
    return unpack(wheel, sha256_of(wheel, stop).hexdigest(), folder / "pip", EarlyInflation(None, stop), stop)


def pack_tool(folder: Path) -> Path:
    """This very tool, whether it runs from a wheel or from a checkout."""
    tool, package = own_distribution(INSTALLER), Path(shipped.__file__).parent
    code = [*package.rglob("*.py"), package / "py.typed"]
    data = [*shipped.LOCKS.glob("*.lock.txt"), *shipped.REQUIREMENTS.glob("*.txt"), *shipped.DATA.glob("*.toml")]
    files = {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in code}
    files |= {f"{package.name}/_shipped/{path.parent.name}/{path.name}": path.read_bytes() for path in data}
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        files[f"imprint_setup-{tool.version}.dist-info/{name}"] = (tool.read_text(name) or "").encode()
    return pack(folder, INSTALLER, tool.version, files)


def own_distribution(name: str) -> metadata.Distribution:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        message = f"{name} is not installed in the environment that imprint-setup runs from."
        fix = "Install imprint-setup with pip, pipx or uv, together with its dependencies."
        raise SetupError("tool_incomplete", message, fix) from None
