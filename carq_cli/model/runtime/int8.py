"""The trunk quantized to int8, and translated from the torch module to run on ONNX Runtime.

`onnxruntime.quantization` gives a trunk that is no faster, and whose scores differ 20% more from
float32's. It also needs images and five seconds per checkpoint, so its 24 MB output would have to
be distributed. This needs only the ranges in the checkpoint, and half a second.
"""

from collections.abc import Iterable
from functools import cache, lru_cache, partial
from threading import Lock

import numpy as np
import torch
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from torch import Tensor, fx, nn
from torch.nn import functional as F

from carq_cli.model.meta_device import use_meta_device
from carq_cli.model.resnet import ConvNorm
from carq_cli.model.runtime.onnx_session import create_session
from carq_cli.model.trunk import Trunk

CHANNEL_ALIGNMENT = 4


class _Tracer(fx.Tracer):
    """Traces each `ConvNorm` as one operation."""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """Return whether `module` is traced as one node: a `ConvNorm` or a standard leaf."""
        return isinstance(module, ConvNorm) or super().is_leaf_module(module, name)


@cache
def find_max_quantized_weight() -> int:
    """Return 127 if ONNX Runtime convolves 8-bit weights exactly on this CPU, or else 63.

    Without VNNI, x86 kernels sum pairs of 8-bit products in 16 bits, which 8-bit weights overflow.
    """
    return 127 if all(is_convolution_exact(127, kernel_size) for kernel_size in (1, 3)) else 63


def is_convolution_exact(weight: int, kernel_size: int) -> bool:
    """Return whether a `QLinearConv` with every weight `weight` is exact for the largest input."""
    channel_count, expected = 64, 200
    shape = channel_count, channel_count, kernel_size, kernel_size
    constants = {
        "unit_scale": np.float32(1),
        "zero_point": np.uint8(0),
        "weight": np.full(shape, weight, np.int8),
        "weight_zero_point": np.int8(0),
        "output_scale": np.float32(255 * weight * channel_count * kernel_size**2 / expected),
    }
    inputs = ["x", "unit_scale", "zero_point", "weight", "unit_scale", "weight_zero_point"]
    node = helper.make_node("QLinearConv", [*inputs, "output_scale", "zero_point"], ["y"])
    images = np.full((1, channel_count, 8, 8), 255, np.uint8)
    model = _serialize_graph(
        [node],
        helper.make_tensor_value_info("x", TensorProto.UINT8, images.shape),
        [helper.make_tensor_value_info("y", TensorProto.UINT8, None)],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()],
    )
    [output] = create_session(model, 1).run(None, {"x": images})
    return bool((output == expected).all())


def _quantize_weights(module: nn.Module) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Quantize the weights of the convolution `module`.

    Returns the integer weights, the scale of each output channel, the bias, and the rounding error
    summed over the kernel [out_channels, in_channels].
    """
    assert isinstance(module, ConvNorm | nn.Conv2d)
    weight, bias = module.fold_batch_norm() if isinstance(module, ConvNorm) else module.parameters()
    # One buffer is reused, because allocating takes longer than this arithmetic.
    buffer = weight.abs()
    scale = (buffer.amax((1, 2, 3), keepdim=True) / find_max_quantized_weight()).clamp(min=1e-6)
    integers = torch.div(weight, scale, out=buffer).round_().char()
    error = torch.sub(weight, buffer.mul_(scale), out=buffer).flatten(2)
    return integers, scale.flatten(), bias, error.sum(2) if error.shape[2] > 1 else error[..., 0]


@torch.no_grad()
def calibrate_trunk(trunk: Trunk, images: Iterable[Tensor]) -> None:
    """Set `trunk.ranges` and `trunk.means` from normalized `images`, each [1, 3, H, W]."""
    ranges: list[Tensor] = []
    means: list[Tensor] = []

    class Observer(fx.Interpreter):
        def run_node(self, node: fx.Node) -> object:
            """Run `node`, recording its output range and, for a convolution, its input means."""
            if node.op == "call_module" and node.target != "resnet.pool":
                means.append(self.env[node.all_input_nodes[0]].mean((0, 2, 3)))
            x = super().run_node(node)
            if node.op != "output":
                ranges.append(torch.stack([x.min().clamp(max=0), x.max()]))
            return x

    observer = Observer(trunk, graph=_Tracer().trace(trunk))
    image_count = sum(observer.run(image) is not None for image in images)
    # Narrower ranges lower the accuracy, because the largest activations are on objects.
    low, high = torch.stack(ranges).view(image_count, -1, 2).unbind(2)
    trunk.ranges = torch.stack([low.quantile(0.25, 0), high.quantile(0.75, 0)], 1)
    trunk.means = torch.cat(means).view(image_count, -1).mean(0)


@torch.no_grad()
def _build_onnx_model(trunk: Trunk) -> bytes:
    """Serialize `trunk` as an int8 ONNX model from [B, CHANNEL_ALIGNMENT, H, W] to maps
    [B, h, w, c]."""
    nodes: list[NodeProto] = []
    constants: list[TensorProto] = []

    def add_constant(value: object, dtype: type) -> str:
        """Append `value` as `dtype` to the graph's initializers, and return its name."""
        constants.append(numpy_helper.from_array(np.asarray(value, dtype), f"c{len(constants)}"))
        return constants[-1].name

    def add_node(op: str, inputs: list[str], **attributes: object) -> str:
        """Append an ONNX `op` node with `inputs` and `attributes`, and return its output name."""
        nodes.append(helper.make_node(op, inputs, [f"n{len(nodes)}"], **attributes))  # type: ignore[arg-type]
        return nodes[-1].output[0]

    # A tracer has reference cycles, which would keep the real trunk's weights in memory.
    with use_meta_device():
        *operations, output = _Tracer().trace(Trunk()).nodes
    ranges, means = dict(zip(operations, trunk.ranges.tolist(), strict=True)), trunk.means
    # For each node, the names of its integer tensor, scale and zero point.
    values: dict[fx.Node, list[str]] = {}
    scales: dict[fx.Node, float] = {}
    for node in operations:
        sources = node.all_input_nodes
        inputs = [name for source in sources for name in values[source]]
        # Clipping at a zero point of 0 is a ReLU, so a sum uses the range of the ReLU after it.
        low, high = ranges[node.next if node.target == "add_" else node]
        scale = scales[node] = (high - low) / 255
        quantization = [
            add_constant(scale, np.float32),
            add_constant(round(-low / scale), np.uint8),
        ]
        if node.op == "placeholder":
            values[node] = [add_node("QuantizeLinear", ["images", *quantization]), *quantization]
        elif node.target == "add_":
            values[node] = [
                add_node("QLinearAdd", inputs + quantization, domain="com.microsoft"),
                *quantization,
            ]
        elif node.target == "relu_":
            values[node] = inputs
        elif isinstance(module := trunk.get_submodule(str(node.target)), nn.MaxPool2d):
            pooled = add_node(
                "MaxPool", inputs[:1], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4
            )
            values[node], scales[node] = [pooled, *inputs[1:]], scales[sources[0]]
        else:
            weight, weight_scale, bias, error = _quantize_weights(module)
            # Rounding the weights shifts each output's mean by a known amount.
            bias, means = bias + error @ means[: error.shape[1]], means[error.shape[1] :]
            conv = module.conv if isinstance(module, ConvNorm) else module
            assert isinstance(conv, nn.Conv2d)
            # The runtime's fast kernels need a multiple of four channels, and the image has three.
            weight = F.pad(weight, (0, 0, 0, 0, 0, -weight.shape[1] % CHANNEL_ALIGNMENT))
            inputs += [add_constant(weight, np.int8), add_constant(weight_scale, np.float32)]
            inputs += [add_constant(0, np.int8), *quantization]
            inputs += [add_constant((bias / weight_scale / scales[sources[0]]).round(), np.int32)]
            convolved = add_node("QLinearConv", inputs, strides=conv.stride, pads=conv.padding * 2)
            values[node] = [convolved, *quantization]

    maps = []
    for node in output.all_input_nodes:
        # The runtime convolves channels-last, so requesting that order cancels a transpose.
        integers = add_node("Transpose", values[node][:1], perm=[0, 2, 3, 1])
        name = add_node("DequantizeLinear", [integers, *values[node][1:]])
        maps.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    images = helper.make_tensor_value_info(
        "images", TensorProto.FLOAT, ["B", CHANNEL_ALIGNMENT, "H", "W"]
    )
    return _serialize_graph(nodes, images, maps, constants)


def _serialize_graph(
    nodes: list[NodeProto],
    images: ValueInfoProto,
    outputs: list[ValueInfoProto],
    constants: list[TensorProto],
) -> bytes:
    """Return the ONNX model whose `nodes` compute `outputs` from `images` and `constants`."""
    graph = helper.make_graph(nodes, "trunk", [images], outputs)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    model.graph.initializer.extend(constants)  # `make_model` would copy the weights again.
    return model.SerializeToString()


class Int8Trunk(nn.Module):
    """A thread-safe replacement for a calibrated `Trunk` on a CPU."""

    memory_format = torch.contiguous_format

    def __init__(self, trunk: Trunk) -> None:
        super().__init__()
        self.session = lru_cache(1)(partial(create_session, _build_onnx_model(trunk)))
        self.lock = Lock()

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the maps of `Trunk.forward` for normalized `images` [B, 3, H, W]."""
        with self.lock:  # A session's thread count is fixed, so a new count needs a new session.
            session = self.session(torch.get_num_threads())
        padded = torch.cat([images, images[:, :1]], 1).contiguous()
        maps = session.run(None, {"images": padded.numpy()})
        return [torch.from_numpy(x).permute(0, 3, 1, 2) for x in maps]
