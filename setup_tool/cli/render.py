"""The text for a run, a status and a clean-up."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..messages import amount
from ..packages import RUNTIME
from .console import Console

if TYPE_CHECKING:
    from ..provision.clean import Cleaned
    from ..provision.result import Result
    from ..provision.status import Status

_AS_EXPECTED = ("gpu_ok", "profile_cpu", "no_gpu", "platform_unsupported", "smoke_pending", "smoke_skipped")
WIDTH = 13


def result(console: Console, run: Result) -> None:
    for warning in run.warnings:
        console.warn(warning)
    reason = run.reason
    expected = reason.code in _AS_EXPECTED and not (run.profile == "gpu" and reason.code == "platform_unsupported")
    if not expected:
        console.warn(reason.message, reason.fix, f"[{reason.code}]")
    console.line(run.environment, "Environment", width=WIDTH)
    console.line(f"{run.locks} (profile {run.profile}{_lean(run.without)})", "Locks", width=WIDTH)
    if expected and reason.code not in ("gpu_ok", "profile_cpu"):
        console.line(f"{reason.message} {reason.fix or ''}", "GPU", width=WIDTH)
    for number, change in enumerate(run.changes if run.dry_run or console.verbose else []):
        console.line(describe_change(change.name, change.old, change.new), "" if number else "Changes", width=WIDTH)
    runtime = f"{RUNTIME[run.runtime]} {run.onnxruntime}"
    if run.dry_run:
        size = "size unknown" if run.would_download_bytes is None else amount(run.would_download_bytes)
        what = f"would leave {runtime} (download: {size})" if run.changes else f"{runtime} would stay as it is"
        console.line(f"{what}. Nothing was written.", "Dry run", "info", WIDTH)
    else:
        where = f"the GPU ({run.gpu or 'CUDA'})" if run.device == "cuda" else "the CPU"
        console.line(
            f"{runtime} runs on {where}." + ("" if run.changed else " Nothing changed."), "Ready", "good", WIDTH
        )


def status(console: Console, now: Status) -> None:
    def line(label: str, text: str, tone: str | None = None) -> None:
        console.line(text, label, tone, WIDTH)

    line("Environment", now.environment)
    line("Locks", f"{now.locks} (profile {now.profile}{_lean(now.without)})")
    if now.driver.version or now.driver.cuda:
        line("Driver", f"{now.driver.version or 'unknown'}, CUDA {now.driver.cuda or 'unknown'}")
    if now.verdict and now.recorded_key and now.current_key:
        when = f", {now.verdict_time[:10]}" if now.verdict_time else ""
        line("Verdict", f"{now.verdict} ({now.recorded_key.gpu or 'no GPU'}{when}). {now.verdict_reason}")
        changes = [
            f"{name} was {_short(getattr(now.recorded_key, name))} and is {_short(getattr(now.current_key, name))}"
            for name in now.key_changes
        ]
        why = "; ".join(changes) or "the library that it blamed loads now"
        line("Applies", "yes" if now.applies else f"no: {why}", "good" if now.applies else "warning")
    else:
        line("Verdict", "none: CUDA has not been tested here")
    if now.reason.code not in ("gpu_ok", "verdict_broken", "smoke_pending"):
        line("Why", f"{now.reason.message} {now.reason.fix or ''}")
    for warning in now.warnings:
        line("Note", warning, "warning")
    runtime = f"{RUNTIME[now.runtime]} {now.onnxruntime}" if now.runtime else "no usable ONNX Runtime"
    where = {"cuda": ", proven on the GPU", "cpu": ", proven on the CPU", None: ", not proven" if now.runtime else ""}
    line("Runtime", runtime + where[now.device], "good" if now.device else "warning")
    if not now.up_to_date:
        line("Next", "Run `imprint-setup update`.", "warning")


def cleaned(console: Console, done: Cleaned) -> None:
    if done.removed:
        console.line(
            f"{', '.join(done.removed)} ({amount(done.freed_bytes - done.cache_bytes)})", "Packages", width=WIDTH
        )
    console.line(f"{done.cache} ({amount(done.cache_bytes)})", "Cache", width=WIDTH)
    console.line(amount(done.freed_bytes), "Would free" if done.dry_run else "Freed", "good", WIDTH)


def describe_change(name: str, old: str | None, new: str | None, same: str = "repair") -> str:
    if old and new:
        return f"~ {name} {old} " + (f"({same})" if old == new else f"-> {new}")
    return f"+ {name} {new}" if new else f"- {name} {old}"


def _lean(without: tuple[str, ...]) -> str:
    return f", without {','.join(without)}" if without else ""


def _short(value: str | None) -> str:
    return "unknown" if value is None else value[:19] if value.startswith("sha256:") else value
