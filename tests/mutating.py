"""Damages model files, and checks that tfl2jax answers with a result or with an error of its own.

python tests/mutating.py FIRST_SEED COUNT CALL_EVERY      seeded mutations of bytes and of structure
python tests/mutating.py models|options -runs=COUNT       guided by coverage; needs atheris
"""

import collections
import contextlib
import functools
import math
import random
import sys
import warnings

import numpy as np
from building import Net, file_of, quantized_net
from checking import DIGITS
from generators import GENERATORS, Draw

import tfl2jax
from tfl2jax import ir
from tfl2jax.formats import flatbuffer
from tfl2jax.formats.dialects import dialect_of
from tfl2jax.testing import samples

NUMBERS = [0, 1, -1, 2, 3, -2, 7, 127, 255, 4096, 65536, 10**6, 2**31 - 1, -(2**31), 2**40]
FLOATS = [0.0, -1.0, 1e-45, 1e-20, 1e20, 3e38, math.inf, math.nan]
KEYS = list(GENERATORS)


def stateful_file():
    """Variables, an initializer, a signature and appended files, which no generator has."""
    main, setup = Net(), Net()
    for net in (main, setup):
        net.node("VAR_HANDLE", [], [net.tensor("resource")], options={"shared_name": "total"})
    setup.node("ASSIGN_VARIABLE", [0, setup.constant([1, 2], "float32")], [])
    main.node("CALL_ONCE", [], [], options={"init_subgraph_index": 1})
    old, x = main.add("READ_VARIABLE", 0, type="float32", shape=(2,)), main.input("float32", (2,))
    main.node("ASSIGN_VARIABLE", [0, new := main.add("ADD", old, x, shape=(2,))], [])
    noise = main.add("RANDOM_UNIFORM", main.constant([2], "int32"), type="float32")
    names = ir.Signature("add", 0, {"x": x}, {"total": new})
    files = {"labels.txt": b"a\nb"}
    return file_of(main.returning(new, noise), setup, signatures=(names,), associated_files=files)


@functools.cache
def whole_models():
    circle = file_of(quantized_net(type="uint8"), dialect="circle")
    return [DIGITS.read_bytes(), file_of(quantized_net(batch=None)), circle, stateful_file()]


def sound_file(choose):
    if choose.random() < 0.2:
        return choose.choice(whole_models())
    op, kind, _ = key = choose.choice(KEYS)
    return GENERATORS[key](Draw(choose.randrange(2**31), op, kind)).file(op)


def with_damaged_bytes(file, choose):
    data = bytearray(file)
    for _ in range(choose.choice([1, 1, 2, 8])):
        at, word = (
            choose.randrange(len(data)),
            (choose.choice(NUMBERS) % 2**32).to_bytes(4, "little"),
        )
        match choose.randrange(8):
            case 0:
                del data[at + 1 :]
            case 1 | 2 | 3:
                data[at // 4 * 4 : at // 4 * 4 + 4] = word
            case _:
                data[at] ^= 1 << choose.randrange(8)
    return bytes(data)


def fields_of(schema, name, table):
    """Each table in a decoded file, with each of its fields."""
    table.pop(flatbuffer.UNKNOWN_SLOTS, None)
    for field in schema.tables[name]:
        yield table, field
        if (value := table[field.name]) is None:
            continue
        if field.type in schema.unions:
            yield from fields_of(schema, *value)
        elif field.type in schema.tables:
            for inner in value if field.is_vector else [value]:
                yield from fields_of(schema, field.type, inner)


def other_value(schema, field, value, choose):
    def number(dtype):
        if dtype.kind == "f":
            return choose.choice(FLOATS)
        return np.array(choose.choice([*NUMBERS, *range(8)])).astype(dtype).item()

    if field.is_vector and field.scalar is not None:
        items = np.array([] if value is None else value, field.scalar)
        items = items.view(np.int32) if field.type == "u8" and items.size % 4 == 0 else items
        if items.size and choose.random() < 0.75:
            items[choose.randrange(items.size)] = number(items.dtype)
        else:
            items = np.resize(items, max(items.size + choose.choice([-2, -1, 1, 2]), 0))
        return items.view(field.scalar)
    if field.is_vector:
        return value and choose.choices(value, k=len(value) + choose.choice([-1, 0, 1]))
    if field.type in schema.enums:
        return choose.choice(list(schema.enums[field.type].values()))
    if field.name == "builtin_code":
        return choose.randrange(210)
    if field.scalar is not None:
        return number(field.scalar)
    return choose.choice([None, "", "t1", "{0}\0\n"]) if field.type == "str" else None


def with_damaged_structure(file, choose):
    """A well-formed flatbuffer that says something else."""
    schema = dialect_of(file).schema
    root = flatbuffer.decode(file, schema)
    places = list(fields_of(schema, "Model", root))
    weights = [
        1 if table[field.name] is None else 4 + 8 * field.is_vector for table, field in places
    ]
    for table, field in choose.choices(places, weights, k=choose.choice([1, 1, 2, 3])):
        table[field.name] = other_value(schema, field, table[field.name], choose)
        if field.name == "builtin_code":
            table["deprecated_builtin_code"] = 0
    return flatbuffer.encode(root, schema)


def mutant(seed):
    choose = random.Random(seed)
    damage = with_damaged_structure if choose.random() < 0.7 else with_damaged_bytes
    return damage(sound_file(choose), choose)


def outcome(file, seed, *, calls):
    """How far the file gets. Any exception but tfl2jax's own comes through."""
    choose, reached = random.Random(seed), "refused"
    arithmetic = choose.choice(["reference"] * 6 + ["xnnpack", "micro", "float", "fake_quant"])
    with contextlib.suppress(tfl2jax.Error):
        if seed % 4 == 0:
            repr(tfl2jax.inspect(file))
    with contextlib.suppress(tfl2jax.Error):
        model = tfl2jax.load(file, arithmetic=arithmetic, float_io=choose.random() < 0.2)
        reached = "loaded"
        if calls and sum(math.prod(n or 8 for n in spec.shape) for spec in model.inputs) < 2**20:
            reached, inputs = "call refused", samples.seeded(model.inputs, 2)
            model._repr_html_()
            match choose.randrange(4) if inputs else 0:
                case 1:
                    model.predict(*inputs)
                case 2:
                    model.scan(model.init_state(), *inputs)
                case _:
                    outputs, _ = model.step(model.init_state(), *(x[0, ...] for x in inputs))
                    tfl2jax.testing.parity.as_tuple(outputs)
            reached = "ran"
    return reached


def parse_options(data):
    with contextlib.suppress(tfl2jax.OptionError), warnings.catch_warnings(action="ignore"):
        repr(tfl2jax.Options.parse(data[1:] if data[:1] < b"@" else data.decode(errors="replace")))


def guided(target, arguments):
    import atheris

    for name, module in list(sys.modules.items()):
        if name.startswith(("tfl2jax.formats", "tfl2jax.passes", "tfl2jax.options")):
            for owner in (module, *(x for x in vars(module).values() if isinstance(x, type))):
                for value in vars(owner).values():
                    if hasattr(value, "__code__") and value.__module__ == name:
                        atheris.instrument_func(value)

    def mutate(data, most, seed):
        if seed % 64 == 0 or len(data) < 4:
            keys = random.Random(seed).sample(list(tfl2jax.options.KEYS), 2)
            return mutant(seed)[:most] if target == "models" else "=1,".join([*keys, ""]).encode()
        return atheris.Mutate(data, most)

    run = functools.partial(outcome, seed=0, calls=False) if target == "models" else parse_options
    atheris.Setup([sys.argv[0], "-len_control=0", *arguments], run, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    if not sys.argv[1].isdecimal():
        guided(sys.argv[1], sys.argv[2:])
    first, count, call_every = map(int, sys.argv[1:])
    seeds = range(first, first + count)
    print(collections.Counter(outcome(mutant(n), n, calls=n % call_every == 0) for n in seeds))
