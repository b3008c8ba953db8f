"""The JSON Schema of every reply, stored file and table, under the names that `docs/schemas` gives them."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from . import project, reports, runs, stored, tuning
from .base import Model

_DOCUMENTS: dict[str, type[Model]] = {
    "run": runs.Result,
    "status": runs.Status,
    "failure": runs.Failure,
    "watch": runs.WatchEvent,
    "clean": runs.Cleaned,
    "uninstall": runs.Uninstalled,
    "doctor": reports.Diagnosis,
    "check": reports.Checked,
    "tune": tuning.Tuned,
    "forget": tuning.Forgotten,
    "audit": reports.Audit,
    "lock": reports.Locked,
    "bundle-reply": reports.Bundle,
    "pyproject": project.ProjectTable,
    "gpu_state": stored.GpuState,
    "profile": stored.SavedProfile,
    "models": stored.SavedModels,
    "tuned": stored.TunedModels,
    "digests": stored.KnownDigests,
    "environment": stored.Remembered,
    "runtime": stored.ActiveRuntime,
    "files": stored.CheckedFiles,
    "bundle": stored.BundleManifest,
    "wheel": stored.UnpackedWheel,
}


def schemas() -> dict[str, dict[str, Any]]:
    return {name: model.model_json_schema(schema_generator=_Untitled) for name, model in _DOCUMENTS.items()}


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        """A field's title would only repeat its name."""
        return False
