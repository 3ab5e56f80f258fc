"""Refuses a program that would not fit in memory before it runs, since the OOM killer raises no error."""

from dlcore.backends.base import Backend, shown
from dlcore.errors import OutOfMemoryError

_ALWAYS_FITS = 2**24  # Small programs do not pay for asking the system.
_SHARE_TO_USE = 0.8  # Free memory varies, and not all of a program shrinks with its batch.


def check_fits(backend: Backend, needed: int, state_bytes: int, samples: int) -> None:
    if needed > _ALWAYS_FITS and needed > backend.bytes_free():
        raise too_large(backend, needed, state_bytes, samples)


def too_large(backend: Backend, needed: int, state_bytes: int, samples: int) -> OutOfMemoryError:
    """Builds the error, and suggests a batch size. `state_bytes` is the part that no batch size changes."""
    free = backend.bytes_free()
    # If `needed` is below `free`, the allocation failed through fragmentation.
    fitting = int(samples * (_SHARE_TO_USE * min(free, needed) - state_bytes) / needed)
    advice = "No batch size is sure to fit: use a smaller model or smaller inputs, or another device"
    if fitting >= 1:
        advice = f"A batch size of {1 << (fitting.bit_length() - 1)} would fit"
    return OutOfMemoryError(
        f'a batch of {samples:,} would run out of memory on the device "{backend.name}": it needs '
        f"{shown(needed)}, and {shown(free)} are free. {advice}"
    )
