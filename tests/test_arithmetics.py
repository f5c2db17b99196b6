"""Other runtimes' integers, and the differentiable form."""

import re

import jax
import numpy as np
import pytest
from building import Net, file_of, quantized_net
from checking import CORPUS, assert_agree, assert_equal, needs_shared
from generators import GENERATORS, Draw, is_exact, is_modelled, seeds

import tfl2jax
from tfl2jax.testing import OracleError, samples
from tfl2jax.testing.parity import as_tuple

RUNTIMES = ["xnnpack", "optimized", "micro"]


@pytest.fixture
def runtime(request):
    if request.param == "micro":
        pytest.importorskip("tflite_micro")
    return request.param


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("runtime", "key"),
    [(runtime, key) for runtime in RUNTIMES for key in GENERATORS if is_modelled(runtime, key)],
    indirect=["runtime"],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_op_equals_its_runtime(runtime, key, oracle):
    op, kind, _ = key
    compared = 0
    for seed in seeds(key):
        case = GENERATORS[key](Draw(seed, op, kind))
        file = case.file(op, [y.shape for y in oracle.run(case.file(op), case.calls[:1])[0]])
        try:
            model = tfl2jax.load(file, arithmetic=runtime)
            expected = oracle.run(file, case.calls, runtime=runtime, keep_state=True)
        except (tfl2jax.UnsupportedError, OracleError):
            continue
        state, compared = model.init_state(), compared + 1
        for inputs, theirs in zip(case.calls, expected, strict=True):
            ours, state = model.step(state, *inputs)
            assert_agree(
                tuple(map(np.ravel, as_tuple(ours))),
                list(map(np.ravel, theirs)),
                exact=is_exact(key),
            )
    if not compared:
        pytest.skip("these cases are refused, by name or by the runtime")


@pytest.mark.parametrize("runtime", RUNTIMES, indirect=True)
def test_a_small_model_equals_its_runtime_and_not_the_reference(runtime, oracle):
    file = file_of(quantized_net())
    other, reference = (tfl2jax.load(file, arithmetic=name) for name in (runtime, "reference"))
    (x,) = samples.seeded(other.inputs, 2000)
    expected = np.concatenate(
        [y for (y,) in oracle.run(file, x[:, None], runtime=runtime, keep_state=True)]
    )
    assert_equal(other.predict(x), expected)
    assert not np.array_equal(reference.predict(x), expected)


@needs_shared
@pytest.mark.parametrize(
    "golden", sorted(CORPUS.glob("inputs/seanet_*_golden_*")), ids=lambda path: path.stem
)
def test_micro_reproduces_its_published_outputs(golden, oracle):
    name = golden.name.partition("_golden")[0]
    file = (CORPUS / "ops" / f"tflm_{name}_int16.tflite").read_bytes()
    model = tfl2jax.load(file, arithmetic="micro")

    def read(path, spec):
        return np.array(re.findall(r"-?\d+", path.read_text()), spec.dtype).reshape(spec.shape)

    inputs = list(map(read, sorted(golden.parent.glob(f"{name}_input*")), model.inputs))
    expected = read(golden, model.outputs[0])
    if name == "seanet_leaky_relu11":  # TFLite Micro itself no longer gives these.
        pytest.importorskip("tflite_micro")
        ((expected,),) = oracle.run(file, [inputs], runtime="micro")
    assert_equal(model(*inputs), expected)


def test_what_a_runtime_lacks_is_refused_by_name():
    with pytest.raises(tfl2jax.UnsupportedError, match=r"CONV_2D.*'micro' arithmetic.*uint8"):
        tfl2jax.load(file_of(quantized_net(type="uint8")), arithmetic="micro")


def test_the_float_form_of_a_dense_layer():
    net = Net()
    x = net.input("int8", (1, 2), q=(0.5, 3))
    w = net.constant([[2, 4], [-6, 8]], "int8", q=([0.25, 0.5], 0, 0), name="w")
    bias = net.constant([8, 4], "int32", q=([0.125, 0.25], 0, 0))
    net.returning(net.add("FULLY_CONNECTED", x, w, bias, q=(1.0, 0)))
    model = tfl2jax.load(file_of(net), arithmetic="float")
    assert model.params["w"].tolist() == [[0.5, 1], [-3, 4]]
    assert model([[0.125, 1]]).tolist() == [[2.0625, 4.625]]
    assert jax.grad(lambda x: model(x).sum())(np.float32([[1, 1]])).tolist() == [[-2.5, 5]]
