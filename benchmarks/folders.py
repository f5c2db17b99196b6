"""`tfl2jax run` on a folder of JPEGs, beside a plain loop over Pillow and LiteRT.

python -m benchmarks.folders MODEL PICTURE...

The model is a classifier of uint8 pictures. The JPEGs are seeded crops of the pictures, from 160 to
800 pixels a side, and one in a hundred is cut short.
"""

import argparse
import csv
import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import tfl2jax

_DISTINCT = 500


def make_jpegs(folder, pictures, count):
    random, files = np.random.default_rng(0), []
    sources = [Image.open(path).convert("RGB") for path in pictures]
    for index in range(_DISTINCT):
        source = sources[index % len(sources)]
        box = np.r_[random.uniform(0, 0.3, 2), random.uniform(0.7, 1, 2)] * np.tile(source.size, 2)
        crop = source.resize(random.integers(160, 801, 2).tolist(), box=tuple(box))
        crop.save(stream := io.BytesIO(), "JPEG", quality=90)
        files.append(stream.getvalue()[: None if index % 100 else 900])
    for index in range(count):
        path = folder / str(index // 1000) / f"{index:05}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files[index % _DISTINCT])


def plain_loop(model, folder):
    from ai_edge_litert.interpreter import Interpreter

    interpreter, best = Interpreter(str(model)), {}
    interpreter.allocate_tensors()
    (x,), (y,) = interpreter.get_input_details(), interpreter.get_output_details()
    for path in sorted(folder.rglob("*.jpg")):
        try:
            picture = Image.open(path).convert("RGB")
        except OSError:
            best[str(path)] = ""
            continue
        pixels = picture.resize(tuple(x["shape"][2:0:-1]), Image.Resampling.BILINEAR)
        interpreter.set_tensor(x["index"], np.asarray(pixels)[None])
        interpreter.invoke()
        best[str(path)] = str(interpreter.get_tensor(y["index"]).argmax())
    return best


def command(model, folder, table):
    """Each file's best class, and the peak memory in megabytes."""
    scale, zero_point = tfl2jax.inspect(model).inputs[0].quantization
    bare_pixels = f"--mean={zero_point}", f"--std={1 / scale}"
    words = "run", model, folder, "--arithmetic=xnnpack", *bare_pixels, "-o", table
    with subprocess.Popen([sys.executable, "-m", "tfl2jax", *words]) as process:
        peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1024
    with table.open(encoding="utf-8-sig") as file:
        return {row["path"]: row["index"] for row in csv.DictReader(file)}, peak


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.folders", description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("pictures", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=10_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, table = Path(name, "jpegs"), Path(name, "out.csv")
        make_jpegs(folder, options.pictures, options.count)
        _, small_peak = command(options.model, folder / "0", table)
        start = time.perf_counter()
        ours, peak = command(options.model, folder, table)
        middle = time.perf_counter()
        theirs = plain_loop(options.model, folder)
        seconds = middle - start, time.perf_counter() - middle
    print(f"tfl2jax {seconds[0]:.1f} s, the loop {seconds[1]:.1f} s: {seconds[1] / seconds[0]:.2f}")
    print(f"Peak memory: {peak:.0f} MB, and {small_peak:.0f} MB for 1,000 files")
    print(f"Rows that differ: {len(theirs.items() - ours.items())}")


if __name__ == "__main__":
    main()
