"""What all documents share."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

SCHEMA = 1


def about(description: str, **settings: Any) -> Any:
    """A field, with the description that the published JSON Schema gives it."""
    return Field(description=description, **settings)


class Model(BaseModel):
    # Built on first use, since a command needs few of them.
    model_config = ConfigDict(frozen=True, defer_build=True, serialize_by_alias=True)


class Document(Model):
    """A whole file, or a command's reply."""

    schema_version: int = Field(default=SCHEMA, alias="schema", description="The version of this format.")

    def to_dict(self) -> dict[str, Any]:
        """The document that `--json` prints."""
        return plain(self.model_dump())


def plain(values: dict[str, Any]) -> dict[str, Any]:
    """The values as JSON has them. pydantic's own JSON mode refuses a path that is not valid Unicode."""
    converted: dict[str, Any] = json.loads(json.dumps(values))
    return converted
