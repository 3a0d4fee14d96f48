"""Count a module's FLOPs: a multiply-add is two, and only matmuls and convolutions count."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

# The side of the largest output tile that cuDNN and TensorRT use: F(4x4, 3x3).
_WINOGRAD_TILE = 4


@contextmanager
def _unfused() -> Iterator[None]:
    """The counter cannot see into the CPU's fused LSTM and attention, and would miss them."""
    fast_attention, mkldnn = (
        torch.backends.mha.get_fastpath_enabled(),
        torch.backends.mkldnn.enabled,
    )
    torch.backends.mha.set_fastpath_enabled(False)
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_attention)
        torch.backends.mkldnn.enabled = mkldnn


class Count(NamedTuple):
    flops: int
    convolution_flops: int
    min_flops: float
    """What is left of `flops` under Winograd's convolution, and with causal attention halved."""
    attention_layers: int
    uncounted: str = ""
    """An operator whose FLOPs are not known, so that the total is not either."""


class _Observer(TorchDispatchMode):
    """Notes attention, as a softmax between two batched matmuls, and the work that can be saved."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_layers, self.avoidable = 0, 0.0
        self._scores = self._weights = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name in ("bmm", "baddbmm"):
            left = args[name == "baddbmm"]
            if left.numel() == self._weights:
                self.attention_layers += 1
                passes = 3 if left.requires_grad else 1  # A backward pass will save twice as much.
                self.avoidable += passes * 2 * left.numel() * result.shape[-1]
            self._scores, self._weights = result.numel(), 0
        elif name.endswith("softmax") and result.numel() == self._scores:
            self._weights = self._scores
        elif name == "convolution":
            image, weight, _, stride, _, _, transposed = args[:7]
            flops = 2 * (image if transposed else result).numel() * weight[0].numel()
            self.avoidable += flops * (1 - winograd_share(weight.shape[2:], stride))
        elif name == "convolution_backward":
            flops = _convolution_backward(*(x.shape for x in args[:3]), *args[3:])
            self.avoidable += flops * (1 - winograd_share(args[2].shape[2:], args[4]))
        return result


def _convolution_backward(
    output: torch.Size, image: torch.Size, weight: torch.Size, *options: Any, **_: Any
) -> int:
    """Each gradient costs a forward pass. Torch's own formula ignores `groups` for the weight's."""
    transposed, wanted = options[4], options[7]
    return 2 * math.prod(image if transposed else output) * math.prod(weight[1:]) * sum(wanted[:2])


def winograd_share(kernel: Sequence[int], stride: Sequence[int]) -> float:
    """Return the share of a convolution's multiplications that Winograd's algorithm still makes."""
    taps = [-(-size // step) for size, step in zip(kernel, cycle(stride))]
    return math.prod((_WINOGRAD_TILE + count - 1) / (_WINOGRAD_TILE * count) for count in taps)


def count_flops(run: Callable[[], object]) -> Count:
    formulas = {torch.ops.aten.convolution_backward: _convolution_backward}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with _unfused(), _Observer() as observer, counter:
        run()
    by_operation = counter.get_flop_counts().get("Global", {})
    convolutions = sum(count for name, count in by_operation.items() if "conv" in str(name))
    total = counter.get_total_flops()
    return Count(total, convolutions, total - observer.avoidable, observer.attention_layers)


def is_linear(layer: torch.nn.Module) -> bool:
    """A Linear, or the transposed one that GPT-2 has under the name Conv1D."""
    transposed = type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")
    return transposed or isinstance(layer, torch.nn.Linear)


@contextmanager
def linear_flops(module: torch.nn.Module) -> Iterator[list[int]]:
    """Collect the FLOPs of each call of a linear layer."""
    counts: list[int] = []

    def note(layer: Any, inputs: tuple[object, ...]) -> None:
        # By the input, since a subclass may return anything.
        width = layer.out_features if isinstance(layer, torch.nn.Linear) else layer.nf
        if inputs and isinstance(inputs[0], torch.Tensor):
            counts.append(2 * inputs[0].numel() * width)

    with ExitStack() as hooks:
        for layer in filter(is_linear, module.modules()):
            hooks.enter_context(layer.register_forward_pre_hook(note))
        yield counts
