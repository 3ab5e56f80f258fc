"""Small data of the kinds that users bring."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def write_rows(path, header, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def read_rows(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write_houses(path, count=48, seed=0):
    """`price` follows from the other columns, in hundreds of thousands. Three in four are flats."""
    rng = np.random.default_rng(seed)
    rows = []
    for place in range(count):
        kind, town = "flat" if place % 4 else "villa", rng.choice(["north", "south"])
        area = round(rng.uniform(40, 90) + 100 * (kind == "villa"), 1)
        rows.append(
            [area, town, kind, round(200_000 + 3000 * area + 50_000 * (town == "south") + rng.random(), 2)]
        )
    write_rows(path, ["area", "town", "kind", "price"], rows)
    return rows


def write_photos(folder, each=10, colours=COLOURS, seed=0):
    """Noisy patches of a colour for each class, in mixed sizes and formats."""
    rng = np.random.default_rng(seed)
    for name, colour in colours.items():
        Path(folder, name).mkdir(parents=True)
        for number in range(each):
            pixels = np.clip(rng.normal(colour, 30, (*rng.integers(20, 60, 2), 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(Path(folder, name, f"{number}.{'jpg' if number % 2 else 'png'}"))
