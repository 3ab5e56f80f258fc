"""Resolves the MODEL argument: a built-in name, or `file.py:function`."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dlcore import models, nn
from dlcore.errors import Error, FileError, UsageError


class ModelSource:
    """The function that builds a model. `file` is None for a built-in one."""

    def __init__(self, argument: str) -> None:
        file, _, self.name = argument.rpartition(":")
        self.file = Path(file).expanduser().resolve() if file else None
        if not (file.endswith(".py") and self.name.isidentifier()) and argument not in models.BY_NAME:
            raise UsageError(
                f"expected MODEL to be {', '.join(models.BY_NAME)} or file.py:function, got {argument!r}"
            )
        if self.file is not None and not self.file.is_file():
            raise FileError(f"the model's file {file} does not exist")

    def build(self, arguments: dict[str, Any], **options: Any) -> nn.Module:
        """Calls the function with `options`, and with those of `arguments` that it takes."""
        function = models.BY_NAME[self.name] if self.file is None else _import(self.file, self.name)
        signature = inspect.signature(function)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        given = {
            name: value for name, value in arguments.items() if takes_any or name in signature.parameters
        }
        try:
            signature.bind(**given, **options)
        except TypeError as error:
            known = " and ".join(arguments) or "its defaults, as the saved model describes no data"
            raise UsageError(f"{self.name} can be given only {known}: {error}") from None
        model = function(**given, **options)
        if not isinstance(model, nn.Module):
            kind = type(model)
            raise UsageError(
                f"expected {self.name} to return a dlcore.nn.Module, got {kind.__module__}.{kind.__name__}"
            )
        return model

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turns an exception that passed through the user's file into one message, with the line."""
        try:
            yield
        except SyntaxError as error:
            raise UsageError(f"{error.filename}, line {error.lineno}: {error.msg}") from None
        except Exception as error:
            frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename) == self.file]
            if not frames:
                raise
            problem = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            raise UsageError(f"{self.file}, line {frames[-1].lineno}: {problem}") from None


def _import(file: Path, name: str) -> Callable[..., Any]:
    spec = importlib.util.spec_from_file_location("_dlcore_model", file)
    assert spec is not None and spec.loader is not None  # True of every ".py" path.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.parent))  # As for a script, so that it can import its neighbours.
    spec.loader.exec_module(module)
    function = getattr(module, name, None)
    if not callable(function) or isinstance(function, nn.Module):
        raise UsageError(f"{file} has no function or class called {name!r}")
    return function
