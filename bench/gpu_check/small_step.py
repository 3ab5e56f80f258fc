"""A few steps of a network with most kinds of kernel, for compute-sanitizer to watch."""

import gc
import math

import cupy
import numpy as np

import dlcore as dl
from bench.gpu_check.training import refuse_fallbacks
from dlcore import nn

_SAMPLES, _BATCH, _CLASSES = 20, 5, 7


def _network() -> nn.Module:
    """Its sizes are odd, so that kernels have ragged edges to get wrong."""
    return nn.Sequential(
        nn.Standardize(128, 64),
        *(nn.Conv2d(3, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 32, 3, stride=2, padding=1, groups=32), nn.Conv2d(32, 9, 1), nn.Tanh()),
        *(nn.AvgPool2d(2), nn.Flatten(), nn.Dropout(0.25), nn.Linear(9, _CLASSES)),
    )


def main() -> None:
    refuse_fallbacks()
    # CuPy's pool would hide an overrun in its own blocks. Without it, a collection could spoil a capture.
    cupy.cuda.set_allocator(None)
    gc.disable()
    rng = np.random.default_rng(0)
    x, y = rng.integers(256, size=(_SAMPLES, 3, 11, 13), dtype=np.uint8), np.arange(_SAMPLES) % _CLASSES
    for precision in ("float32", "bfloat16"):
        model = _network()
        trainer = dl.Trainer(
            *(model, nn.CrossEntropyLoss(), dl.optim.AdamW(model.parameters())),
            device="cuda",
            augment=[dl.augment.Flip(), dl.augment.Rotate(10)],
            clip_norm=1.0,
            precision=precision,
        )
        loss = trainer.fit((x, y), epochs=1, batch_size=_BATCH)[-1]["loss"]
        if not (math.isfinite(loss) and np.isfinite(model.predict(x, _BATCH)).all()):
            raise SystemExit(f"the results in {precision} are not finite")


if __name__ == "__main__":
    main()
