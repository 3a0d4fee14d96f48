"""What a file of `torch.export.save` says about its inputs, read without torch."""

import io
import json
import re
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any

from benchmill.models.pickles import code_in_checkpoint
from benchmill.models.signature import Input, Signature
from benchmill.results.status import TargetError

# torch._export.serde.schema.ScalarType
_TYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32",
    8: "float64", 12: "bool", 13: "bfloat16",
}  # fmt: skip
_KEEP_VALUES = {
    "_to_copy", "clone", "contiguous", "expand", "flatten", "reshape", "select", "slice",
    "squeeze", "to", "transpose", "unsqueeze", "view",
}  # fmt: skip
_TRAINING_SWITCHES = ("train", "training")


def read_pt2_header(path: Path) -> Signature:
    return _read_header(path, path.stat().st_mtime_ns)


@lru_cache
def _read_header(path: Path, _modified: int) -> Signature:
    try:
        with zipfile.ZipFile(path) as archive:
            (name,) = (x for x in archive.namelist() if re.search(r"models/[^/]+\.json$", x))
            module = json.loads(archive.read(name))["graph_module"]
            _require_no_code(path, archive)
        return _signature(path, module["graph"], module["signature"]["input_specs"])
    except (zipfile.BadZipFile, ValueError, KeyError) as error:
        raise TargetError(
            f"{path} does not hold one program that torch.export.save of PyTorch 2.8 or later "
            "wrote; a TorchScript file goes under `torchscript`, and a state_dict under `weights`"
        ) from error


def _require_no_code(path: Path, archive: zipfile.ZipFile) -> None:
    """Refuse a compiled library, and a pickle that builds more than tensors."""
    names = archive.namelist()
    found = [name for name in names if re.search(r"/data/(aotinductor/|constants/opaque)", name)]
    pickled = [name for name in names if re.search(r"/data/.*\.pt$", name)]
    for name in (name for name in names if re.search(r"/data/.*_config\.json$", name)):
        for item in json.loads(archive.read(name)).get("config", {}).values():
            if item["use_pickle"]:
                pickled.append(f"{name.rpartition('/')[0]}/{item['path_name']}")
                found += [item["path_name"]] if item["path_name"].startswith("opaque") else []
    for name in pickled:
        found += code_in_checkpoint(io.BytesIO(archive.read(name)))
    if found:
        raise TargetError(
            f"loading {path.name} would run code from {found[0]}; export a program that holds only "
            "tensors, or load it yourself in a `factory`"
        )


def _signature(path: Path, graph: dict[str, Any], specs: list[dict[str, Any]]) -> Signature:
    values = graph["tensor_values"]
    rows: dict[str, Any] = {}
    origin: dict[str | None, str] = {}
    for node in graph["nodes"]:
        operator = node["target"].removeprefix("torch.ops.aten.").partition(".")[0]
        arguments = {item["name"]: item["arg"] for item in node["inputs"]}
        if _is_training(arguments):
            raise TargetError(
                f"{path.name} was exported in training mode, so its {operator} would train; call "
                "model.eval() before torch.export.export"
            )
        tensors = list(filter(None, map(_tensor_name, arguments.values())))
        if operator in ("embedding", "embedding_bag"):
            table, ids = tensors[0], origin.get(tensors[1], tensors[1])
            count = values[table]["sizes"][0].get("as_int")
            rows[ids] = min(count, rows.get(ids, count)) if count else None
        elif operator in _KEEP_VALUES and tensors:
            origin[_tensor_name(node["outputs"][0])] = origin.get(tensors[0], tensors[0])
    inputs = []
    examples: dict[str, Any] = {}
    for spec in specs:
        if "user_input" in spec and (name := _tensor_name(spec["user_input"]["arg"])):
            axes = [_axis(size) for size in values[name]["sizes"]]
            examples |= {axis: hint for axis, hint in axes if isinstance(axis, str)}
            dtype = _TYPES.get(values[name]["dtype"], "another type")
            if dtype in ("float16", "bfloat16", "another type"):
                raise TargetError(
                    f"the input {name!r} of {path.name} is of {dtype}; give the program in fp32, "
                    "and choose other types with `precision`"
                )
            inputs.append(Input(name, dtype, tuple(axis for axis, _ in axes), rows.get(name)))
    return Signature(tuple(inputs), examples)


def _is_training(arguments: dict[str, Any]) -> bool:
    switched_on = any(arguments.get(key, {}).get("as_bool") for key in _TRAINING_SWITCHES)
    rate = arguments.get("p") or arguments.get("dropout") or {}
    return switched_on and rate.get("as_float") != 0


def _tensor_name(argument: dict[str, Any]) -> str | None:
    return argument.get("as_tensor", {}).get("name")


def _axis(size: dict[str, Any]) -> tuple[int | str, int]:
    """Return a size or the name of a dynamic axis, and its size in the program's example."""
    if "as_int" in size:
        return size["as_int"], size["as_int"]
    expression = size["as_expr"]
    symbol = re.fullmatch(r"Symbol\('(\w+)'[^()]*\)", expression["expr_str"])
    return symbol[1] if symbol else expression["expr_str"], expression["hint"]["as_int"]
