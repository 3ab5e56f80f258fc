"""Blurs a photograph, finds its edges, and applies a kernel of our own. Writes them side by side."""

import argparse

import numpy as np
from PIL import Image

import dlcore as dl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photo", nargs="?", help="default: the cat that comes with scikit-image")
parser.add_argument("--out", default="filters.png")
parser.add_argument("--quick", action="store_true", help="use every fourth pixel")
arguments = parser.parse_args()

if arguments.photo:
    photo = dl.data.read_image(arguments.photo)
else:
    from skimage import data

    photo = np.moveaxis(data.chelsea(), -1, 0)  # Channels come first.
if arguments.quick:
    photo = photo[:, ::4, ::4]

blurred = dl.filters.apply(photo, dl.filters.low_pass(13, sigma=3))
edges = dl.filters.apply(photo, dl.filters.high_pass(5))
sobel = dl.filters.apply(photo, [[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])
print(
    f"mean level: photograph {photo.mean():.1f}, low-pass {blurred.mean():.1f}, high-pass {edges.mean():.1f}"
)

# The last two have signs, so 0 is shown as grey.
picture = np.block([[photo, blurred], [128 + 4 * edges, 128 + sobel]])
Image.fromarray(np.moveaxis(picture, 0, -1).clip(0, 255).round().astype(np.uint8)).save(arguments.out)
print(f"wrote {arguments.out}: the photograph and its blur; below, its edges and its vertical edges")
