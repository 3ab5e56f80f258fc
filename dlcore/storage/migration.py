"""Brings the description in a model's file of an earlier format up to date."""

from contextlib import suppress
from typing import Any

# Settings that could be assigned, and were saved, but had no effect in format 1, with the values that held.
_IGNORED_IN_FORMAT_1: dict[str, dict[str, Any]] = {
    "Conv1d": {"padding_mode": "zeros"},
    "Conv2d": {"padding_mode": "zeros"},
    "Embedding": {"max_norm": None, "scale_grad_by_freq": False, "sparse": False},
}


def migrate_model(description: Any, version: int) -> None:
    """Changes `description`, of the format `version`, so that the model computes what it did then."""
    if version == 1:
        # What fails here is no model, or one that the loader will refuse.
        with suppress(LookupError, TypeError, AttributeError):
            for record in description["modules"]:
                record["settings"] |= _IGNORED_IN_FORMAT_1.get(record["kind"], {})
