"""The LiteRT set-ups that tfl2jax is timed against. Each takes and returns NumPy arrays."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType


class Looped:
    """One interpreter in a loop over `[samples, *shape]` arrays, `batch` samples a call."""

    def __init__(
        self, path, arrays, *, threads=None, batch=1, resolver=OpResolverType.AUTO, kind=Interpreter
    ):
        self.batch = batch
        self.interpreter = interpreter = kind(
            str(path), num_threads=threads, experimental_op_resolver_type=resolver
        )
        self.inputs = [detail["index"] for detail in interpreter.get_input_details()]
        self.outputs = [detail["index"] for detail in interpreter.get_output_details()]
        self.shapes = [x.shape[1:] if batch == 1 else (batch, *x.shape[2:]) for x in arrays]
        for detail, shape in zip(interpreter.get_input_details(), self.shapes, strict=True):
            if tuple(detail["shape"]) != shape:
                interpreter.resize_tensor_input(detail["index"], shape)
        interpreter.allocate_tensors()

    def call(self, *inputs):
        for index, x in zip(self.inputs, inputs, strict=True):
            self.interpreter.set_tensor(index, x)
        self.interpreter.invoke()
        return [self.interpreter.get_tensor(index) for index in self.outputs]

    def __call__(self, arrays):
        grouped = [x.reshape(-1, *shape) for x, shape in zip(arrays, self.shapes, strict=True)]
        results = [self.call(*inputs) for inputs in zip(*grouped, strict=True)]
        return [np.stack(output) for output in zip(*results, strict=True)]


class Pooled:
    """A one-thread interpreter for each core, each with an equal share of the samples."""

    def __init__(self, path, arrays, *, cores, batch=1):
        self.members = [Looped(path, arrays, threads=1, batch=batch) for _ in range(cores)]

    def __call__(self, arrays):
        shares = zip(*(np.split(x, len(self.members)) for x in arrays), strict=True)
        with ThreadPoolExecutor(len(self.members)) as pool:
            results = list(pool.map(Looped.__call__, self.members, shares))
        return [np.concatenate(output) for output in zip(*results, strict=True)]


def tuned_candidates(path, arrays, cores, batch):
    """Each way to use all cores that works for this model, by name."""
    one = Looped(path, arrays)([x[:1] for x in arrays])
    candidates = {}
    for size in (1, batch) if all(x.shape[1:2] == (1,) for x in arrays) else (1,):
        makers = {
            f"{cores} threads": lambda size=size: Looped(path, arrays, threads=cores, batch=size),
            f"pool of {cores}": lambda size=size: Pooled(path, arrays, cores=cores, batch=size),
        }
        for name, make in makers.items():
            # A file may pin its batch: LiteRT then raises, or returns too few values.
            with contextlib.suppress(RuntimeError, ValueError):
                candidate, count = make(), cores * size
                results = candidate([x[:count] for x in arrays])
                if [x.size for x in results] == [x.size * count for x in one]:
                    candidates[f"{name}, batch {size}"] = candidate
    return candidates
