"""Each model's preprocessing, against that of its own library."""

import tracemalloc

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from tokenizers.processors import TemplateProcessing

from benchmill.data.images import load_batch
from benchmill.models import from_hf, from_timm, vision
from benchmill.models.hf_images import file_preprocess, require_recipe
from benchmill.models.tokens import read_tokens, tokenize
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelInstance, ModelSpec

IMAGES = [
    Image.fromarray(np.random.default_rng(0).integers(256, size=(*sides, 3), dtype="uint8"))
    for sides in ((75, 112), (203, 90), (20, 31), (64, 64))
]


def instance(family, source, **keys):
    sizes = {key: keys.pop(key) for key in ("image_size", "seq_len", "texts") if key in keys}
    return ModelInstance(spec=ModelSpec(name="m", family=family, source=source, **keys), **sizes)


def in_folder(folder, **keys):
    return instance("hf", str(folder), path=folder, **keys)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize(
    ("sides", "crop_pct", "interpolation"),
    [((32, 32), 0.875, "bicubic"), ((48, 21), 0.9, "bilinear"), ((33, 33), 1.15, "lanczos")],
)
def test_timms_config_is_obeyed(crop_mode, sides, crop_pct, interpolation):
    config = {"input_size": (3, *sides), "crop_mode": crop_mode, "crop_pct": crop_pct}
    config |= {"interpolation": interpolation, "mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
    module, model = torch.nn.Identity(), instance("timm", "any")
    module.pretrained_cfg = config
    shape = from_timm.sample(model, module, 1)[0].shape[1:]
    theirs = torch.stack(list(map(timm.data.create_transform(**config), IMAGES)))
    ours = load_batch(IMAGES, shape, from_timm.preprocess(model, module))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", torchvision.models.list_models(torchvision.models))
def test_torchvisions_weights_decide_the_size_and_the_transforms(name):
    model = instance("torchvision", name, weights="pretrained")
    theirs = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    shape = vision.sample(model, None, 1)[0].shape[1:]
    (ours,) = load_batch(IMAGES[:1], shape, vision.preprocess(model, None))
    torch.testing.assert_close(ours, theirs(IMAGES[0]))


SHORT, CROP = {"shortest_edge": 37}, {"height": 32, "width": 32}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 24, "width": 40}, "do_rescale": False}),
        ("DeiT", {"size": {"height": 39, "width": 39}, "crop_size": CROP}),
        ("Bit", {"size": SHORT, "crop_size": CROP, "do_normalize": False}),
        ("ConvNext", {"size": SHORT, "crop_pct": 0.8}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("PoolFormer", {"size": {"shortest_edge": 32}, "crop_size": CROP}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": CROP}),
        ("MobileViT", {"size": SHORT, "crop_size": CROP}),
        ("EfficientNet", {"size": CROP, "rescale_offset": True, "resample": 0}),
    ],
)
def test_an_image_processor_is_obeyed(tmp_path, kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    processor.save_pretrained(tmp_path)
    how, sides = require_recipe(in_folder(tmp_path))
    theirs = processor(IMAGES, return_tensors="pt")["pixel_values"].float()
    torch.testing.assert_close(load_batch(IMAGES, (3, *sides), how), theirs, atol=1e-3, rtol=1e-4)


def test_an_image_processor_that_cannot_be_reproduced_is_refused_by_name(tmp_path):
    with pytest.raises(TargetError, match=r"has no image processor .* set `preprocess`"):
        require_recipe(in_folder(tmp_path))
    size = {"shortest_edge": 40, "longest_edge": 66}
    transformers.DetrImageProcessorPil(size=size).save_pretrained(tmp_path)
    with pytest.raises(TargetError, match=r"DetrImageProcessor of .* a shape of its own"):
        require_recipe(in_folder(tmp_path))
    padded = {"size": CROP, "do_pad": True, "pad_size": {"height": 40, "width": 40}}
    transformers.ViTImageProcessorPil(**padded).save_pretrained(tmp_path)
    with pytest.raises(TargetError, match=r"ViTImageProcessor of .* does more than resize"):
        require_recipe(in_folder(tmp_path))


@pytest.mark.parametrize(("image_size", "side"), [(None, 32), (64, 64)])
def test_a_hub_model_takes_its_processors_size_and_not_its_configs(tmp_path, image_size, side):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 8}
    transformers.Dinov2Config(**sizes, image_size=80).save_pretrained(tmp_path)
    transformers.BitImageProcessorPil(size=SHORT, crop_size=CROP).save_pretrained(tmp_path)
    module = from_hf.build(model := in_folder(tmp_path, image_size=image_size))
    assert from_hf.sample(model, module, 1)[0].shape == (1, 3, side, side)
    theirs = transformers.BitImageProcessorPil(
        size={"shortest_edge": 37 * side // 32}, crop_size={"height": side, "width": side}
    )(IMAGES, return_tensors="pt")["pixel_values"]
    ours = load_batch(IMAGES, (3, side, side), from_hf.preprocess(model, module))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)


WORDS = [f"w{number}" for number in range(20)]
TEXTS = [" ".join(WORDS[n : n + count]) for n, count in enumerate((3, 14, 1, 7, 9))]


def save_tokenizer(folder, **settings):
    vocabulary = ["<unk>", "<s>", "<end>", *WORDS, "<pad>"]
    core = Tokenizer(WordLevel({word: n for n, word in enumerate(vocabulary)}, unk_token="<unk>"))
    core.pre_tokenizer = Whitespace()
    core.post_processor = TemplateProcessing(
        single="<s> $A <end>",
        pair="<s> $A <end> $B:1 <end>:1",
        special_tokens=[("<s>", 1), ("<end>", 2)],
    )
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "<end>", "pad_token": "<pad>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special | settings)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize("truncation_side", ["left", "right"])
@pytest.mark.parametrize("padding_side", ["left", "right"])
def test_a_tokenizers_settings_are_obeyed(tmp_path, truncation_side, padding_side):
    sides = {"truncation_side": truncation_side, "padding_side": padding_side}
    tokenizer = save_tokenizer(tmp_path, **sides, model_max_length=10)
    names = ["tokens", "attention_mask", "segment_ids", "src_padding_mask", "positions", "lengths"]
    model = instance("factory", "build", tokenizer_folder=tmp_path)
    texts = [*TEXTS, *zip(TEXTS, TEXTS[::-1], strict=True)]
    tokenize(model, names, [(1, 12)] * 5 + [(1,)], texts).save(tmp_path / "a.npz")
    ours = read_tokens(tmp_path, "a.npz")
    for row, text in enumerate(texts):
        pair = text if isinstance(text, tuple) else (text,)
        alone = tokenizer(*pair, truncation=True, return_token_type_ids=True)
        theirs = tokenizer.pad(dict(alone), padding="max_length", max_length=12)
        ids, mask, types, hidden, positions, length = (ours.batch([row])[name][0] for name in names)
        assert (list(ids), list(mask)) == (theirs["input_ids"], theirs["attention_mask"])
        assert (list(types), list(hidden)) == (theirs["token_type_ids"], list(1 - mask))
        assert (
            list(positions[mask == 1]) == list(range(len(alone["input_ids"]))) == [*range(length)]
        )


@pytest.mark.parametrize("padding_side", ["left", "right"])
@pytest.mark.parametrize(
    ("config_pad", "pad_token"), [(None, "<pad>"), (0, "<pad>"), (0, None), (None, None)]
)
def test_padding_does_not_change_a_decoders_answer(tmp_path, padding_side, config_pad, pad_token):
    tokenizer = save_tokenizer(tmp_path, padding_side=padding_side, pad_token=pad_token)
    sizes = {"vocab_size": 24, "n_embd": 8, "n_layer": 1, "n_head": 1, "initializer_range": 0.5}
    config = transformers.GPT2Config(**sizes, eos_token_id=2, pad_token_id=config_pad)
    theirs = transformers.GPT2ForSequenceClassification(config).eval()
    theirs.save_pretrained(tmp_path)
    module = from_hf.build(model := in_folder(tmp_path, weights="pretrained"))
    batch = tokenize(model, module.input_names, [(1, 24)] * 2, TEXTS).batch(range(len(TEXTS)))
    alone = [theirs(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS]
    padded = module(*(torch.tensor(batch[name]) for name in module.input_names)).logits
    torch.testing.assert_close(padded, torch.cat(alone), atol=1e-4, rtol=1e-4)


def test_texts_are_cut_where_sentence_transformers_cuts_them(tmp_path):
    save_tokenizer(tmp_path, model_max_length=512)
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 6}')
    tokens = tokenize(in_folder(tmp_path), ["input_ids"], [(1, 8)], TEXTS)
    assert tokens.batch([1])["input_ids"].tolist() == [[1, 4, 5, 6, 7, 2, 23, 23]]


def test_memory_grows_with_the_tokens_and_not_with_the_longest_text(tmp_path):
    save_tokenizer(tmp_path)
    model, texts = in_folder(tmp_path), [*["w1 w2"] * 5000, "w3 " * 600]
    tokenize(model, ["input_ids"], [(1, 512)], texts[:1])  # Its imports are not counted.
    tracemalloc.start()
    tokens = tokenize(model, ["input_ids", "attention_mask"], [(1, 512)] * 2, texts)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(texts) * 512  # Under one byte for each padded place.
    assert tokens.batch([0, 5000])["attention_mask"].sum(1).tolist() == [4, 512]


def test_a_model_file_takes_the_image_processor_that_a_hub_keeps_above_it(tmp_path):
    processor = transformers.BitImageProcessorPil(size=SHORT, crop_size=CROP)
    model, shapes = instance("onnx", "", path=tmp_path / "onnx/model.onnx"), [(1, 3, 32, 32)]
    assert file_preprocess(model, shapes) is None
    processor.save_pretrained(tmp_path)
    ours = load_batch(IMAGES, shapes[0][1:], file_preprocess(model, shapes))
    theirs = processor(IMAGES, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)


def test_a_model_of_texts_and_images_has_its_limit_and_sees_padding_as_siglip_does(tmp_path):
    tokenizer = save_tokenizer(tmp_path, model_input_names=["input_ids"])
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text, image = {"vocab_size": 24, "max_position_embeddings": 20}, {"image_size": 32}
    config = transformers.SiglipConfig(text_config=sizes | text, vision_config=sizes | image)
    (theirs := transformers.SiglipModel(config).eval()).save_pretrained(tmp_path)
    module = from_hf.build(model := in_folder(tmp_path, weights="pretrained"))
    assert module.most_tokens == 20
    batch = tokenize(model, module.input_names[:2], [(1, 20)] * 2, TEXTS).batch([0, 1])
    pixels = torch.randn(2, 3, 32, 32)
    given = tokenizer(TEXTS[:2], padding="max_length", max_length=20, return_tensors="pt")
    ours = module(*map(torch.tensor, batch.values()), pixels)["text_embeds"]
    torch.testing.assert_close(ours, theirs(**given, pixel_values=pixels).text_embeds)
