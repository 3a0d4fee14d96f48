"""Build and run a tiny engine, to show that TensorRT works on this machine."""

import tempfile

import torch

from benchmill.runtimes.tensorrt.library import load_library
from benchmill.runtimes.trial import INPUT_SHAPE, OUTPUT_SHAPE, trial_graph


def convolve(device: str) -> torch.Tensor:
    x, y = torch.ones(INPUT_SHAPE, device=device), torch.zeros(OUTPUT_SHAPE, device=device)
    library = load_library()
    builder, network, parser = library.new_network()
    config = library.need(builder.create_builder_config(), "create a builder config")
    with tempfile.NamedTemporaryFile(suffix=".onnx", buffering=0) as file:
        file.write(trial_graph())
        library.need(parser.parse_from_file(file.name), "read a graph")
        built = library.need(builder.build_serialized_network(network, config), "build an engine")
    runtime = library.start(library.trt.Runtime)
    engine = library.need(runtime.deserialize_cuda_engine(bytes(built)), "load an engine")
    context = library.need(engine.create_execution_context(), "make a context")
    library.need(context.set_input_shape("x", tuple(x.shape)), "size its input")
    for name, tensor in (("x", x), ("y", y)):
        library.need(context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
    # Stream 0 is also torch's default stream, so the copy to the host waits for the engine.
    library.need(context.execute_async_v3(0), "run an engine")
    return y.cpu()
