"""The quantized ops against digests of LiteRT's answers, for machines that cannot install it.

After a change to a generator, record them again: python tests/test_stored_answers.py
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from generators import GENERATORS, Draw, is_exact

import tfl2jax
from tfl2jax.testing.oracle import Oracle
from tfl2jax.testing.parity import as_tuple

STORE = Path(__file__).with_name("stored_answers.json")
OPS = """ADD AVERAGE_POOL_2D BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D DIV FULLY_CONNECTED HARD_SWISH
L2_NORMALIZATION LEAKY_RELU LOG_SOFTMAX LSTM MEAN MUL PRELU QUANTIZE RESIZE_BILINEAR SOFTMAX SUB SUM
SVDF TRANSPOSE_CONV""".split()
KEYS = {"-".join(key): key for key in GENERATORS if key[0] in OPS and is_exact(key)}


def case_for(name):
    op, kind, _ = key = KEYS[name]
    case = GENERATORS[key](Draw(0, op, kind))
    return case.file(op), case.calls


def digest(results):
    arrays = (x for outputs in results for x in outputs)
    content = b"".join(f"{x.shape}{x.dtype}".encode() + np.asarray(x).tobytes() for x in arrays)
    return hashlib.sha256(content).hexdigest()[:16]


@pytest.mark.parametrize("name", KEYS)
def test_op_gives_the_stored_answer(name):
    file, calls = case_for(name)
    model = tfl2jax.load(file)
    state, results = model.init_state(), []
    for inputs in calls:
        outputs, state = model.step(state, *inputs)
        results.append(as_tuple(outputs))
    assert digest(results) == json.loads(STORE.read_text())[name]


if __name__ == "__main__":
    with Oracle() as oracle:
        answers = {name: digest(oracle.run(*case_for(name), keep_state=True)) for name in KEYS}
    STORE.write_text(json.dumps(answers, indent=1, sort_keys=True) + "\n")
