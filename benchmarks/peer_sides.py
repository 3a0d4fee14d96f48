"""One side of `benchmarks.peers`, in a process of its own. It imports nothing of benchmill.

python -m benchmarks.peer_sides SIDE MODEL FOLDER

Each line of its input is a command in JSON, and gets one line in reply.
"""

import json
import os
import runpy
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import poisson

_CALIBRATION_SAMPLES = 300  # NNCF's default.


class Side(NamedTuple):
    answer: Callable[[list[str]], np.ndarray]
    submit: Callable[[str], Future[Any]] | None = None


def package(model: str, folder: Path) -> Side:
    pipeline = runpy.run_path(str(folder / "predict.py"))["load_pipeline"]()
    return Side(lambda texts: next(iter(pipeline(texts).values())), pipeline.submit)


def fp32(model: str, folder: Path) -> Side:
    """sentence-transformers at its defaults, or transformers for a classifier."""
    import torch
    from transformers import AutoTokenizer

    if not _classifies(model):
        from sentence_transformers import SentenceTransformer

        return Side(SentenceTransformer(model, device="cpu").encode)
    module, tokenizer = _module(model), AutoTokenizer.from_pretrained(model)

    @torch.no_grad()
    def one(text: str) -> np.ndarray:
        inputs = tokenizer(text, return_tensors="pt")
        return module(inputs.input_ids, inputs.attention_mask)[0].numpy()

    return Side(lambda texts: np.stack(list(map(one, texts))))


def nncf_int8(model: str, folder: Path) -> Side:
    """One request at a time, at its own length and on all cores, with no Python to spare."""
    import openvino as ov
    import torch
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer

    tokenizer: Tokenizer = AutoTokenizer.from_pretrained(model).backend_tokenizer
    tokenizer.no_padding()

    def inputs(text: str) -> list[np.ndarray]:
        ids = np.array([tokenizer.encode(text).ids])
        return [ids, np.ones_like(ids)]

    if not (file := folder / "nncf.xml").exists():
        example = tuple(map(torch.tensor, inputs("One example.")))
        converted = ov.convert_model(_module(model), example_input=example, input=[[1, -1]] * 2)
        _quantize(converted, map(inputs, poisson.sentences("seen")), file)
    request = ov.Core().compile_model(file, "CPU").create_infer_request()

    def one(text: str) -> np.ndarray:
        return request.infer(inputs(text), share_inputs=True)[0][0]

    worker = ThreadPoolExecutor(1)
    return Side(
        lambda texts: np.stack(list(map(one, texts))), lambda text: worker.submit(one, text)
    )


def backend(name: str, int8: bool, model: str, folder: Path) -> Side:
    """The back ends of the page "Speeding up Inference" in sentence-transformers' documentation."""
    import sentence_transformers as library

    saved = folder / name
    load = partial(library.SentenceTransformer, backend=name, device="cpu")
    if not saved.exists():
        load(model).save_pretrained(str(saved))
    plain = "onnx/model.onnx" if name == "onnx" else "openvino/openvino_model.xml"
    file = plain.replace("model.", "model_int8.") if int8 else plain
    if not (saved / file).exists():
        whole = load(str(saved), model_kwargs={"file_name": plain})
        if name == "onnx":
            export = library.export_dynamic_quantized_onnx_model
            export(whole, "avx512_vnni", str(saved), file_suffix="int8")
        else:  # Its own function calls NNCF like this, on a data set from the hub.
            import openvino as ov

            texts = poisson.sentences("seen")
            samples = (dict(whole.tokenizer(text, return_tensors="np")) for text in texts)
            _quantize(ov.Core().read_model(saved / plain), samples, saved / file)
    return Side(load(str(saved), model_kwargs={"file_name": file}).encode)


def _quantize(graph: Any, samples: Iterable[Any], file: Path) -> None:
    import nncf
    import openvino as ov

    data = nncf.Dataset(list(samples)[:_CALIBRATION_SAMPLES])
    quantized = nncf.quantize(graph, data, model_type=nncf.ModelType.TRANSFORMER)
    ov.save_model(quantized, file, compress_to_fp16=False)


def _classifies(model: str) -> bool:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(model).architectures[0].endswith("Classification")


def _module(model: str) -> Any:
    """Return a classifier, or an encoder with MiniLM's pooling of a text that has no padding."""
    import torch
    from transformers import AutoModel, AutoModelForSequenceClassification

    classifies = _classifies(model)

    class Whole(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            kind = AutoModelForSequenceClassification if classifies else AutoModel
            self.body = kind.from_pretrained(model)

        def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            first = self.body(input_ids=ids, attention_mask=mask)[0]
            return first if classifies else torch.nn.functional.normalize(first.mean(1))

    return Whole().eval()


SIDES: dict[str, Callable[[str, Path], Side]] = {
    "package": package,
    "fp32": fp32,
    "nncf": nncf_int8,
    "onnx-int8": partial(backend, "onnx", True),
    "openvino": partial(backend, "openvino", False),
    "openvino-int8": partial(backend, "openvino", True),
}


def _reply(side: Side, do: str, texts: list[str], **load: Any) -> Any:
    if do == "p99":
        assert side.submit
        return poisson.p99(side.submit, texts, **load)
    start = time.perf_counter()
    answers = side.answer(texts)
    return answers.tolist() if do == "answers" else len(texts) / (time.perf_counter() - start)


def main(name: str, model: str, folder: str) -> None:
    sys.modules["benchmill"] = None  # type: ignore[assignment]
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries print.
    side = SIDES[name](model, Path(folder))
    for line in sys.stdin:
        print(json.dumps(_reply(side, **json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
