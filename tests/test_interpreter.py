"""The same scripts, run with our Interpreter and with LiteRT's."""

import inspect
import pickle

import numpy as np
import pytest
from building import Net, dense_net, file_of, quantized_net
from checking import DIGITS
from generators import GENERATORS, Draw
from test_state import running_total

import tfl2jax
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


def started(module, file, resolver="BUILTIN_REF", **options):
    interpreter = module.Interpreter(
        model_content=file, experimental_op_resolver_type=module.OpResolverType[resolver], **options
    )
    interpreter.allocate_tensors()
    return interpreter


def outputs_for(interpreter, *inputs):
    """Resizes and invokes. The shapes in the details must be those of the results."""
    indices = [detail["index"] for detail in interpreter.get_input_details()]
    for index, x in zip(indices, inputs, strict=True):
        interpreter.resize_tensor_input(index, x.shape)
    interpreter.allocate_tensors()
    for index, x in zip(indices, inputs, strict=True):
        interpreter.set_tensor(index, x)
    interpreter.invoke()
    details = interpreter.get_output_details()
    results = [interpreter.get_tensor(detail["index"]) for detail in details]
    assert [x.shape for x in results] == [tuple(detail["shape"]) for detail in details]
    return results


def one_op(op, *shapes, constants=(), type="float32", result=(1, 4), **options):
    net = Net()
    inputs = [net.input(type, shape) for shape in shapes]
    operands = *inputs, *(net.constant(value, "int32") for value in constants)
    return file_of(net.returning(net.add(op, *operands, shape=result, **options)))


def svdf():
    key = next(key for key in GENERATORS if key[:2] == ("SVDF", "qint8"))
    case = GENERATORS[key](Draw(0, *key[:2]))
    return case.file("SVDF"), case.inputs[0]


NEGATION = one_op("NEG", (1, 4))
PINNED = one_op("RESHAPE", (1, 2, 2), constants=[[1, 4]])
ROWS = np.arange(12, dtype=np.float32).reshape(3, 4)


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
    for x in codes(200, 1, 6, 6, 3):
        yield outputs_for(interpreter, x), interpreter.get_tensor(3), interpreter.get_tensor(5)


@same_in_both
def test_state_is_carried_and_reset(module):
    for file, x in ((running_total(), np.float32([2])), svdf()):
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


@pytest.mark.parametrize("name", ["Interpreter", "InterpreterWithCustomOps", "SignatureRunner"])
def test_every_public_member_takes_the_same_arguments(name):
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(p.name, getattr(p.default, "name", p.default)) for p in found]

    own, other = getattr(tfl2jax, name), getattr(theirs, name)
    for member, function in inspect.getmembers(other):
        if member == "__init__" or not member.startswith("_"):
            found = getattr(own, member)
            assert isinstance(found, property) or parameters(found) == parameters(function)


def resized(module, file, shape, **options):
    interpreter = started(module, file)
    interpreter.resize_tensor_input(0, shape, **options)
    interpreter.allocate_tensors()


def gather_outside(module):
    net = Net()
    y = net.add("GATHER", net.input("float32", (4,)), net.input("int32", (1,)), shape=(1,))
    outputs_for(started(module, file_of(net.returning(y))), ROWS[0], np.int32([4]))


SLIPS = {
    "no model": (ValueError, lambda m: m.Interpreter(model_content=b"")),
    "missing": (ValueError, lambda m: m.Interpreter(DIGITS.with_name("missing"))),
    "folder": (ValueError, lambda m: m.Interpreter(DIGITS.parent)),
    "cut short": (ValueError, lambda m: m.Interpreter(model_content=NEGATION[:100])),
    "no threads": (ValueError, lambda m: m.Interpreter(DIGITS, num_threads=0)),
    "threads as text": (ValueError, lambda m: m.Interpreter(DIGITS, num_threads="2")),
    "resolver": (ValueError, lambda m: m.Interpreter(DIGITS, experimental_op_resolver_type=2)),
    "tensor": (ValueError, lambda m: started(m, NEGATION).get_tensor(-1)),
    "subgraph": (ValueError, lambda m: started(m, NEGATION).get_tensor(0, 1)),
    "subgraph's details": (ValueError, lambda m: started(m, NEGATION).get_tensor_details(-1)),
    "node": (ValueError, lambda m: started(m, NEGATION)._get_op_details(1)),
    "ragged": (ValueError, lambda m: started(m, NEGATION).set_tensor(0, [[1], [1, 2]])),
    "signature": (ValueError, lambda m: started(m, NEGATION).get_signature_runner()),
    "shape of shapes": (ValueError, lambda m: resized(m, NEGATION, [[1, 4]])),
    "resized tensor": (RuntimeError, lambda m: started(m, NEGATION).resize_tensor_input(7, [1])),
    "negative size": (RuntimeError, lambda m: resized(m, NEGATION, [-1, 4])),
    "strict size": (RuntimeError, lambda m: resized(m, NEGATION, [2, 4], strict=True)),
    "strict rank": (RuntimeError, lambda m: resized(m, NEGATION, [1, 4, 1], strict=True)),
    "pinned size": (RuntimeError, lambda m: resized(m, PINNED, [1, 3, 2])),
    "pinned size of a batch": (RuntimeError, lambda m: resized(m, PINNED, [2, 3, 2])),
    "index out of range": (RuntimeError, gather_outside),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_an_error_is_both_litert_s_and_ours(slip):
    builtin, script = SLIPS[slip]
    with pytest.raises(builtin):
        script(theirs)
    with pytest.raises(builtin) as raised:
        script(ours)
    assert isinstance(raised.value, FileNotFoundError if slip == "missing" else tfl2jax.Error)
    from_a_worker = pickle.loads(pickle.dumps(raised.value))
    assert (type(from_a_worker), str(from_a_worker)) == (raised.type, str(raised.value))


def test_native_code_is_refused_as_if_it_were_missing():
    for builtin in (OSError, ValueError, tfl2jax.OptionError):
        with pytest.raises(builtin, match="no delegates"):
            tfl2jax.load_delegate("libedgetpu.so.1")
    with pytest.raises(ValueError, match="no delegates"):
        ours.Interpreter(DIGITS, experimental_delegates=[object()])
    with pytest.raises(ValueError, match="custom_ops="):
        ours.InterpreterWithCustomOps(["register"], model_path=DIGITS)


@same_in_both
def test_a_file_with_an_unknown_op_is_described_but_not_allocated(module):
    interpreter = module.Interpreter(model_content=one_op("CUSTOM:edgetpu-custom-op", (1, 4)))
    yield interpreter.get_tensor_details(), interpreter._get_ops_details()
    with pytest.raises(RuntimeError, match="edgetpu-custom-op"):
        interpreter.allocate_tensors()


@same_in_both
def test_details_of_every_kind_of_tensor(module):
    net = Net().returning(0)
    net.input("float32", (None, 2), q=(0.5, 3))
    for type in (*ir.DTYPES, "string", "resource"):
        net.tensor(type, (4,))
    nibbles = net.constant([1, -2, 7, -8], "int4", q=(0.5, 0))
    net.constant(codes(2, 3), q=([1, 2, 3], 0, 1))
    rows = ir.SparseLevel(0, np.int32([0, 1, 2]), np.int32([1, 0]))
    levels = ir.SparseLevel(2), rows, ir.SparseLevel(2)
    sparsity = ir.Sparsity((0, 1, 2), (1,), levels)
    sparse = net.tensor("float32", (2, 4), data=ROWS[0], sparsity=sparsity)
    for compress in (False, True):
        interpreter = module.Interpreter(
            model_content=file_of(net), experimental_compress_quantization_zero_points=compress
        )
        yield interpreter.get_tensor_details()
    yield [(x := interpreter.get_tensor(i), x.dtype) for i in (nibbles, sparse)], x.shape


@same_in_both
def test_signatures_in_several_subgraphs(module):
    first, second = dense_net(ROWS, [1, 2, 3]), Net()
    b, a = (second.input("float32", (4,)) for _ in "ba")
    gap = second.add("SUB", b, a, shape=(4,))
    total = second.add("SUM", gap, second.constant([0], "int32"))
    signatures = (
        ir.Signature("z", 0, {"x": 0}, {"y": 3}),
        ir.Signature("a", 1, {"b": b, "a": a}, {"total": total, "gap": gap}),
    )
    file = file_of(first, second.returning(total, gap), signatures=signatures)
    interpreter = started(module, file)
    runner = module.SignatureRunner(interpreter, "a")
    results = runner(b=ROWS[2], a=ROWS[0])
    yield [(name, x, type(x).__name__) for name, x in results.items()]
    yield list(runner.get_input_details().items()), list(runner.get_output_details().items())
    yield list(interpreter.get_signature_list().items()), interpreter._get_full_signature_list()
    yield interpreter.num_subgraphs(), interpreter.get_tensor_details(subgraph_index=1)[:5]
    yield interpreter.get_tensor(gap, subgraph_index=1), interpreter._get_ops_details()


@same_in_both
def test_outputs_and_variables_can_be_written(module):
    interpreter = started(module, NEGATION)
    (kept,) = outputs_for(interpreter, ROWS[:1])
    interpreter.tensor(1)()[0, 0] = 9
    yield kept, interpreter.get_tensor(1)
    interpreter.set_tensor(1, ROWS[1:2])
    yield interpreter.get_tensor(1), outputs_for(interpreter, ROWS[2:])
    file, x = svdf()
    interpreter = started(module, file)
    memory = interpreter._get_op_details(0)["inputs"][4]
    for _ in range(2):
        yield outputs_for(interpreter, x), (before := interpreter.get_tensor(memory))
        interpreter.set_tensor(memory, -before)
        yield outputs_for(interpreter, x), interpreter.get_tensor(memory)
        interpreter.tensor(memory)()[...] = 50


@same_in_both
def test_a_resized_input_makes_one_call_if_the_graph_can_take_it(module):
    for batch in (1, None):
        yield outputs_for(started(module, one_op("CUMSUM", (batch, 4), constants=[0])), ROWS)
        flattening = one_op("RESHAPE", (batch, 4), constants=[[1, -1]])
        yield outputs_for(started(module, flattening), ROWS)
    for x in (ROWS[:0], ROWS[0], ROWS[..., None], ROWS[0, 0]):
        yield outputs_for(started(module, NEGATION), x)


def test_a_batch_goes_through_a_fixed_reshape():
    net = Net()
    x, offset = net.input("float32", (1, 2, 2)), net.input("float32", (4,))
    flat = net.add("RESHAPE", x, net.constant([1, 4], "int32"), shape=(1, 4))
    y = net.add("ADD", flat, offset, shape=(1, 4))
    interpreter = started(ours, file_of(net.returning(y)))
    interpreter.resize_tensor_input(x, [3, 2, 2])
    assert interpreter.get_output_details()[0]["shape"].tolist() == [3, 4]
    for rows in (ROWS, ROWS[:1], ROWS[1:]):
        (actual,) = outputs_for(interpreter, rows.reshape(-1, 2, 2), ROWS[0])
        assert actual.tolist() == (rows + ROWS[0]).tolist()
        assert interpreter.get_tensor(flat).tolist() == rows.tolist()


def test_a_batch_goes_through_a_reshape_that_an_input_sets():
    net = Net()
    y = net.add("RESHAPE", net.input("float32", (1, 4)), net.input("int32", (2,)), shape=(2, 2))
    (actual,) = outputs_for(started(ours, file_of(net.returning(y))), ROWS, np.int32([2, 2]))
    assert actual.tolist() == ROWS.reshape(3, 2, 2).tolist()


def test_what_only_litert_s_arena_forbids_is_allowed():
    interpreter = ours.Interpreter(model_content=NEGATION)
    held = interpreter.tensor(0)()
    held[...] = ROWS[1]
    interpreter.invoke()
    assert interpreter.get_tensor(1).tolist() == (-ROWS[1:2]).tolist()
