"""The tfl2jax command. It exits with 1 on a mismatch or an unread file, and with 2 on an error."""

import argparse
import contextlib
import io
import math
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from jax.errors import JaxRuntimeError

from tfl2jax import Error, InputError, __version__
from tfl2jax.cli import commands
from tfl2jax.cli.inputs import holds_values

_MOST_SECONDS = 24 * 60 * 60


def _number(kind: type[float], lowest: float, highest: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not lowest <= (value := kind(text)) <= highest:
            raise argparse.ArgumentTypeError(f"{text!r} is not from {lowest} to {highest}")
        return value

    return number


def _output(text: str) -> Path:
    return Path(os.path.expanduser(text))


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
                help="a .npy or dump for each input, a .npz, images, or for run sound and folders",
            )
            add("--mean", type=float, help="images become (pixels - mean) / std")
            add("--std", type=float, help="by default, each is as the model's metadata says")
        add("--member", help="one model of a bundle, as inspect lists them")
        add("--backends", help="a preference list, such as GpuAcc,CpuAcc")
        add("--options", help="key=value,...")
        if function is not commands.inspect:
            add("--signature", help="the entry point")
            add("--inputs", nargs="+", dest="first", metavar="TENSOR", help="tensors to start from")
            add("--outputs", nargs="+", metavar="TENSOR", help="tensors to return, by key or index")
            add("--arithmetic", default="reference", help="reference, xnnpack, micro, float, ...")
            add("--float-io", action="store_true", help="take and return real values")
        return add

    command(commands.inspect)("--json", action="store_true")
    add = command(commands.run, takes_inputs=True)
    add("-o", "--output", type=_output, help="a .npy, .npz, .csv or .jsonl file to write")
    add("--labels", type=Path, help="a text file with a label on each line")
    add("--top", type=_number(int, 0), help="how many labels or boxes for each sample")
    add(
        "--threshold", type=_number(float, -math.inf), default=0, help="the lowest score in a table"
    )
    add("--sample-rate", type=_number(float, 1), help="of the model's input, in hertz")
    add = command(commands.check, takes_inputs=True)
    add(
        "--expected",
        nargs="+",
        type=Path,
        help="a dump for each output, a folder of dumps, or TENSOR=FILE",
    )
    add("--against", help="another arithmetic or model file, in place of a runtime")
    add(
        "--atol",
        type=_number(float, 0),
        default=0,
        help="allowed for each value; in steps if quantized",
    )
    add(
        "--rtol",
        type=_number(float, 0),
        default=0,
        help="the same, as a share of the expected value",
    )
    add("--report", type=_output, help="an .html or .json file to write")
    command(commands.bench, takes_inputs=True)(
        "--seconds", type=_number(float, 0, _MOST_SECONDS), default=1.0, help="for each figure"
    )
    add = command(commands.export)
    add("-o", "--output", type=_output, required=True, help="for StableHLO text, end it in .mlir")
    add("--platforms", nargs="+", default=["cpu", "cuda"], choices=["cpu", "cuda", "rocm", "tpu"])
    return parser


def _refuse_unused_scaling(options: argparse.Namespace) -> None:
    is_asked_for = any(vars(options).get(name) is not None for name in ("mean", "std"))
    if is_asked_for and all(map(holds_values, options.inputs)):
        raise InputError("--mean and --std scale only images. An array is taken as it is.")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may lack the letters of a label.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _refuse_unused_scaling(options)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            status = int(options.function(options) or 0)
        print(end="", flush=True)
        return status
    except BrokenPipeError:  # As after `| head`. Python would try to flush again as it exits.
        with contextlib.suppress(BrokenPipeError):
            sys.stdout.close()
        return 141
    except (Error, OSError, MemoryError, JaxRuntimeError) as error:
        print(f"error: {str(error) or type(error).__name__}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
