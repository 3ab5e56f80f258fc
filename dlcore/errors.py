"""The errors that dlcore raises on purpose. The command line shows these without a traceback."""

from typing import Any


class Error(Exception):
    """Base class. As it passes up through modules, it collects the path of the layer that raised it."""

    module: Any = None
    layer_path: str = ""
    layer: str = ""
    is_from_elsewhere = False  # whether another rank may know the cause better

    def __reduce__(self) -> tuple[object, ...]:
        """The message crosses to another process, and the module stays behind."""
        return (
            type(self),
            self.args,
            {"layer_path": self.layer_path, "layer": self.layer, "is_from_elsewhere": self.is_from_elsewhere},
        )

    def __str__(self) -> str:
        message = super().__str__()
        if not self.layer:
            return message
        place = f"layer '{self.layer_path}', {self.layer}" if self.layer_path else self.layer
        return f"{place}: {message}"


class UsageError(Error, ValueError):
    """A wrong shape, dtype, label or argument."""


class IndexingError(Error, IndexError):
    """An index or a dimension that is out of range."""


class UnsupportedTypeError(Error, TypeError):
    """A tensor that lacks what one of Python's protocols asks for, such as a length."""


class FileError(Error, ValueError):
    """A file that cannot be read or written as asked."""


class DamagedFileError(FileError):
    """A file that was cut short or altered."""


class DeviceError(Error, RuntimeError):
    """A device that is missing, or cannot do what was asked."""


class OutOfMemoryError(DeviceError):
    """A step that was refused because it would not fit in the device's memory."""


class GradientError(Error, RuntimeError):
    """A gradient that cannot be computed as asked."""


class DivergenceError(Error, FloatingPointError):
    """A training step whose loss, gradient or update was not finite."""


class RankError(Error, RuntimeError):
    """Another rank of the job failed, or ended too soon."""


class FailedElsewhereError(RankError):
    """A step that another rank's check refused. That rank's own error takes its place."""

    is_from_elsewhere = True


class MissingExtraError(Error, ImportError):
    """A feature whose optional library is not installed."""
