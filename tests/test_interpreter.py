"""The same scripts, run with our Interpreter and with LiteRT's."""

import numpy as np
import pytest
from building import Net, file_of, quantized_net
from checking import DIGITS
from generators import GENERATORS, Draw
from test_state import running_total

from tfl2jax import interpreter as ours
from tfl2jax import ir

theirs = pytest.importorskip("ai_edge_litert.interpreter")


def same_in_both(script):
    """Turns a generator of observations into a test."""

    def test():
        np.testing.assert_equal(list(script(ours)), list(script(theirs)))

    return test


def codes(*shape):
    return np.random.default_rng(0).integers(-128, 128, shape, np.int8)


@same_in_both
def test_the_usual_script(module):
    interpreter = module.Interpreter(model_path=str(DIGITS), num_threads=1)
    interpreter.allocate_tensors()
    (image,), (scores,) = interpreter.get_input_details(), interpreter.get_output_details()
    yield image, scores, interpreter.get_signature_list()
    yield interpreter.get_tensor_details()[1], interpreter.get_tensor(1)
    for x in codes(20, 1, 8, 8, 1):
        interpreter.tensor(image["index"])()[:] = x
        interpreter.invoke()
        yield interpreter.get_tensor(scores["index"]), interpreter.tensor(scores["index"])().copy()


@same_in_both
def test_each_resolver_on_a_resized_input(module):
    for resolver in theirs.OpResolverType:
        interpreter = module.Interpreter(
            model_content=file_of(quantized_net()), experimental_op_resolver_type=resolver
        )
        interpreter.resize_tensor_input(0, [3000, 6, 6, 3])
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, codes(3000, 6, 6, 3))
        interpreter.invoke()
        (scores,) = interpreter.get_output_details()
        yield scores["shape"], interpreter.get_tensor(scores["index"])


@pytest.mark.filterwarnings("ignore:.*preserve_all_tensors")
@same_in_both
def test_inner_tensors(module):
    interpreter = module.Interpreter(
        model_content=file_of(quantized_net()), experimental_preserve_all_tensors=True
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, codes(1, 6, 6, 3))
    interpreter.invoke()
    yield interpreter.get_tensor(3)


@same_in_both
def test_state_is_carried_and_reset(module):
    svdf = next(
        GENERATORS[key](Draw(0, *key[:2])) for key in GENERATORS if key[:2] == ("SVDF", "qint8")
    )
    for file, x in ((running_total(), np.float32([2])), (svdf.file("SVDF"), svdf.inputs[0])):
        interpreter = module.Interpreter(model_content=file)
        interpreter.allocate_tensors()
        for call in range(4):
            if call == 2:
                interpreter.reset_all_variables()
            interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
            interpreter.invoke()
            yield interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


@same_in_both
def test_a_signature_runner_with_64_bits(module):
    net = Net()
    x = net.input("int64", (None,))
    names = ir.Signature("twice", 0, {"x": x}, {"y": (y := net.add("ADD", x, x, shape=(None,)))})
    interpreter = module.Interpreter(model_content=file_of(net.returning(y), signatures=(names,)))
    result = (runner := interpreter.get_signature_runner())(x=np.int64([2**40, 3]))
    yield result, result["y"].dtype, runner.get_input_details(), runner.get_output_details()


@pytest.mark.parametrize("module", [ours, theirs], ids=["ours", "theirs"])
def test_slips_are_value_errors(module):
    interpreter = module.Interpreter(str(DIGITS))
    interpreter.allocate_tensors()
    for wrong in (codes(1, 8, 8, 1).astype(np.float32), codes(2, 8, 8, 1)):
        with pytest.raises(ValueError, match=r"[Gg]ot"):
            interpreter.set_tensor(0, wrong)
