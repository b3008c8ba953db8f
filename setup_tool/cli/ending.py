"""The last lines of a run and of `status`: what programs get. They take plain documents, as `render.py` does."""

from typing import Any, NamedTuple

from .._plumbing.words import amount

_BUILDS = {"cpu": "onnxruntime", "gpu": "onnxruntime-gpu"}
_NOT_TESTED = ("smoke_pending", "smoke_skipped")
# No test has ruled the GPU out, so a GPU build may well use it, although `device` says `cpu`.
_UNDECIDED = ("smoke_inconclusive", "runtime_shadowed", "no_autoload")


class Ending(NamedTuple):
    label: str
    sentence: str
    tone: str


def what_programs_get(document: dict[str, Any]) -> Ending:
    """Only a proven GPU, or the CPU that was asked for, is called ready."""
    code = document["reason"]["code"]
    if document["runtime"] is None:
        return Ending("No runtime", "Programs get no usable ONNX Runtime.", "warning")
    if document["onnxruntime"] is None:
        return Ending("Not in use", "Programs do not get the runtime that was set up.", "warning")

    gets = f"Programs get {_runtime(document)}"
    if document["device"] not in (None, "cpu"):
        return Ending("Ready", f"{gets}, which works on {_gpu(document)}.", "good")
    if document["device"] is None and not document["warnings"]:  # which would name any damage
        return Ending("Not tested", f"{gets}, which has yet to be tested here.", "info")
    if document["device"] is None:
        return Ending("Not proven", f"{gets}, which is not known to work.", "warning")
    if document["runtime"] == "gpu" and code in _NOT_TESTED:
        return Ending("Not tested", f"{gets}, which has yet to be tested on a GPU.", "info")
    if document["runtime"] == "gpu" and code in _UNDECIDED:
        return Ending("Not proven", f"{gets}, which is not proven on the GPU.", "warning")
    if code == "profile_cpu":
        return Ending("Ready", f"{gets}, which works on the CPU.", "good")
    return Ending("CPU only", f"{gets}, and run on the CPU.", "warning")


def what_programs_would_get(dry_run: dict[str, Any]) -> Ending:
    if dry_run["onnxruntime"] is None:
        sentence = "Programs would not get the runtime that is set up."
    elif dry_run["reason"]["code"] == "smoke_pending":
        sentence = f"Programs would get {_runtime(dry_run)}, if it passes its test on the GPU."
    elif dry_run["changes"]:
        sentence = f"Programs would get {_runtime(dry_run)}."
    else:
        sentence = f"Programs would keep {_runtime(dry_run)}."

    size = dry_run["would_download_bytes"]
    if size is None:
        sentence += " The download's size is not known."
    elif size:
        sentence += f" The download is {amount(size)}."
    return Ending("Dry run", f"{sentence} Nothing was written.", "info")


def _runtime(document: dict[str, Any]) -> str:
    return f"{_BUILDS[document['runtime']]} {document['onnxruntime']}"


def _gpu(document: dict[str, Any]) -> str:
    gpu = "the GPU"
    if document.get("gpu"):
        gpu += f" ({document['gpu']})"
    if document["device"] != "cuda":
        from ..providers import title_of_device  # which a repeated reply for CUDA need not wait for

        gpu += f", through {title_of_device(document['device'])}"
    return gpu
