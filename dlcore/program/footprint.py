"""Refuses a program that would not fit in memory, before it runs: the system may kill, and not raise."""

from dlcore.backends.base import Backend
from dlcore.errors import OutOfMemoryError

_ALWAYS_FITS = 2**24  # Small programs do not pay for asking the system.
_SHARE_TO_USE = 0.8  # Free memory varies, and not all of a program shrinks with its batch.


def _shown(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.0f} MiB"


def check_fits(backend: Backend, needed: int, state_bytes: int, samples: int) -> None:
    """`state_bytes`, the size of all that it updates, stands for the part that no batch size changes."""
    if needed <= _ALWAYS_FITS or needed <= (free := backend.bytes_free()):
        return
    fitting = int(samples * (_SHARE_TO_USE * free - state_bytes) / needed)
    advice = "No batch size is sure to fit: use a smaller model or smaller inputs, or another device"
    if fitting >= 1:
        advice = f"A batch size of {1 << (fitting.bit_length() - 1)} would fit"
    raise OutOfMemoryError(
        f'a batch of {samples:,} would run out of memory on the device "{backend.name}": it needs '
        f"{_shown(needed)}, and {_shown(free)} are free. {advice}"
    )
