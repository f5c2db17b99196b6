"""How often an image classifier's top label differs from stock LiteRT's, in each arithmetic.

python -m benchmarks.labels MODEL PICTURE...
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
from PIL import Image

import tfl2jax
from tfl2jax.testing.oracle import Oracle

SHORTEST_SIDE = 0.4
"""Of a crop, as a share of the picture's shorter side."""


def crops(paths, count, height, width):
    """Seeded random squares, from each picture in turn."""
    rng = np.random.default_rng(0)
    pictures = [Image.open(path).convert("RGB") for path in paths]
    for picture in itertools.islice(itertools.cycle(pictures), count):
        side = rng.uniform(SHORTEST_SIDE, 1) * min(picture.size)
        left, top = (rng.uniform(0, length - side) for length in picture.size)
        box = left, top, left + side, top + side
        yield np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR, box))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a classifier that takes uint8 RGB pixels")
    parser.add_argument("pictures", type=Path, nargs="+")
    parser.add_argument("--crops", type=int, default=1000)
    options = parser.parse_args()
    _, height, width, _ = tfl2jax.load(options.model).inputs[0].shape
    pixels = np.stack(list(crops(options.pictures, options.crops, height, width)))
    with Oracle() as oracle:
        calls = [[x[None]] for x in pixels]
        results = oracle.run(options.model.read_bytes(), calls, runtime="xnnpack")
    stock = np.concatenate([scores for (scores,) in results])
    for arithmetic in ("reference", "xnnpack"):
        ours = tfl2jax.load(options.model, arithmetic=arithmetic).predict(pixels, progress=False)
        labels = np.sum(ours.argmax(1) != stock.argmax(1))
        steps = abs(ours.astype(int) - stock).max()
        print(f"{arithmetic}: {labels} of {len(pixels)} top labels differ; scores by up to {steps}")


if __name__ == "__main__":
    main()
