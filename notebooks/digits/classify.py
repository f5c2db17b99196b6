"""Reads four digits with a small int8 CNN."""

from pathlib import Path

import numpy as np

import tfl2jax

DRAWING = """
..+##+.. ..+##... ...+#... ..#####.
.+#++#+. .+#+#+.. ..+#+... ..+++##.
.....#+. .##..#+. ..##..+. .....#+.
....+#.. .#+..+#. .+#+.##. ..+####.
...+#+.. .#+..+#. .##+##+. ..###++.
..+#+... .+#..#+. .+####.. ...#+...
..###++. ..#++#+. ....#+.. ..+#....
..+####. ..+##+.. ...+#... ..##....
"""
INK = {".": 0.0, "+": 0.5, "#": 1.0}

rows = [line.split() for line in DRAWING.strip().splitlines()]
images = np.array([[[INK[pixel] for pixel in digit] for digit in row] for row in rows])

model = tfl2jax.load(Path(__file__).with_name("digits_int8.tflite"), float_io=True)
scores = model.predict(images.swapaxes(0, 1)[..., None])
print(model)
print(DRAWING)
print("reads as", *scores.argmax(axis=1))
