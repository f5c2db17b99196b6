"""Arrays and images in files."""

import contextlib
import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from tfl2jax import InputError, Model, TensorSpec
from tfl2jax.model import arguments, batching, files
from tfl2jax.quant import Encoding

Arrays = list[NDArray[Any]]

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        EOFError,
        OSError,
        zipfile.BadZipFile,
        Image.DecompressionBombError,
    ) as error:
        raise InputError(f"Cannot read {str(path)!r}: {error}") from None


def holds_arrays(paths: Sequence[Path]) -> bool:
    return all(path.suffix.lower() in (".npy", ".npz") for path in paths)


def read_arrays(paths: Sequence[Path], names: Mapping[str, int]) -> tuple[Arrays, dict[str, Any]]:
    """By position and by name. An archive without any name of the model's goes by position."""
    spellings = {_member_name(name): name for name in names}
    positional, named = [], dict[str, Any]()
    for path in paths:
        with _reading(path):
            if isinstance(content := np.load(path, mmap_mode="r"), np.ndarray):
                positional.append(content)
                continue
            with content:
                members = {spellings.get(key, key): content[key] for key in content}
        if members.keys() & names.keys():
            named |= members
        else:
            positional += members.values()
    return positional, named


def read_inputs(
    model: Model, paths: Sequence[Path], mean: float | None, std: float | None
) -> tuple[Arrays, bool]:
    """Samples along axis 0 for each input, and whether the files hold just one call's inputs."""
    plan = model._plan
    if not holds_arrays(paths):
        return [read_images(paths, model.inputs, mean, std)], False
    arrays = arguments.bind(plan, *read_arrays(paths, plan.input_names))
    given = [
        (x.shape, spec.shape) for x, spec in zip(arrays, model.inputs, strict=True) if x is not None
    ]
    is_one_call = all(
        batching.fits(shape, (1, *s[1:]) if s[:1] == (None,) and len(s) > 1 else s)
        for shape, s in given
    )
    return [x[None] if is_one_call and x is not None else x for x in arrays], is_one_call


def read_images(
    paths: Sequence[Path], specs: Sequence[TensorSpec], mean: float | None, std: float | None
) -> NDArray[Any]:
    shape = specs[0].shape if len(specs) == 1 else ()
    channels_first = len(shape) == 4 and shape[3] not in _MODES
    if len(shape) != 4 or (depth := shape[1 if channels_first else 3]) not in _MODES:
        raise InputError(
            f"{str(paths[0])!r} is no .npy or .npz file, and the model takes no image."
        )
    height, width = shape[2:] if channels_first else shape[1:3]
    pictures = []
    for path in paths:
        with _reading(path), Image.open(path) as opened:
            picture = ImageOps.exif_transpose(opened)
            if picture.mode.startswith("I;16"):  # A plain conversion would clip it.
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            height, width = height or picture.height, width or picture.width
            picture = picture.convert(_MODES[depth or 3]).resize(
                (width, height), Image.Resampling.BILINEAR
            )
            pictures.append(np.atleast_3d(np.asarray(picture)))
    values = _scaled(np.stack(pictures), specs[0], mean, std)
    return np.moveaxis(values, 3, 1) if channels_first else values


def _scaled(pixels: NDArray[Any], spec: TensorSpec, mean: Any, std: Any) -> NDArray[Any]:
    if std is not None and not std > 0:
        raise InputError("--std must be positive.")
    if mean is not None or std is not None:
        mean, std = mean or 0, std or 1
    elif spec.normalization:
        mean, std = spec.normalization
    elif spec.dtype.itemsize == 1:
        return (pixels ^ np.uint8(128 * (spec.dtype == np.int8))).astype(spec.dtype)
    elif spec.dtype.kind != "f" and not spec.quantization:
        mean, std = 0, 1
    else:
        if not spec.real_range:
            warnings.warn(
                "Scaling pixels to run from -1 to 1. --mean and --std change that.", stacklevel=1
            )
        low, high = spec.real_range or (-1, 1)
        mean, std = -low * 255 / (high - low), 255 / (high - low)
    real = (pixels - np.float32(mean)) / np.float32(std)
    if spec.dtype.kind == "f":
        return np.asarray(real, spec.dtype)
    return np.asarray(Encoding(spec.dtype, *spec.quantization or ()).quantize(real, saturate=True))


def _member_name(name: str) -> str:
    """Whoever unpacks an archive gets a file of this name."""
    return re.sub(r"[^\w:#-]", "_", name)[-200:]


def write_arrays(path: Path, names: Sequence[str], arrays: Sequence[NDArray[Any]]) -> None:
    content = io.BytesIO()
    if path.suffix.lower() == ".npy":
        np.save(content, arrays[0])
    else:
        members = list(map(_member_name, names))
        if len(set(members)) < len(members):
            members = [f"output_{place}" for place in range(len(members))]
        with zipfile.ZipFile(content, "w") as archive:
            for member, array in zip(members, arrays, strict=True):
                with archive.open(f"{member}.npy", "w", force_zip64=True) as file:
                    np.save(file, array)
    files.write_atomically(path, content.getvalue())


def read_labels(path: Path) -> list[str]:
    with _reading(path):
        content = path.read_bytes()
        text = content.decode(
            "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        )
        if not text.strip():
            raise ValueError("it holds no labels")
        return text.rstrip().splitlines()
