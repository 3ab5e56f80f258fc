"""`dlcore train` with several seeds, in one process. Its arguments are their number, then the command's."""

import sys
import tempfile
import warnings
from pathlib import Path

from dlcore import cli


def refuse_fallbacks() -> None:
    """Users get a warning, and slower steps."""
    warnings.filterwarnings("error", ".* without a CUDA graph")
    warnings.filterwarnings("error", "a tensor-core kernel .* gives wrong results")


def main(seeds: int, arguments: list[str]) -> int:
    refuse_fallbacks()
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder:
            flags = "--device", "cuda", "--seed", str(seed), "--out", str(Path(folder, "run")), "--json"
            if status := cli.main(["train", *arguments, *flags]):
                return status
    return 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
