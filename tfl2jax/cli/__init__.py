"""The tfl2jax command. It exits with 1 on a mismatch, and with 2 on an error."""

import argparse
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from tfl2jax import Error, __version__
from tfl2jax.cli import commands


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tfl2jax", description="Runs TFLite and Circle models in JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    choices = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        function: Callable[..., object], *, takes_inputs: bool = False
    ) -> Callable[..., object]:
        own = choices.add_parser(
            function.__name__, help=function.__doc__, description=function.__doc__
        )
        own.set_defaults(function=function)
        add = own.add_argument
        add("model", type=Path)
        if takes_inputs:
            add(
                "inputs",
                nargs="*",
                type=Path,
                help="a .npy file for each input, one .npz file, or images",
            )
            add(
                "--mean", type=float, help="images become (pixels - mean) / std; by default, as the"
            )
            add("--std", type=float, help="model's metadata says, or else its whole input range")
        add("--backends", help="a preference list, such as GpuAcc,CpuAcc")
        add("--options", help="key=value,...")
        if function is not commands.inspect:
            add("--signature", help="the entry point")
            add("--outputs", nargs="+", metavar="TENSOR", help="tensors to return, by key or index")
            add("--arithmetic", default="reference", help="reference, xnnpack, micro, float, ...")
            add("--float-io", action="store_true", help="take and return real values")
        return add

    command(commands.inspect)("--json", action="store_true")
    add = command(commands.run, takes_inputs=True)
    add("-o", "--output", type=Path, help="a .npy or .npz file to write")
    add("--labels", type=Path, help="a text file with a label on each line")
    add("--top", type=int, default=5, help="how many labels to show")
    add = command(commands.check, takes_inputs=True)
    add("--expected", nargs="+", type=Path, help="recorded outputs, in place of a runtime")
    add("--against", help="another arithmetic, in place of a runtime")
    command(commands.bench, takes_inputs=True)(
        "--seconds", type=float, default=1.0, help="for each figure"
    )
    add = command(commands.export)
    add("-o", "--output", type=Path, required=True, help="for StableHLO text, end it in .mlir")
    add("--platforms", nargs="+", default=["cpu", "cuda"], choices=["cpu", "cuda", "rocm", "tpu"])
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            return int(options.function(options) or 0)
    except BrokenPipeError:  # As after `| head`.
        return 141
    except (Error, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
