"""Runs a model on many files, which are decoded on all cores while it works."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfl2jax import threads
from tfl2jax.api.load import load
from tfl2jax.api.model import Model, plan_of
from tfl2jax.errors import InputError
from tfl2jax.media import pictures, sounds
from tfl2jax.media.finding import Paths, find_files
from tfl2jax.media.labels import Labels, as_labels
from tfl2jax.media.reading import Sample
from tfl2jax.media.rows import Describer, Row
from tfl2jax.model.files import Source
from tfl2jax.runtime.prediction import progress_bar

_BATCH_SAMPLES, _BATCH_BYTES = 64, 2**24

Reader = pictures.PictureReader | sounds.SoundReader


class _Item(NamedTuple):
    file: int
    """Its place among the paths."""
    content: Sample | InputError


def predict_files(
    model: Model | Source,
    source: Paths,
    *,
    top: int | None = None,
    threshold: float = 0,
    labels: Labels | None = None,
    mean: float | None = None,
    std: float | None = None,
    sample_rate: float | None = None,
    progress: bool | None = None,
) -> Iterator[Row]:
    """Runs pictures or sound files, and yields flat dicts for `pandas.DataFrame`, by sorted path.

    Each has `path`. A classifier adds `index`, `label` and `score`; a detector also `xmin`, `ymin`,
    `xmax` and `ymax`, in the picture's pixels; sound adds `start`, in seconds. Other outputs come
    under their names, as real values. A file that cannot be read gives one row with `error`.

    Args:
        model: A model with one input, or what `load` takes.
        source: A folder, which is searched in depth, a pattern, a path, or several of those.
        top: The most rows for a picture or a window. By default one label, or every box.
        threshold: Leaves out the rows with a lower score.
        labels: A file, a list or `{index: name}`, in place of those in the model's metadata.
        mean, std: Pixels become `(pixels - mean) / std`. By default as the metadata says.
        sample_rate: That of the model's input, in hertz. By default as the metadata says.
        progress: Whether to show a bar. By default one appears after a few seconds.
    """
    loaded = model if isinstance(model, Model) else load(model)
    reader = reader_for(loaded, mean, std, sample_rate)
    return FileRun(loaded, source, reader, top, threshold, labels).rows(progress)


def reader_for(model: Model, mean: float | None, std: float | None, rate: float | None) -> Reader:
    if len(specs := model.inputs) == 1 and pictures.channel_axis(specs[0]) is not None:
        if rate is None:
            return pictures.PictureReader(specs[0], mean, std)
        raise InputError(f"The input {specs[0]} takes pictures, which have no sample rate.")
    if len(specs) == 1 and sounds.time_axis(specs[0]) is not None:
        if mean is None and std is None:
            return sounds.SoundReader(specs[0], rate)
        raise InputError(f"A mean and a std scale only pictures, which {specs[0]} does not take.")
    raise InputError(
        "Files need a model whose one input is a picture or a stretch of sound. This one takes: "
        f"{'; '.join(map(str, specs)) or 'nothing'}. Make arrays, and pass those to predict."
    )


class FileRun:
    """Making one checks the arguments, and lists the files."""

    def __init__(
        self,
        model: Model,
        source: Paths,
        reader: Reader,
        top: int | None,
        threshold: float,
        labels: Labels | None,
    ):
        if top is not None and not (isinstance(top, int | np.integer) and top > 0):
            raise InputError(f"top must be a positive integer, not {top!r}.")
        if not isinstance(threshold, int | float | np.number) or math.isnan(threshold):
            raise InputError(f"threshold must be a number, not {threshold!r}.")
        self._model, self._reader = model, reader
        names = None if labels is None else as_labels(labels)
        self.describer = Describer(plan_of(model), names, top, threshold)
        self.paths = find_files(source, reader.suffixes)
        has_times = isinstance(reader, sounds.SoundReader)
        self.columns = "path", *["start"] * has_times, *self.describer.columns
        """Those before the model's other outputs, and the error."""

    def rows(self, progress: bool | None = None) -> Iterator[Row]:
        state, stream = None, None
        with progress_bar(len(self.paths), " files", progress) as bar:
            for batch in self._batches():
                if stream != batch[0].file and plan_of(self._model).is_streaming:
                    state, stream = self._model.init_state(), batch[0].file
                results, state = self._results(batch, state)
                for (file, content), outputs in zip(batch, results, strict=True):
                    yield from self._described(self.paths[file], content, outputs)
                bar.update(batch[-1].file + 1 - bar.n)

    def _described(self, path: str, content: Any, outputs: Any) -> Iterable[Row]:
        if isinstance(outputs, InputError):
            return [{"path": path, "error": str(outputs)}]
        first = {"path": path} | ({} if content.start is None else {"start": content.start})
        return (first | row for row in self.describer.rows(outputs, content))

    def _results(self, batch: Sequence[_Item], state: Any) -> tuple[list[Any], Any]:
        """Each item's outputs or error, and the state after them."""
        samples = [content.values for _, content in batch if isinstance(content, Sample)]
        results: Iterator[Any] = iter(())
        try:
            if samples:
                if state is None:
                    outputs = self._model.predict(np.stack(samples), progress=False)
                else:
                    outputs, state = self._model.scan(state, np.stack(samples))
                columns = list(
                    map(np.asarray, outputs if isinstance(outputs, tuple) else [outputs])
                )
                results = ([x[n, ...] for x in columns] for n in range(len(samples)))
        except InputError as error:
            if None not in self._model.inputs[0].shape[1:]:
                raise
            results = itertools.repeat(error)  # The model cannot take these files' own size.
        return [next(results) if isinstance(x, Sample) else x for _, x in batch], state

    def _batches(self) -> Iterator[list[_Item]]:
        """The samples of each have one shape, and for a streaming model one file."""
        batch, kind, is_streaming = list[_Item](), None, plan_of(self._model).is_streaming
        for item in self._items():
            if isinstance(item.content, Sample):
                values = item.content.values
                own = values.shape, item.file * is_streaming
                is_full = len(batch) >= min(_BATCH_SAMPLES, _BATCH_BYTES // max(values.nbytes, 1))
                if batch and (is_full or own != kind):
                    yield batch
                    batch = []
                kind = own
            batch.append(item)
        yield from [batch] * bool(batch)

    def _items(self) -> Iterator[_Item]:
        """Threads decode the first part of each of the next files. A long one's rest follows."""
        parts = (self._reader.samples(Path(path)) for path in self.paths)
        ahead: deque[tuple[Iterator[list[Sample]], Future[list[Sample]]]] = deque()
        try:
            for file in range(len(self.paths)):
                for rest in itertools.islice(parts, self._reader.look_ahead - len(ahead)):
                    ahead.append((rest, threads.submit("decode", threads.core_count(), next, rest)))
                rest, first = ahead.popleft()
                try:
                    for part in itertools.chain([first.result()], rest):
                        yield from (_Item(file, sample) for sample in part)
                except InputError as error:
                    yield _Item(file, InputError(str(error)))  # Its traceback would hold the file.
        finally:
            for _, job in ahead:
                job.cancel()
