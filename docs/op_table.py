"""Writes the table at the end of operators.md from the registry: python docs/op_table.py"""

from pathlib import Path

from tfl2jax.ir import DTYPES
from tfl2jax.ops import RULES
from tfl2jax.ops.signatures import expanded

HEADING = "| Op | Plain | Quantized | Hybrid weights |\n|---|---|---|---|\n"


def main_slot(rule):
    """The operand that carries an op's data, as opposed to its weights, sizes and indices."""
    data = [slot for slot in rule.inputs if slot.role not in ("static", "bias")]
    data = [slot for slot in data if slot.kinds != {"resource"}] or data
    preferred = [slot for slot in data if slot.variable] + [s for s in data if not s.channel_axis]
    return next(iter([*preferred, *data, *rule.outputs]), None)


def spelled(types):
    words = []
    for group, word in (("any", "any"), ("float", "floats"), ("integer", "integers")):
        if expanded(group) <= types:
            words, types = [*words, word], types - expanded(group)
    return ", ".join(words + [name for name in (*DTYPES, "string", "resource") if name in types])


def line(op):
    plain, quantized, weights = set(), set(), set()
    for rule in RULES[op]:
        if slot := main_slot(rule):
            plain |= slot.kinds
            quantized |= {kind[1:] for kind in slot.kinds if kind.startswith("q")}
            quantized |= slot.kinds & {"int8", "uint8", "int16"} if rule.raw else set()
            if (
                rule.outputs
                and "float32" in rule.outputs[0].kinds
                and not slot.kinds & expanded("q")
            ):
                kinds = (kind for other in rule.inputs for kind in other.kinds)
                weights |= {kind[1:] for kind in kinds if kind[0] in "qb" and kind not in DTYPES}
    return f"| {' | '.join([op, *map(spelled, (plain, quantized, weights))])} |\n"


def table():
    ops = sorted(set(RULES) - {"CUSTOM"}, key=lambda op: (op.startswith("CUSTOM"), op))
    return HEADING + "".join(map(line, ops))


if __name__ == "__main__":
    page = Path(__file__).with_name("operators.md")
    page.write_text(page.read_text().partition(HEADING)[0] + table())
