"""The inputs of a model that is one file: ONNX, an exported program or TorchScript. No torch."""

import zipfile
from dataclasses import replace
from pathlib import Path

from benchmill.models.pt2_header import read_pt2_header
from benchmill.models.signature import Input, Layout, Signature
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelSpec

_EXAMPLE = "{shape: [batch, 3, 224, 224]}"


def layout_of(spec: ModelSpec) -> Layout:
    return signature_of(spec).layout(spec.dims)


def signature_of(spec: ModelSpec) -> Signature:
    path = Path(str(spec.path))
    if spec.family == "pt2":
        signature = read_pt2_header(path)
    else:
        signature = (_onnx if spec.family == "onnx" else _torchscript)(path, spec)
    if not any(item.axes for item in signature.inputs):
        raise TargetError(f"{path} has no input with a shape")
    return signature


def _onnx(path: Path, spec: ModelSpec) -> Signature:
    from benchmill.models.onnx_header import read_header  # onnx is slow to import.

    header = read_header(path)
    inputs = (
        replace(item, axes=_given_shape(spec, item.name)) if item.name in header.shapeless else item
        for item in header.inputs
    )
    return replace(header, inputs=tuple(inputs))


def _torchscript(path: Path, spec: ModelSpec) -> Signature:
    if not is_torchscript(path):
        raise TargetError(
            f"{path} is not a file of torch.jit.save; a file of torch.export.save goes under "
            "`pt2`, and a state_dict under `weights`, beside a factory"
        )
    if not spec.inputs:
        raise TargetError(
            f"{path.name} is TorchScript, which does not record its inputs; describe each one, as "
            f"in `inputs: {{x: {_EXAMPLE}}}`"
        )
    return Signature(
        tuple(
            Input(name, item.dtype, _given_shape(spec, name)) for name, item in spec.inputs.items()
        )
    )


def is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _given_shape(spec: ModelSpec, name: str) -> tuple[int | str, ...]:
    shape = spec.inputs[name].shape if name in spec.inputs else None
    if shape is None:
        raise TargetError(
            f"{Path(str(spec.path)).name} does not give the shape of {name!r}; set it, as in "
            f"`inputs: {{{name}: {_EXAMPLE}}}`"
        )
    return shape
