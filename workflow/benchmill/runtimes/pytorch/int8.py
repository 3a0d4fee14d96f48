"""int8 and fp8 in PyTorch, through torchao. The result is fast only once it is compiled."""

import copy
import importlib
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from benchmill.machine import host
from benchmill.machine.device import Device
from benchmill.models import store
from benchmill.models.flops import is_linear
from benchmill.models.layers import matching
from benchmill.models.reference import calibration_batches
from benchmill.models.tensors import Tensors
from benchmill.results.files import atomic
from benchmill.results.samples import Findings
from benchmill.runtimes import torch_modes
from benchmill.runtimes.session import Request
from benchmill.runtimes.shares import require_share, share_of

# Below this share of convolutions, dynamic scales for the linear layers are the better recipe.
_WORTH_PT2E = 0.1
# The fewest rows that CUDA's matmul takes, and what its widths must be multiples of.
_CUBLAS_SIZES = {"int8": (17, 8), "fp8": (1, 16)}
# A row of zeros would get a scale of 0 in fp8, and turn into NaN.
_MIN_ROW_LIMIT = 1e-12


def float_precision(device: Device) -> str:
    """Return the precision of all that is not quantized: 16 bits on a GPU, as in TensorRT."""
    if device.place.type == "cpu":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def is_static(request: Request) -> bool:
    """Tell whether it is calibrated. Inductor has int8 convolutions for x86 CPUs only."""
    share = request.facts.convolution_flops / (request.facts.flops or math.inf)
    return _on_x86(request) and share >= _WORTH_PT2E


def quantized(request: Request, inputs: Tensors) -> torch.nn.Module:
    facts, static = request.facts, is_static(request)
    flops = facts.linear_flops + (facts.convolution_flops if static else 0)
    layers = "linear layers and convolutions" if _on_x86(request) else "linear layers"
    require_share(request.settings.precision, flops / (facts.flops or math.inf), layers)
    return _static(request, inputs) if static else _dynamic(request, inputs)


def static_pair(request: Request) -> tuple[torch.fx.GraphModule, torch.fx.GraphModule]:
    """Return the calibrated program before and after it is quantized. They share their names."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    observed = _calibrated(request, request.inputs)
    return copy.deepcopy(observed), convert_pt2e(observed)


def inspect(events: Sequence[Any], request: Request) -> Findings:
    """Count the FLOPs of the 8-bit kernels among the profiler's events of one call."""
    counted = [(event.name, _kernel_flops(event)) for event in events]
    metrics = share_of(sum(flops for _, flops in counted), request)
    precision = request.settings.precision
    require_share(precision, metrics[f"{precision}_share"], "the kernels that the compiler chose")
    kernels = Counter(name for name, flops in counted if flops)
    return Findings(metrics=metrics, evidence={f"{precision}_kernels": dict(kernels)})


def _on_x86(request: Request) -> bool:
    return request.device.place.type == "cpu" and "avx2" in host.cpu_features()


def _float_layers(request: Request, module: torch.nn.Module) -> set[str]:
    return matching(request.settings.float_layers, [name for name, _ in module.named_modules()])


def _float_module(request: Request) -> torch.nn.Module:
    settings = request.settings
    module = store.load_module(request.job.model, settings.batch_size)
    precision = float_precision(request.device)
    return torch_modes.place_module(module, precision, settings.memory_format, request.device)


def _dynamic(request: Request, inputs: Tensors) -> torch.nn.Module:
    from torchao.quantization import quantize_
    from torchao.quantization.quant_api import _is_linear

    module, precision = _float_module(request), request.settings.precision
    for parent in list(module.modules()):
        for name, layer in parent.named_children():
            if is_linear(layer) and not isinstance(layer, torch.nn.Linear):
                setattr(parent, name, _as_linear(layer))
    # Under max-autotune, a Triton kernel that the profiler cannot count could replace ATen's.
    torch._inductor.config.max_autotune_gemm_backends = "ATEN"
    config, kept = _config(precision), _float_layers(request, module)
    if request.device.place.type == "cpu":
        fitting = {layer for layer in module.modules() if _is_linear(layer)}
    else:
        fitting = fit_for_cublas(module, inputs, precision)
    for layer in fitting if precision == "fp8" else ():
        weight: Any = layer.weight.data
        weight[~weight.any(dim=1)] = _MIN_ROW_LIMIT
    quantize_(module, config, filter_fn=lambda layer, name: layer in fitting and name not in kept)
    return module


def _config(precision: str) -> Any:
    """torchao's own inductor settings would turn TF32 on for the layers that stay in fp32."""
    from torchao import quantization
    from torchao.quantization.quantize_.common import KernelPreference

    if precision == "int8":
        return quantization.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    return quantization.Float8DynamicActivationFloat8WeightConfig(
        granularity=quantization.PerRow(),
        activation_value_lb=_MIN_ROW_LIMIT,
        kernel_preference=KernelPreference.TORCH,  # Else it depends on what is installed.
        set_inductor_config=False,
    )


@torch.no_grad()
def fit_for_cublas(
    module: torch.nn.Module, inputs: Tensors, precision: str = "int8"
) -> set[torch.nn.Module]:
    """Return the linear layers whose sizes CUDA's matmul takes in this precision."""
    min_rows, multiple = _CUBLAS_SIZES[precision]
    rows: dict[Any, float] = {}

    def note(layer: Any, arguments: Tensors) -> None:
        count = arguments[0].numel() // layer.in_features if arguments else 0
        rows[layer] = min(rows.get(layer, math.inf), count)

    layers = [layer for layer in module.modules() if isinstance(layer, torch.nn.Linear)]
    hooks = [layer.register_forward_pre_hook(note) for layer in layers]
    module(*inputs)
    for hook in hooks:
        hook.remove()
    return {
        layer
        for layer, count in rows.items()
        if count >= min_rows and layer.in_features % multiple == layer.out_features % multiple == 0
    }


def _as_linear(transposed: Any) -> torch.nn.Linear:
    inputs, outputs = transposed.weight.shape
    linear = torch.nn.Linear(inputs, outputs, device="meta")
    linear.weight = torch.nn.Parameter(transposed.weight.detach().T.contiguous())
    linear.bias = transposed.bias
    return linear


@torch.no_grad()
def _static(request: Request, inputs: Tensors) -> torch.nn.Module:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    # Importing the quantizer is what teaches inductor its int8 patterns.
    importlib.import_module("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
    # Those patterns need constant weights. Passed to torch.compile, the option comes too late.
    torch._inductor.config.freezing = True
    saved = request.job.scratch / "int8.pt2"
    if not saved.exists():
        converted = convert_pt2e(_calibrated(request, inputs))
        with atomic(saved) as partial, partial.open("wb") as file:
            torch.export.save(torch.export.export(converted, inputs), file)
    return torch.export.load(saved).module()


@torch.no_grad()
def _calibrated(request: Request, inputs: Tensors) -> torch.fx.GraphModule:
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    job, module = request.job, _float_module(request)
    config = x86.get_default_x86_inductor_quantization_config(
        reduce_range=host.cpu_int8_saturates()
    )
    quantizer = x86.X86InductorQuantizer().set_global(config)
    for name in _float_layers(request, module):
        quantizer.set_module_name_qconfig(name, None)
    # The quantizer finds its patterns by module, which only a strict export records.
    observed = prepare_pt2e(torch.export.export(module, inputs, strict=True).module(), quantizer)
    for batch in calibration_batches(job.model, request.settings.batch_size, job.dataset):
        observed(*batch)
    return observed


def _kernel_flops(event: Any) -> int:
    shapes = event.input_shapes
    if event.name in ("aten::_int_mm", "aten::_scaled_mm", "aten::_scaled_mm_v2"):
        return 2 * math.prod(shapes[0]) * shapes[1][1]
    if event.name == "onednn::qlinear_pointwise":
        return 2 * math.prod(shapes[0][:-1]) * math.prod(shapes[3])
    if event.name.startswith("onednn::qconv") and event.name.endswith("pointwise"):
        (batch, _, *sides), weight = shapes[0], shapes[3]
        stride, padding, dilation = [v for v in event.concrete_inputs if isinstance(v, list)][:3]
        layout = zip(sides, weight[2:], stride, padding, dilation, strict=False)
        positions = math.prod((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in layout)
        return 2 * batch * positions * math.prod(weight)
    return 0
