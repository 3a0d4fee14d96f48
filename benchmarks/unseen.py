"""The int8 error that benchmill reports with no data, beside that on inputs it has never seen.

The second is computed here without benchmill: each library prepares the inputs and runs its own
fp32 model, and OpenVINO runs the int8 graph. The sentences are from Python's documentation, and the
photographs from the Debian packages opencv-doc and mate-backgrounds, installed or unpacked under
the folder in PHOTOGRAPHS_ROOT.
"""

import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.poisson import topics_by_sentence
from benchmarks.targets import job_for, load
from benchmill.runtimes.openvino.library import shared_core

_MODELS = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "hf",
    "sentence-transformers/all-MiniLM-L6-v2": "hf",
    "dslim/bert-base-NER": "hf",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "hf",
    "resnet18.a1_in1k": "timm",
    "resnet50.a1_in1k": "timm",
}
_SEQ_LEN, _SENTENCES = 128, 300
_OPENCV_PHOTOGRAPHS = """
    aero1.jpg aero3.jpg aloeL.jpg apple.jpg baboon.jpg basketball1.png blox.jpg board.jpg
    box_in_scene.png building.jpg butterfly.jpg chicky_512.png ela_original.jpg fruits.jpg graf1.png
    home.jpg left.jpg left01.jpg leuvenA.jpg licenseplate_motion.jpg messi5.jpg orange.jpg
    pca_test1.jpg rubberwhale1.png smarties.png squirrel_cls.jpg stuff.jpg sudoku.png
"""

Sample = tuple[dict[str, torch.Tensor], list[torch.Tensor]]
"""The inputs by name, and the fp32 outputs."""


def report(*names: str) -> None:
    for name in names or _MODELS:
        family = _MODELS[name]
        keys = {"seq_len": _SEQ_LEN} if family == "hf" else {}
        job = job_for(
            models={"m": {family: name}},
            model="m",
            runtime="openvino",
            precision="int8",
            max_error=1,  # So that an error past the limit is reported too.
            **keys,
        )
        found = load(job).inspect()
        assert job.graph
        error, agreement, count = _unseen(job.graph, (_texts if keys else _images)(name))
        line = (
            f"{name}: reported {found.metrics['output_error']:.3f} on "
            f"{found.evidence['checked_samples']} samples; {error:.3f} on {count} unseen ones"
        )
        if "agreement" in found.metrics:
            line += f"; agreement {found.metrics['agreement']:.1f}% and {agreement:.1f}%"
        print(line, flush=True)


@torch.no_grad()
def _unseen(graph: Path, samples: Iterator[Sample]) -> tuple[float, float, int]:
    """Return the worst output's relative L2 error, the % of equal predictions, and the count."""
    model = shared_core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    squares, equal = [], []
    for inputs, expected in samples:
        outputs = list(model({name: x.numpy() for name, x in inputs.items()}).values())
        pairs = list(zip(outputs, (x.numpy() for x in expected), strict=True))
        squares.append([[np.square(x - y).sum(), np.square(y).sum()] for x, y in pairs])
        equal += (pairs[0][0].argmax(-1) == pairs[0][1].argmax(-1)).ravel().tolist()
    wrong, size = np.sum(squares, 0).T
    return float(np.sqrt(wrong / size).max()), 100 * float(np.mean(equal)), len(squares)


def _texts(name: str) -> Iterator[Sample]:
    import transformers

    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    model, tokenizer = kind.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    found = topics_by_sentence()
    embeds = name.startswith("sentence-transformers")
    for sentence in random.Random(0).sample(sorted(found), _SENTENCES):
        # A reranker is asked about the topic that the sentence is from.
        texts = [f"python {found[sentence]}"] * name.startswith("cross-encoder") + [sentence]
        inputs = tokenizer(*texts, truncation=True, max_length=_SEQ_LEN, return_tensors="pt")
        if not getattr(model.config, "type_vocab_size", 0):
            inputs.pop("token_type_ids", None)
        outputs = list(model(**inputs).values())
        pooled = [torch.nn.functional.normalize(outputs[0].mean(1))] if embeds else []
        yield dict(inputs), pooled or outputs


def _images(name: str) -> Iterator[Sample]:
    import timm

    model: Any = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    shared = Path(os.environ.get("PHOTOGRAPHS_ROOT", "/"), "usr/share")
    files = [shared / "doc/opencv-doc/examples/data" / x for x in _OPENCV_PHOTOGRAPHS.split()]
    for file in (*files, *sorted(shared.glob("backgrounds/mate/nature/*.jpg"))):
        pixels = transform(Image.open(file).convert("RGB"))[None]
        yield {"x": pixels}, [model(pixels)]
