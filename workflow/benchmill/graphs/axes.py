"""The dynamic axes of a graph in the cache. The graph records a size for each but the batch."""

import json
from collections.abc import Mapping, Sequence

import onnx

BATCH, SEQUENCE = "batch_size", "sequence_length"
_SIZES = "benchmill.dims"


def as_metadata(sizes: Mapping[str, int]) -> dict[str, str]:
    """Return the graph's metadata that records these sizes of its axes."""
    return {_SIZES: json.dumps(sizes)}


def input_shapes(
    model: onnx.ModelProto, batch: int, like: Sequence[Sequence[int]] | None = None
) -> dict[str, list[int]]:
    """Return the shape of each input at a batch size.

    `like` has the inputs' shapes at any batch size, and replaces the sizes that the graph records.
    """
    recorded = json.loads(next((x.value for x in model.metadata_props if x.key == _SIZES), "{}"))
    shapes: dict[str, list[int]] = {}
    for number, value in enumerate(model.graph.input):
        shape = shapes[value.name] = []
        for index, axis in enumerate(value.type.tensor_type.shape.dim):
            if axis.dim_param in recorded:
                shape.append(like[number][index] if like else recorded[axis.dim_param])
            else:
                shape.append(axis.dim_value if axis.dim_value > 0 else batch)
    return shapes
