"""Refuses ranks that were not given the same thing to do."""

import zlib

from dlcore import ranks
from dlcore.errors import UsageError
from dlcore.nn.module import Module
from dlcore.train.identity import Fingerprint, listed


def weight_fingerprint(model: Module) -> Fingerprint:
    """Parameters only: a user's own buffer may follow the samples that its rank saw."""
    return {
        f"the checksum of '{name}'": f"{zlib.crc32(p.numpy().tobytes()):08x}"
        for name, p in model.named_parameters()
    }


def agree(call: str, facts: Fingerprint) -> None:
    """Every rank calls this, and all raise the same error if their facts differ."""
    (first_call, first), *others = ranks.all_gather((call, facts))
    for rank, (other_call, other) in enumerate(others, 1):
        if other_call != first_call:
            raise UsageError(
                f"rank 0 called {first_call} while rank {rank} called {other_call}: every rank must make the "
                "same calls of fit, step and evaluate"
            )
        found = [
            f"{name} is {first.get(name, 'absent')} on rank 0, and {other.get(name, 'absent')} on rank {rank}"
            for name in first | other
            if first.get(name) != other.get(name)
        ]
        if found:
            raise UsageError(
                f"expected every rank to have the same model and data in {call}, but {listed(found)}"
            )
