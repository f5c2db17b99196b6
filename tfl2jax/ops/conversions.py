"""Changes of type and of quantization."""

from tfl2jax.arrays import Array
from tfl2jax.ops.registry import op
from tfl2jax.quant import Encoding, Output, Quantized


@op("QUANTIZE", "float32 -> q8@*")
def quantize(x: Array, *, out: Encoding) -> Array:
    return out.quantize(x, saturate=False)


@op("QUANTIZE", "q8 -> q8")
def requantize(x: Quantized, *, to: Output) -> Array:
    if x.scale == to.encoding.scale:
        return to.encoding.codes(x.steps)
    return to.codes(x.steps, x.scale, x.limit)


@op("DEQUANTIZE", "q8@* -> float32")
def dequantize(x: Quantized) -> Array:
    return x.real


@op("DEQUANTIZE", "float16 -> float32")
@op("CAST", "float16|float32 -> float32", ignores="in_data_type out_data_type")
def cast(x: Array, *, out: Encoding) -> Array:
    return x.astype(out.dtype)
