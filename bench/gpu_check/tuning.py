"""Times the algorithms of the workloads' convolutions, and prints a line of JSON for each pass.

python3 -m bench.gpu_check.tuning resnet18:bfloat16:256 ...

Unlike `dlcore tune`, it leaves this machine's own choices as they are.
"""

import json
import sys

import numpy as np

import dlcore as dl
from bench.workloads import STANDARD
from dlcore import nn
from dlcore.backends import get_backend
from dlcore.backends.cuda.lowering.timings import architecture_name
from dlcore.backends.cuda.tuning import measure, noting_passes


def main(cases: list[str]) -> None:
    backend = get_backend("cuda")
    for case in cases:
        name, precision, batch = case.split(":")
        workload = STANDARD[name]
        model = workload.build(nn).to(backend)
        optimizer = dl.optim.AdamW(model.parameters())
        x, y = np.zeros((int(batch), *workload.input_shape), np.float32), np.zeros(int(batch), np.int64)
        with noting_passes(backend) as layers:
            dl.Trainer(model, nn.CrossEntropyLoss(), optimizer, precision=precision).step(x, y).numpy()
        for key, layer in layers.items():
            if found := measure(backend, layer):
                line = {"architecture": architecture_name(backend.capability), "machine": backend.machine}
                print(json.dumps(line | {"pass": key} | found._asdict()))


if __name__ == "__main__":
    main(sys.argv[1:])
