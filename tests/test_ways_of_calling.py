"""Every way of calling a corpus model gives the results of its single calls.

Each way compiles a program of its own, so by default one small model stands for each kind. With
WHOLE_CORPUS=1 in the environment, all of them run.
"""

import jax
import numpy as np
import pytest
from checking import CORPUS, IS_WHOLE, assert_agree, needs_shared

import tfl2jax
from tfl2jax.interpreter import Interpreter, OpResolverType
from tfl2jax.testing import samples

pytestmark = [needs_shared, pytest.mark.exhaustive]

SAMPLES = 3
"""An odd number, so that no split of them is even."""

RESOLVERS = {"reference": OpResolverType.BUILTIN_REF, "xnnpack": OpResolverType.AUTO}

ONE_OF_EACH_KIND = {
    "arm_ds_cnn_small_int16x8": "16-bit activations",
    "dtln_stage1_hybrid": "several inputs and outputs",
    "keyword_scrambled_svdf_int8": "state in variable tensors",
    "lyra_quantizer_two_signatures": "signatures",
    "mediapipe_hand_recrop_f32": "float convolutions",
    "microwakeword_v2_vad_int8_streaming": "state in resource variables",
    "mlperf_kws_hybrid": "scales that are computed for each sample",
    "mlperf_resnet8_int8": "int8 with branches",
    "mnist_lstm_int8": "a sequence op",
    "mobilenet_v1_0.25_128_uint8": "uint8",
    "movie_review_text_f32": "indices for inputs",
}


def cases():
    for path in sorted(CORPUS.glob("models/*")):
        is_chosen = path.stem in ONE_OF_EACH_KIND or IS_WHOLE
        marks = pytest.mark.skipif(not is_chosen, reason="it runs with WHOLE_CORPUS=1")
        described = tfl2jax.inspect(path)
        if described.unsupported:
            continue
        for signature in described.signatures if len(described.signatures) > 1 else [None]:
            name = f"{path.stem}-{signature}" if signature else path.stem
            yield pytest.param(path, signature, "reference", id=name, marks=marks)
            # Between these, stock LiteRT rounds a value by its place, which a batch can move.
            if {"int8", "uint8"} <= {spec.dtype.name for spec in described.tensors.values()}:
                yield pytest.param(path, signature, "xnnpack", id=f"{name}-xnnpack", marks=marks)


def arrays(outputs):
    return tuple(map(np.asarray, outputs if isinstance(outputs, tuple) else [outputs]))


def is_integer_graph(model):
    edges = {spec.key for spec in (*model.inputs, *model.outputs)}
    return all(spec.dtype.kind != "f" or key in edges for key, spec in model.tensors.items())


def is_streaming(model, inputs):
    try:
        model(*inputs)
    except tfl2jax.InputError as error:
        if "keeps state" not in str(error):
            raise
        return True
    return False


def by_steps(model, calls):
    state = model.init_state()
    for inputs in calls:
        outputs, state = model.step(state, *inputs)
        yield arrays(outputs)


def by_interpreter(path, signature, arithmetic, calls):
    interpreter = Interpreter(str(path), experimental_op_resolver_type=RESOLVERS[arithmetic])
    for inputs in calls:
        if signature:
            yield by_signature_runner(interpreter, path, signature, inputs)
            continue
        interpreter.allocate_tensors()
        for details, x in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], x)
        interpreter.invoke()
        yield tuple(
            interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()
        )


def by_signature_runner(interpreter, path, signature, inputs):
    model = tfl2jax.load(path, signature=signature)
    entry = tfl2jax.inspect(path).signatures[signature]
    names = {spec.key: name for name, spec in (*entry.inputs.items(), *entry.outputs.items())}
    named = {names[spec.key]: x for spec, x in zip(model.inputs, inputs, strict=True)}
    results = interpreter.get_signature_runner(signature)(**named)
    return tuple(results[names[spec.key]] for spec in model.outputs)


def assert_same(way, results, expected, exact):
    """Each holds a tuple of outputs for each sample."""
    for sample, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        print(way, "on sample", sample)  # Shown if the test fails.
        # Some ways drop a leading axis of 1.
        assert_agree(tuple(map(np.squeeze, ours)), list(map(np.squeeze, theirs)), exact=exact)


def unstacked(outputs):
    return zip(*arrays(outputs), strict=True)


@pytest.mark.parametrize(("path", "signature", "arithmetic"), list(cases()))
def test_all_ways_agree(path, signature, arithmetic):
    model = tfl2jax.load(path, signature=signature, arithmetic=arithmetic)
    stacks = samples.seeded(model.inputs, SAMPLES)
    calls = [[stack[sample, ...] for stack in stacks] for sample in range(SAMPLES)]
    exact, start = is_integer_graph(model), model.init_state()

    steps = list(by_steps(model, calls))
    assert_same("scan", unstacked(model.scan(start, *stacks)[0]), steps, exact)
    # It comes second, since only it returns int64 as such.
    assert_same("Interpreter", steps, by_interpreter(path, signature, arithmetic, calls), exact)

    # Each of these calls starts from the first state.
    singles = [arrays(model.step(start, *inputs)[0]) for inputs in calls]
    if is_streaming(model, calls[0]):
        mapped = jax.jit(jax.vmap(lambda *inputs: model.step(start, *inputs)[0]))
        assert_same("jit(vmap(step))", unstacked(mapped(*stacks)), singles, exact)
        return
    assert_same("a call", (arrays(model(*inputs)) for inputs in calls), singles, exact)
    assert_same("predict", unstacked(model.predict(*stacks, progress=False)), singles, exact)
    assert_same("jit(vmap)", unstacked(jax.jit(jax.vmap(model))(*stacks)), singles, exact)
    if all(spec.shape[:1] in ((1,), (None,)) for spec in model.inputs):
        batches = [stack[:, 0] for stack in stacks]
        assert_same("a batch", unstacked(model(*batches)), singles, exact)
