"""Builds the tests' model files, with the library's own writer."""

import numpy as np

from tfl2jax import formats, ir
from tfl2jax.formats.dialects import CIRCLE


class Net:
    """One subgraph. Tensors are their indices."""

    def __init__(self):
        self.tensors, self.nodes, self.inputs, self.outputs = [], [], [], []

    def tensor(self, type="float32", shape=(), q=None, name=None, data=None, **fields):
        """`None` in a shape is a free size; `q` is `(scale, zero_point[, axis])`."""
        self.tensors.append(
            ir.Tensor(
                name=f"t{len(self.tensors)}" if name is None else name,
                type=type,
                shape=tuple(1 if size is None else size for size in shape),
                free_axes=tuple(axis for axis, size in enumerate(shape) if size is None),
                data=data,
                quantization=q and ir.Quantization(*q),
                **fields,
            )
        )
        return len(self.tensors) - 1

    def input(self, *args, **kwargs):
        self.inputs.append(self.tensor(*args, **kwargs))
        return self.inputs[-1]

    def constant(self, value, type=None, **kwargs):
        data = np.asarray(value, type and ir.DTYPES[type])
        return self.tensor(data.dtype.name, data.shape, data=data, **kwargs)

    def node(self, op, inputs, outputs, **fields):
        place, options = CIRCLE.option_tables.get(op), fields.pop("options", {})
        options = {**CIRCLE.schema.defaults(place[1]), **options} if place else options
        self.nodes.append(ir.Node(op, tuple(inputs), tuple(outputs), options, **fields))

    def add(self, op, *inputs, type=None, shape=(), q=None, name=None, **options):
        """Appends a node with one output, which by default has the first operand's type."""
        result = self.tensor(type or self.tensors[inputs[0]].type, shape, q, name)
        self.node(op, inputs, [result], options=options)
        return result

    def returning(self, *outputs):
        self.outputs = list(outputs)
        return self

    def graph(self, index=0):
        parts = self.tensors, self.nodes, self.inputs, self.outputs
        return ir.Graph(*map(tuple, parts), index=index)


def file_of(*nets, **fields):
    graphs = tuple(net.graph(index) for index, net in enumerate(nets))
    return formats.write(ir.Module(graphs, **fields))


def dense_net(weights, bias, batch=1):
    """`x @ weights.T + bias`, in float32."""
    net = Net()
    x = net.input("float32", (batch, np.shape(weights)[1]), name="x")
    w, b = net.constant(weights, "float32", name="w"), net.constant(bias, "float32", name="b")
    return net.returning(net.add("FULLY_CONNECTED", x, w, b, shape=(batch, len(bias)), name="y"))


def quantized_net(seed=0, type="int8", batch=1):
    """A convolution and a dense layer, from [batch, 6, 6, 3] to [batch, 5]."""
    random, net, shift = np.random.default_rng(seed), Net(), 128 * (type == "uint8")

    def layer(name, shape, scale):
        codes = random.integers(-127, 128, shape) + shift
        weights = net.constant(codes, type, q=(0.01, shift), name=f"{name}/weights")
        sums = random.integers(-2000, 2000, shape[0])
        return weights, net.constant(sums, "int32", q=(scale * 0.01, 0), name=f"{name}/bias")

    x = net.input(type, (batch, 6, 6, 3), q=(1 / 128, shift - 3), name="image")
    x = net.add(
        "CONV_2D",
        *(x, *layer("conv", (4, 3, 3, 3), 1 / 128)),
        shape=(batch, 3, 3, 4),
        q=(0.03, shift - 128),
        name="features",
        stride_h=2,
        stride_w=2,
        fused_activation_function="RELU",
    )
    x = net.add(
        "RESHAPE",
        x,
        net.constant([-1, 36], "int32"),
        shape=(batch, 36),
        q=(0.03, shift - 128),
        name="flat",
    )
    dense = layer("dense", (5, 36), 0.03)
    return net.returning(
        net.add("FULLY_CONNECTED", x, *dense, shape=(batch, 5), q=(0.2, shift + 7), name="scores")
    )
