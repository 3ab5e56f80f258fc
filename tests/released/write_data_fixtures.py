"""Writes `format1_data/`: `python write_data_fixtures.py FOLDER`, with commit 03420da installed.

Its data has all that later versions read or split in another way. The fixtures are never changed.
"""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import programs
from PIL import Image

import dlcore as dl
from dlcore import workflow

SMALL = {"model": "small.py:build", "epochs": 2, "weight_decay": 0.1}
RUNS = {
    "costs": {"data": "visits.csv", "target": "cost"},
    "regions": {"data": "visits.csv", "target": "region"},
    "copied": {"data": "parts", "target": "cost"},
    "scans": {"data": "scans", "size": 8},
}
MODEL = """from math import prod

from dlcore import nn


def build(num_classes, input_shape):
    return nn.Sequential(nn.Flatten(), nn.Linear(prod(input_shape), num_classes))
"""


def write_data():
    rng = np.random.default_rng(0)
    rows = ["patient_id,age,weight,postcode,month,day,dose,zone,region,cost,rating"]
    for row in range(75):
        region = ["EU", "AS", "NA"][row // 3 % 3]
        cells = [
            *(row // 3, 99999999 if row == 4 else rng.integers(18, 90), f"{rng.integers(60, 64)} kg"),
            *(f"0{rng.integers(1000, 1004)}", f"1960-0{rng.integers(1, 4)}"),
            "Jan 1 2000" if row == 9 else np.datetime64("2020-01-01") + rng.integers(900),
            *(
                "" if row % 5 == 0 else "3 mg" if row == 7 else round(rng.lognormal(0, 2), 2),
                region.lower() + "x",
            ),
            *(region, round(100 * rng.random(), 2), rng.choice(["good", "poor"])),
        ]
        rows += [",".join(map(str, cells))] * (2 if row % 10 == 0 else 1)
    Path("visits.csv").write_text("\n".join(rows) + "\n")
    Path("parts").mkdir()
    Path("parts/train.csv").write_text("\n".join(rows[:60]) + "\n")
    Path("parts/test.csv").write_text("\n".join([rows[0], *rows[50:]]) + "\n")
    for folder, count in (("train", 6), ("eval", 1)):
        for name in "ab":
            Path("scans", folder, name).mkdir(parents=True)
            for number in range(count):
                pixels = np.random.default_rng([ord(name), number // 2]).integers(1024, size=(8, 14))
                Image.fromarray(pixels.astype(np.uint16)).save(Path("scans", folder, name, f"{number}.png"))
    Path("small.py").write_text(MODEL)


def write_runs():
    init = dl.Trainer.__init__
    for name, arguments in RUNS.items():
        workflow.train(**SMALL, **arguments, out=name)
        model = workflow.SavedRun(name, SMALL["model"]).model
        data = "visits.csv" if "target" in arguments else "scans"
        np.savez_compressed(name, inputs=dl.data.read_inputs(data, like=model).arrays()[0])
        stopping = mock.patch.object(
            dl.Trainer, "__init__", lambda *a, **k: init(*a, **k, callbacks=[programs.CtrlC(1)])
        )
        with stopping, suppress(KeyboardInterrupt):
            workflow.train(**SMALL, **arguments, out=f"{name}-interrupted")
        for path in (Path(name, "run.json"), Path(f"{name}-interrupted/run.json")):
            path.write_text(json.dumps(json.loads(path.read_text()) | {"data": arguments["data"]}))
        for checkpoint in sorted(Path(name).glob("checkpoint-*")):
            checkpoint.unlink()
    for lock in Path().glob("*/.lock"):
        lock.unlink()
    shutil.rmtree("__pycache__", ignore_errors=True)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    os.environ["DLCORE_DEVICE"] = "numpy"
    write_data()
    write_runs()
