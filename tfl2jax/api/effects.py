"""What options do when a model is loaded. The rest act through its backend and its plan."""

import logging
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from tfl2jax import diagram
from tfl2jax.calling.batching import fits
from tfl2jax.errors import FormatError, OptionError, UnsupportedError
from tfl2jax.model.files import naming_file
from tfl2jax.model.plan import Plan
from tfl2jax.model.specs import format_shape
from tfl2jax.ops import find_rule
from tfl2jax.options import Options


def on_process(options: Options) -> None:
    """These settings belong to the whole process, so they only change when asked for."""
    if severity := options["logging-severity"]:
        _log_from(severity)
    if name := options["cached-network-filepath"]:
        if (folder := Path(name).expanduser()).is_file():
            raise OptionError(f"cached-network-filepath must be a folder, but {name!r} is a file.")
        compilation_cache.reset_cache()
        compilation_cache.set_cache_dir(str(folder))
        # JAX has no read-only cache, but it skips whatever compiles faster than this.
        least = 0.0 if options["save-cached-network"] else float("inf")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", least)
    elif options["save-cached-network"]:
        raise OptionError("save-cached-network needs a folder in cached-network-filepath.")


def _log_from(severity: str) -> None:
    logger = logging.getLogger("tfl2jax")
    logger.setLevel("DEBUG" if severity == "trace" else severity.upper())
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())


def on_plan(options: Options, plan: Plan) -> None:
    if name := options["serialize-to-dot"]:
        Path(name).expanduser().write_text(diagram.to_dot(plan.graph), "utf-8")
    with naming_file(plan.blueprint.name):
        if options["allow-expanded-dims"] or not options["infer-output-shape"]:
            _check_stored_shapes(plan, ignore_ones=options["allow-expanded-dims"])
        if options["disable-tflite-runtime-fallback"]:
            _refuse_host_ops(plan)


def _check_stored_shapes(plan: Plan, *, ignore_ones: bool) -> None:
    for index, computed in plan.inferred_shapes.items():
        tensor = plan.graph.tensors[index]
        stored, actual = tensor.declared_shape, computed
        if ignore_ones:
            stored, actual = (
                tuple(n for n in shape if n not in (1, None)) for shape in (stored, actual)
            )
        if not fits([-1 if size is None else size for size in actual], stored):
            raise FormatError(
                f"it stores the shape {format_shape(tensor.declared_shape)} for {tensor.name!r}, "
                f"but the graph computes {format_shape(computed)}. To go by the computed shapes, "
                "leave infer-output-shape on and allow-expanded-dims off."
            )


def _refuse_host_ops(plan: Plan) -> None:
    for graph in (plan.graph, *plan.module.reachable(plan.graph.nodes)):
        for node in graph.nodes:
            if (rule := find_rule(graph, node)) and rule.with_role(node, "data"):
                raise UnsupportedError(
                    f"{graph.locate(node)} runs on the host, which "
                    "disable-tflite-runtime-fallback forbids."
                )
