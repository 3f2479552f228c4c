"""Checking values against a JSON Schema."""

from typing import Any

import jsonschema
import referencing


def validator(schema: dict[str, Any]) -> Any:
    """Its registry is empty, so a `$ref` is never fetched."""
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    return kind(schema, registry=referencing.Registry())
