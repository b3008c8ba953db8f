"""Everything that is stored or printed as JSON, as pydantic models."""
