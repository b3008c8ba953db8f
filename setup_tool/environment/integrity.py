"""Compares installed files with their RECORD. Neither pip nor uv ever does."""

import base64
import hashlib
import os
from collections.abc import Collection, Sequence

from ..parallel import run_all
from .inventory import Distribution, Inventory, RecordLine


def damage(packages: Sequence[Distribution], hashed: Collection[str] = ()) -> dict[str, str]:
    """What is wrong with each damaged package, by name. Sizes are compared, and for `hashed` names, hashes."""
    packages = [each for each in packages if not each.owner]  # conda and distributions patch their files
    faults = {each.name: [(line, _size_fault(line)) for line in each.record or ()] for each in packages}
    deep = [(name, line) for name in faults if name in hashed for line, fault in faults[name] if not fault]
    deep.sort(key=lambda item: -(item[1].size or 0))
    for (name, line), fault in zip(deep, run_all(lambda item: _hash_fault(item[1]), deep, 8), strict=True):
        faults[name].append((line, fault))
    found = {each.name: "its RECORD is missing or unreadable" for each in packages if each.record is None}
    for name, lines in faults.items():
        bad = [(line.path, fault) for line, fault in lines if fault and not _shared(line.path, name, faults)]
        if bad:
            more = f", and {len(bad) - 1} more" if len(bad) > 1 else ""
            found[name] = f"{os.path.basename(bad[0][0])} {bad[0][1]}{more}"
    return found


def intact_gpu_build(inventory: Inventory, hashed: bool = False) -> Distribution | None:
    """The GPU build, if it is the only build and neither it nor its NVIDIA libraries are damaged."""
    build = inventory.gpu_build
    parts = [build, *inventory.libraries_for(inventory.cuda_major(build))] if build else []
    return None if damage(parts, [each.name for each in parts if hashed]) else build


def _shared(path: str, name: str, faults: dict[str, list[tuple[RecordLine, str | None]]]) -> bool:
    """Two unrelated wheels can both ship a stray top-level file. Repairing one would only damage the other."""
    if name.startswith(("onnxruntime", "nvidia-")):
        return False
    others = ([fault for line, fault in lines if line.path == path] for n, lines in faults.items() if n != name)
    return any(found and not any(found) for found in others)


def _size_fault(line: RecordLine) -> str | None:
    if line.size is None or line.path.endswith(".pyc"):
        return None
    try:
        return None if os.stat(line.path).st_size == line.size else "has the wrong size"
    except OSError:
        return "is missing"


def _hash_fault(line: RecordLine) -> str | None:
    algorithm, _, expected = line.hash.partition("=")
    if algorithm not in ("sha256", "sha384", "sha512") or line.path.endswith(".pyc") or not line.size:
        return None
    try:
        with open(line.path, "rb") as file:
            digest = hashlib.file_digest(file, algorithm).digest()
    except OSError:
        return "cannot be read"
    matches = expected.rstrip("=") in (base64.urlsafe_b64encode(digest).decode().rstrip("="), digest.hex())
    return None if matches else "has the wrong content"
