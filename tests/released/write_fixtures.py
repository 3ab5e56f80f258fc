"""Writes a release's fixtures: `python write_fixtures.py FOLDER CHECKOUT`, with that release installed.

The fixtures of a release are written once, and never changed. `format1/` is from commit 03420da.
"""

import json
import os
import re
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
from dlcore.cli import main
from dlcore.nn.blocks import BasicBlock, Bottleneck, Residual

# The keyword arguments of `workflow.train` for each finished run.
RUNS = {
    "prices": {"data": "houses.csv", "target": "price", "epochs": 3},
    "kinds": {"data": "houses.csv", "target": "kind", "ignore": ["price"], "epochs": 3},
    "pets": {"model": "lenet", "data": "photos", "size": 16, "epochs": 2},
}


def write_data():
    rng = np.random.default_rng(0)
    rows = ["id;area;town;built;tax;postcode;stamp;kind;price"]
    for row in range(120):
        kind, town = ("flat" if row % 4 else "villa"), rng.choice(["Aix", "Orléans", "Lyon", ""])
        area = rng.uniform(40, 90) + 100 * (kind == "villa")
        cells = [
            *(f"H{row:03}", f"{area:.1f}".replace(".", ",") if row % 9 else "", town),
            f"{rng.integers(1, 29):02}/{rng.integers(1, 13):02}/{rng.integers(1990, 2024)}",
            *(f"{rng.integers(5, 60)}%", f"0{rng.integers(1000, 1004)}", 1_700_000_000 + rng.integers(999)),
            *(kind, f"{200_000 + 3000 * area + 50_000 * (town == 'Lyon'):.0f} €"),
        ]
        rows.append(";".join(map(str, cells)))
    Path("houses.csv").write_text("\n".join(rows) + "\n", encoding="utf-8")
    for name, colour in {"cat": (200, 60, 40), "dog": (40, 60, 200)}.items():
        Path("photos", name).mkdir(parents=True)
        for number in range(8):
            pixels = np.clip(rng.normal(colour, 30, (*rng.integers(12, 30, 2), 3)), 0, 255)
            grey_16_bits = (pixels[..., 0] * 40).astype(np.uint16)
            image = Image.fromarray(pixels.astype(np.uint8) if number else grey_16_bits)
            image.save(Path("photos", name, f"{number}.png"))


def write_model():
    dl.manual_seed(1)
    model = programs.every_layer(BasicBlock, Bottleneck, Residual)
    model.images(programs.IMAGES)  # Gives batch norm statistics.
    dl.save(model, "every_layer.safetensors")
    np.savez("every_layer.npz", **programs.outputs_of(model))


def write_interrupted_script():
    with suppress(KeyboardInterrupt):
        programs.scripted_fit("script", programs.CtrlC(7))
    unbroken = programs.scripted_fit("unbroken")
    shutil.rmtree("unbroken")
    losses = [[row["loss"], row["val_loss"], row["accuracy"]] for row in unbroken.history]
    np.savez("script.npz", history=losses, **unbroken.model.state_dict())


def write_migrated():
    """Files that a later version can read only through a migration."""
    for fit in (programs.late_layer_fit, programs.resnet_fit):
        with suppress(KeyboardInterrupt):
            fit(fit.__name__, programs.CtrlC(2))
        np.savez(fit.__name__, **fit("unbroken").model.state_dict())
        shutil.rmtree("unbroken")
    dl.save(model := programs.with_ignored_settings(), "ignored_settings.safetensors")
    np.save("ignored_settings", model.predict(programs.TOKENS))


def write_runs():
    for name, arguments in RUNS.items():
        workflow.train(**arguments, out=name)
        model = workflow.SavedRun(name).model
        inputs = dl.data.read_inputs(arguments["data"], like=model).arrays()[0]
        np.savez_compressed(name, inputs=inputs, answers=workflow.predict(model, arguments["data"]).values)
    init = dl.Trainer.__init__
    with (
        mock.patch.object(
            dl.Trainer, "__init__", lambda *a, **k: init(*a, **k, callbacks=[programs.CtrlC(9)])
        ),
        suppress(KeyboardInterrupt),
    ):
        decay = json.loads(Path("prices/run.json").read_text())["weight_decay"]
        workflow.train(**RUNS["prices"], weight_decay=decay, out="prices-interrupted")
    assert main(["parity", "kinds", "--batch-size", "16", "--record", "kinds.parity"]) == 0


def make_portable():
    """Keeps each run's last checkpoint, and makes the path of its data relative."""
    for lock in Path().glob("*/.lock"):
        for checkpoint in sorted(lock.parent.glob("checkpoint-*"))[:-1]:
            checkpoint.unlink()
        lock.unlink()
    for path in Path().glob("*/run.json"):
        settings = json.loads(path.read_text())
        path.write_text(json.dumps(settings | {"data": Path(settings["data"]).name}))


def write_examples(checkout):
    """The Python examples of each page, and the scripts in examples/."""
    Path("examples").mkdir()
    for page in [checkout / "README.md", *checkout.glob("docs/*.md")]:
        for fence, suffix in (("python", "txt"), ("py", "hub.txt")):
            if blocks := re.findall(rf"```{fence}\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
                Path("examples", f"{page.stem}.{suffix}").write_text("\n".join(blocks), "utf-8")
    for script in checkout.glob("examples/*.py"):
        shutil.copy(script, Path("examples", f"{script.stem}.script.txt"))


if __name__ == "__main__":
    folder, checkout = (Path(argument).resolve() for argument in sys.argv[1:])
    folder.mkdir()
    os.chdir(folder)
    os.environ["DLCORE_DEVICE"] = "numpy"
    write_data()
    write_model()
    write_interrupted_script()
    write_migrated()
    write_runs()
    make_portable()
    write_examples(checkout)
