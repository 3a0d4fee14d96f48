"""A tiny Llama and a tiny BERT with a tokenizer of whole words, and files to train them on."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<pad>", "<end>", "<user>", "<assistant>", *(f"w{number}" for number in range(60))]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
WIDTH, INNER, LAYERS = 32, 48, 3
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
}


def save_model(folder, kind="llama", template=TEMPLATE):
    torch.manual_seed(0)
    if kind == "llama":
        config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
        model = transformers.LlamaForCausalLM(config)
    elif kind == "gpt2":
        config = transformers.GPT2Config(**SIZES)
        model = transformers.GPT2LMHeadModel(config)
    else:
        config = transformers.BertConfig(**SIZES, hidden_dropout_prob=0.0)
        config.attention_probs_dropout_prob = 0.0
        model = transformers.BertForSequenceClassification(config)
    model.save_pretrained(folder)
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>", chat_template=template
    ).save_pretrained(folder)
    return {"tiny": {"hf": str(folder), "weights": "pretrained"}}


def texts(count=8):
    draw = random.Random(0)
    return [" ".join(draw.choices(WORDS[4:], k=draw.randint(2, 24))) for _ in range(count)]


def ids(text):
    return torch.tensor([[WORDS.index(word) for word in text.split()]])


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
