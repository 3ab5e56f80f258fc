"""Imports the libraries that come with an extra, when they are first needed."""

import importlib
from typing import Any

from dlcore.errors import MissingExtraError


def require(module: str, extra: str, purpose: str) -> Any:
    """The module; or, if it is not installed, an error with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module.partition('.')[0]} ({error}). In your clone of dlcore, run: "
            f'pip install ".[{extra}]"'
        ) from None
