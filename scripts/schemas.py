"""Writes docs/schemas: the JSON Schema of every reply, stored file and table. Run it with the Python of `.tool`."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, WithJsonSchema
from pydantic.json_schema import GenerateJsonSchema

from setup_tool.documents import reports, runs, stored
from setup_tool.documents.base import Model, about
from setup_tool.options import FALLBACK_NAMES, PlacementChoice, Profile, Tuning
from setup_tool.packages import OPTIONAL

_Folder = Annotated[Any, WithJsonSchema({"type": "string", "minLength": 1})]


def _list_of(*names: str) -> WithJsonSchema:
    """A list of these names, or one string with commas between them."""
    word = f"({'|'.join(names)})"
    as_list = {"type": "array", "items": {"enum": list(names)}}
    as_string = {"type": "string", "pattern": f"^{word}(, *{word})*$"}
    return WithJsonSchema({"anyOf": [as_list, as_string]})


class ProjectTable(Model):
    """[tool.imprint-setup] in pyproject.toml. An option, a variable and what the user chose before come first."""

    model_config = ConfigDict(extra="forbid")

    profile: Profile = about("How to treat the GPU.", default="auto")
    placement: PlacementChoice = about("Where the GPU build goes.", default="auto")
    fallback: Annotated[Any, _list_of(*FALLBACK_NAMES, "none")] = about("More runtimes to try.", default_factory=list)
    without: Annotated[Any, _list_of(*OPTIONAL, "none")] = about("Libraries to leave out.", default_factory=list)
    locks: _Folder = about("The folder of locks, from this file's; or `shipped`.", default_factory=str)
    data_dir: _Folder = about(
        "The folder for verdicts and tuned settings, from this file's.", default_factory=str, alias="data-dir"
    )
    tune: Tuning = about("With `auto`, programs tune themselves.", default="off")
    tune_command: str | list[str] = about("What a bare `tune` runs.", default_factory=list, alias="tune-command")


_DOCUMENTS: dict[str, type[Model]] = {
    "run": runs.Result,
    "status": runs.Status,
    "failure": runs.Failure,
    "watch": runs.WatchEvent,
    "clean": runs.Cleaned,
    "uninstall": runs.Uninstalled,
    "doctor": reports.Diagnosis,
    "check": reports.Checked,
    "tune": reports.Tuned,
    "forget": reports.Forgotten,
    "audit": reports.Audit,
    "lock": reports.Locked,
    "bundle-reply": reports.Bundle,
    "pyproject": ProjectTable,
    "gpu_state": stored.GpuState,
    "profile": stored.SavedProfile,
    "models": stored.SavedModels,
    "tuned": stored.TunedModels,
    "imprint-tuned": stored.SharedModels,
    "sessions": stored.SessionOutcomes,
    "tries": stored.Tries,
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


if __name__ == "__main__":
    folder = Path(__file__).resolve().parents[1] / "docs" / "schemas"
    for name, schema in schemas().items():
        (folder / f"{name}.json").write_text(json.dumps(schema, indent=1) + "\n", encoding="utf-8", newline="\n")
