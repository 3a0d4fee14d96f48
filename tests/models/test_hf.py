"""Hugging Face models of several heads and kinds, from tiny configs."""

import pytest
import safetensors.torch
import torch
import transformers as hf

from benchmill.config import ConfigError
from benchmill.models import store
from benchmill.results.status import TargetError
from benchmill.spec.jobs import ExportJob
from tests.models.onnx_files import suite_of
from tests.support import job_for, plan_of, workload, write_config

LAYER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL = LAYER | {"intermediate_size": 16, "vocab_size": 99}
BOTH = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 99}
BOTH |= {f"{x}coder_{y}": 2 for x in ("en", "de") for y in ("attention_heads", "ffn_dim")}
SPEECH = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
WHISPER = {"max_source_positions": 10, "pad_token_id": 0, "num_mel_bins": 4}
TEXT = ["input_ids", "attention_mask"]


def folder_of(tmp_path, saved, architecture=None, **keys):
    if architecture:
        saved.architectures = [architecture]
    saved.save_pretrained(tmp_path / "tiny")
    return {"model": "m", "models": {"m": {"hf": "tiny", "weights": "random", **keys}}}


@pytest.mark.parametrize(
    ("config", "architecture", "names", "shape"),
    [
        (hf.GPT2Config(**LAYER), "GPT2ForSequenceClassification", TEXT, [1, 512]),
        (hf.BartConfig(**BOTH), "BartForSequenceClassification", TEXT, [1, 512]),
        (
            hf.RobertaConfig(**SMALL, max_position_embeddings=130, type_vocab_size=1),
            "RobertaModel",
            TEXT,
            [1, 128],
        ),
        (hf.BertConfig(**SMALL), "BertModel", [*TEXT, "token_type_ids"], [1, 512]),
        (
            hf.CLIPConfig(text_config=SMALL, vision_config=SMALL),
            "CLIPModel",
            [*TEXT, "pixel_values"],
            [1, 77],
        ),
        (hf.Wav2Vec2Config(**SMALL, **SPEECH), "Wav2Vec2ForCTC", ["input_values"], [1, 16000]),
        (
            hf.WhisperConfig(**BOTH, **WHISPER),
            "WhisperForConditionalGeneration",
            ["input_features", "decoder_input_ids"],
            [1, 4, 20],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_runs_with_default_settings(tmp_path, config, architecture, names, shape):
    found = workload(tmp_path, **folder_of(tmp_path, config, architecture)).inspect()
    assert (found.evidence["input_names"], found.evidence["input_shapes"][0]) == (names, shape)


def test_a_classifier_with_a_decoder_gives_its_own_answer(tmp_path):
    saved = hf.BartForSequenceClassification(hf.BartConfig(**BOTH, init_std=0.5)).eval()
    stored = job_for(tmp_path, **folder_of(tmp_path, saved, weights="pretrained"))[1].model
    store.ensure(stored)
    tokens = torch.tensor([[0, 7, 8, 2, 2, 9, 2, 1], [0, 7, 2, 2, 5, 6, 9, 2]])
    mask = (tokens != 1).long()
    torch.testing.assert_close(store.load_module(stored)(tokens, mask)[0], saved(tokens, mask)[0])


def test_a_length_past_the_positions_names_the_key(tmp_path):
    keys = folder_of(tmp_path, hf.RobertaConfig(**SMALL, max_position_embeddings=130))
    with pytest.raises(TargetError, match="at most 128 tokens; lower `seq_len`"):
        workload(tmp_path, **keys, seq_len=129)


def test_all_lengths_share_one_export(tmp_path):
    keys = folder_of(tmp_path, hf.BertConfig(**SMALL))
    target = {"task": "inference", "model": "m", "runtime": "onnxruntime", "seq_len": [8, 64]}
    plan = plan_of(write_config(tmp_path, {"b": target}, models=keys["models"]))
    assert len(plan.selected) == 2
    assert sum(isinstance(job, ExportJob) for job in plan.jobs.values()) == 1


def test_the_plan_refuses_what_cannot_run(tmp_path):
    def read(**keys):
        suite_of(tmp_path, "m", {"m": keys})

    with pytest.raises(ConfigError, match="random head"):
        read(torchvision="resnet18", weights="pretrained", num_classes=3)
    with pytest.raises(ConfigError, match=r"there is no .*config\.json"):
        read(hf="./absent")
    with pytest.raises(ConfigError, match=r"holds no \.safetensors"):
        suite_of(tmp_path, **folder_of(tmp_path, hf.BertConfig(**SMALL), weights="pretrained"))
    with pytest.raises(ConfigError, match="`factory`"):
        suite_of(tmp_path, **folder_of(tmp_path, hf.BlipConfig(), "BlipForQuestionAnswering"))


def test_pretrained_weights_must_all_be_there(tmp_path):
    saved = hf.BertModel(hf.BertConfig(**SMALL))
    keys = folder_of(tmp_path, saved, weights="pretrained")
    folder_of(tmp_path, saved.config, "BertForSequenceClassification")
    with pytest.raises(TargetError, match=r"lacks classifier\.bias, classifier\.weight"):
        workload(tmp_path, **keys)
    folder_of(tmp_path, saved.config, "BertWithMyHead")
    with pytest.raises(TargetError, match="its head would be left out"):
        workload(tmp_path, **keys)
    keys = folder_of(tmp_path, hf.BertForSequenceClassification(saved.config), weights="pretrained")
    with pytest.raises(TargetError, match="leave out `num_classes`"):
        workload(tmp_path, **keys, num_classes=5)


def test_a_weight_that_only_training_reads_may_be_missing(tmp_path):
    saved = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**SMALL, **SPEECH))
    keys = folder_of(tmp_path, saved, weights="pretrained")
    state = safetensors.torch.load_file(file := tmp_path / "tiny" / "model.safetensors")
    del state["wav2vec2.masked_spec_embed"]
    safetensors.torch.save_file(state, file, {"format": "pt"})
    assert workload(tmp_path, **keys, seq_len=800).inspect().evidence["input_shapes"] == [[1, 800]]
