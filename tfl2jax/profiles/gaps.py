"""Puts into words why an arithmetic takes some nodes of an op, but not a given one."""

from tfl2jax.ir import Graph, Node
from tfl2jax.ops.signatures import expanded
from tfl2jax.profiles.profile import Profile, scheme_of


def _by_op_and_scheme(*rows: tuple[str, str, str]) -> dict[tuple[str, str], str]:
    return {
        (op, scheme): text
        for ops, schemes, text in rows
        for op in ops.split()
        for scheme in expanded(schemes)
    }


_GAPS = {
    "micro": _by_op_and_scheme(
        ("FULLY_CONNECTED", "q", "its weights are sparse"),
        ("MUL", "q", "its output has another type than its operands"),
        ("SOFTMAX", "qint8", "its operand is not int8"),
        ("DEQUANTIZE", "q", "it has a scale for each channel"),
        ("TRANSPOSE_CONV", "qint16", "its bias is int32"),
        ("RELU6", "q", "its output has another scale or zero point than its operand"),
        ("SPACE_TO_BATCH_ND", "qint8", "its zero point is not 0"),
        (
            "UNIDIRECTIONAL_SEQUENCE_LSTM",
            "qint8",
            "it has peepholes, a projection, layer norms or no input gate",
        ),
    ),
}


def gap_in(profile: Profile, graph: Graph, node: Node) -> str:
    """A clause that says what is missing, for a node that only a reference rule computes."""
    inputs, outputs = graph.tensors_of(node)
    scheme = scheme_of(inputs, outputs[0]) or ""
    covered = {kind for variant in profile.variants_of(node.op) for kind in variant.schemes}
    if not covered:
        return "nor for any other quantized types"
    if scheme not in covered:
        return f"but only for {', '.join(sorted(map(_spelled, covered)))}"
    condition = _GAPS.get(profile.name, {}).get((node.op, scheme))
    return f"where {condition}" if condition else "with these operands and options"


def _spelled(scheme: str) -> str:
    if scheme == "hybrid":
        return "floats with quantized weights"
    return {"q": "quantized {}", "b": "{} in blocks"}[scheme[0]].format(scheme[1:])
