"""Generate text with the model in this folder, as it was measured. See manifest.json.

from predict import load
generate = load()
generate([{"role": "user", "content": "What is a KV cache?"}], max_new_tokens=64)   # a chat
generate("Once upon a time", max_new_tokens=64)                       # a text to continue

python predict.py "Once upon a time"
"""

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

Prompt = str | Sequence[Mapping[str, Any]]


def load() -> Callable[..., str]:
    """Load the model. The result decodes greedily, and returns only the new text."""
    from transformers import AutoTokenizer

    folder = Path(__file__).resolve().parent
    manifest = json.loads((folder / "manifest.json").read_bytes())
    settings, device = manifest["settings"], manifest["device"]["kind"]
    model = open_model(folder, device, 0, settings["threads"], settings["cuda_graph"] is True)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    config = json.loads((folder / "genai_config.json").read_bytes())["model"]
    context, ends = config["context_length"], config["eos_token_id"]
    ends = ends if isinstance(ends, list) else [ends]

    def generate(messages_or_text: Prompt, max_new_tokens: int = 128) -> str:
        if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
            raise ValueError(f"max_new_tokens is {max_new_tokens!r}, and must be 1 or more")
        ids = encode(tokenizer, messages_or_text)
        if (length := len(ids) + max_new_tokens) > context:
            raise ValueError(
                f"the model's context of {context} tokens cannot hold a prompt of {len(ids)} and "
                f"a max_new_tokens of {max_new_tokens}"
            )
        generator = new_generator(model, max_length=length)
        generator.append_tokens(ids)
        while not generator.is_done():
            generator.generate_next_token()
        new = [x for x in generator.get_sequence(0)[len(ids) :].tolist() if x not in ends]
        return decode(tokenizer, ids, new)

    return generate


def encode(tokenizer: Any, prompt: Prompt) -> list[int]:
    if not prompt:
        raise ValueError("the prompt is empty")
    if isinstance(prompt, str):
        return tokenizer.encode(prompt)
    if not all(isinstance(message, Mapping) and "role" in message for message in prompt):
        raise ValueError("a prompt is one text, or a list of messages with `role` and `content`")
    if not tokenizer.chat_template:
        raise ValueError("this model has no chat template; give it a text to continue")
    return tokenizer.apply_chat_template(list(prompt), add_generation_prompt=True)["input_ids"]


def decode(tokenizer: Any, prompt: list[int], new: list[int]) -> str:
    """Decoded alone, the first new word could lose the space before it."""
    before, whole = (tokenizer.decode(x, skip_special_tokens=True) for x in (prompt, prompt + new))
    if whole.startswith(before):
        return whole.removeprefix(before)
    return tokenizer.decode(new, skip_special_tokens=True)


def open_model(folder: Path, device: str, index: int, threads: int, cuda_graph: bool) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read as the library loads.
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    session = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": session}}))
    if device == "cuda":
        config.set_provider_option("cuda", "device_id", str(index))
        config.set_provider_option("cuda", "use_tf32", "0")
        config.set_provider_option("cuda", "enable_cuda_graph", f"{cuda_graph:d}")
    model = genai.Model(config)
    if model.device_type.lower() != device:
        raise RuntimeError(f"onnxruntime-genai put the model on {model.device_type}")
    return model


def new_generator(model: Any, **sizes: int) -> Any:
    import onnxruntime_genai as genai

    options = genai.GeneratorParams(model)
    options.set_search_options(do_sample=False, num_beams=1, repetition_penalty=1.0, **sizes)
    return genai.Generator(model, options)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        print(load()(sys.argv[1]))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
