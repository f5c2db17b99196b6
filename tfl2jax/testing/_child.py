"""The process in which a runtime runs, because it may abort. It imports nothing of tfl2jax."""

import os
import pickle
import platform
from typing import Any

import numpy as np

_RESOLVERS = {
    "reference": "BUILTIN_REF",
    "optimized": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "xnnpack": "AUTO",
}


def run_litert(
    runtime: str, model: bytes, calls: list[list[Any]], signature: str | None, keep_state: bool
) -> list[list[Any]]:
    if runtime.endswith("-arm") and platform.machine() not in ("aarch64", "arm64"):
        raise RuntimeError("it needs an Arm machine. Record the outputs there, and pass expected=.")

    from ai_edge_litert import interpreter as litert

    def start() -> Any:
        resolver = litert.OpResolverType[_RESOLVERS[runtime.removesuffix("-arm")]]
        return litert.Interpreter(model_content=model, experimental_op_resolver_type=resolver)

    interpreter, results = None, []
    for inputs in calls:
        interpreter = interpreter if keep_state and interpreter else start()
        if signature is not None:
            results.append(_call_signature(interpreter, signature, inputs[0]))
            continue
        details = interpreter.get_input_details()
        given = [(d, x) for d, x in zip(details, inputs, strict=True) if x is not None]
        for detail, x in given:
            if tuple(detail["shape"]) != x.shape:
                interpreter.resize_tensor_input(detail["index"], x.shape)
        interpreter.allocate_tensors()
        for detail, x in given:
            interpreter.set_tensor(detail["index"], x)
        interpreter.invoke()
        results.append([_read(interpreter, d) for d in interpreter.get_output_details()])
    return results


def _read(interpreter: Any, detail: dict[str, Any]) -> Any:
    if 0 in detail["shape"]:  # LiteRT refuses to hand out an empty tensor.
        return np.empty(detail["shape"], detail["dtype"])
    return interpreter.get_tensor(detail["index"])


def _call_signature(interpreter: Any, signature: str, inputs: dict[str, Any]) -> Any:
    return interpreter.get_signature_runner(signature)(**inputs)


def litert_version() -> list[str]:
    import ai_edge_litert

    return [ai_edge_litert.__version__]


def run_micro(model: bytes, calls: list[list[Any]], outputs: int, keep_state: bool) -> list[Any]:
    from tflite_micro.python.tflite_micro import runtime

    interpreter, results = None, []
    for inputs in calls:
        if not (keep_state and interpreter):
            interpreter = runtime.Interpreter.from_bytes(model, arena_size=2**27)
        for place, x in enumerate(inputs):
            interpreter.set_input(x, place)
        interpreter.invoke()
        results.append([interpreter.get_output(place) for place in range(outputs)])
    return results


def serve() -> None:
    # The runtimes print to both streams, so replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        function, arguments = pickle.load(requests)
        try:
            reply = True, globals()[function](*arguments)
        except Exception as error:
            reply = False, f"{type(error).__name__}: {error}"
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
