"""A data file as people save it gives the clean file's samples, or a message with the cause."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from benchmill.config import ConfigError, load_suite
from benchmill.data import arrays, tables, texts
from benchmill.data.images import load_batch, open_image
from benchmill.spec.model import Columns, Preprocess
from tests.support import NETS, job_for, write_config

CLEAN = 'text,label\n"Fine, really",good\nNo café; sad,bad\n"Say ""hi""",good\n'
SAMPLES = [("Fine, really", "good"), ("No café; sad", "bad"), ('Say "hi"', "good")]
SEMICOLONS = 'text;label\nFine, really;good\n"No café; sad";bad\n"Say ""hi""";good\n'
SAVED = {
    "clean.csv": CLEAN,
    "bom and crlf.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": 'text\tlabel\nFine, really\tgood\nNo café; sad\tbad\nSay "hi"\tgood',
    "header.csv": CLEAN.replace("text,label", '"Text", LABEL ,'),
    "title.csv": "Text, as of May\n\n" + CLEAN,
    "empty rows.csv": CLEAN.replace("good\n", "good\n,\n\n"),
    "joined.csv": CLEAN.replace("bad\n", "bad\ntext,label\n"),
    "index.csv": ',label,text\n0,good,"Fine, really"\n1,bad,No café; sad\n2,good,"Say ""hi"""\n',
    "unicode.csv": CLEAN.encode("utf-16"),
    "fenced.csv": f"```csv\n{CLEAN}```\n",
    "pandas.tsv": pd.DataFrame(SAMPLES, columns=["text", "labels"]).to_csv(sep="\t"),
    "table.parquet": pd.DataFrame(SAMPLES, columns=["Text", "label"]).to_parquet(),
    "lines.jsonl": "\n\n".join(json.dumps({"id": [1], "Text": x, "label": y}) for x, y in SAMPLES),
}


def written(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def plan(folder, name, model_keys=(), **keys):
    model = {"factory": f"{NETS}:mlp", "tokenizer": ".", "classes": ["bad", "good"]}
    keys = {"data_file": name, "calibration_samples": 1} | keys
    return job_for(folder, models={"m": model | dict(model_keys)}, model="m", **keys)


@pytest.mark.parametrize("name", SAVED)
def test_every_saved_form_gives_the_same_samples(tmp_path, name):
    samples = texts.read_texts(written(tmp_path, name, SAVED[name]))
    assert [(sample.text, sample.label) for sample in samples] == SAMPLES


def test_one_column_needs_no_quotes_and_pairs_are_kept(tmp_path):
    (sample,) = texts.read_texts(written(tmp_path, "a.csv", "text\nOne, two; three\n"))
    assert sample == (2, "One, two; three", "", "")
    (sample,) = texts.read_texts(written(tmp_path, "b.csv", 'text_pair,text\n"b\nc",a\n'))
    assert sample == (2, "a", "b\nc", "")


@pytest.mark.parametrize(
    "sentences",
    [
        ['"The start .', "The middle .", 'The end . "'],
        ['"Jaws" is great', "A 5'3\" actor", '"Wholly quoted"', '""'],
        ["word " * 30_000 + "end"],
    ],
    ids=["quotation over rows", "stray quotes", "150 KB"],
)
def test_a_plain_tsv_has_a_sample_on_each_line(tmp_path, sentences):
    for number, row in enumerate(["{}\t{}\n", "{1}\t{0}\n"]):
        content = row.format("text", "label") + "".join(row.format(x, 1) for x in sentences)
        samples = texts.read_texts(written(tmp_path, f"{number}.tsv", content))
        assert [sample.text for sample in samples] == sentences


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_what_pandas_quotes_is_read_back(tmp_path, name, delimiter):
    sentences = ['"Jaws" is great', "two\nlines", "a\ttab, a comma", "word " * 30_000 + "end"]
    pd.DataFrame({"text": sentences, "label": 1}).to_csv(tmp_path / name, sep=delimiter)
    assert [sample.text for sample in texts.read_texts(tmp_path / name)] == sentences


def test_a_fence_is_no_sample_where_no_label_would_show_it(tmp_path):
    for name, content in [("a.csv", "text\nFine"), ("a.jsonl", '{"text": "Fine"}')]:
        samples = texts.read_texts(written(tmp_path, name, f"```\n{content}\n```"))
        assert [sample.text for sample in samples] == ["Fine"]


def test_a_key_names_the_column_of_prompts(tmp_path):
    pd.DataFrame({"ask": ["Why?", "How?"], "label": [[1], []]}).to_parquet(tmp_path / "a.parquet")
    models = {"m": {"endpoint": "http://127.0.0.1:1/v1", "served_model": "m"}}
    keys = {"task": "generation", "model": "m", "data_file": "a.parquet", "text_column": "ask"}
    (target,) = load_suite(write_config(tmp_path, {"b": keys}, models=models), {}).targets
    assert [chat.messages[0]["content"] for chat in target.settings.chats()] == ["Why?", "How?"]


def test_keys_name_the_columns(tmp_path):
    written(tmp_path, "a.csv", "Review Title,text,body,stars\na,x,b,good\nc,y,d,bad\n")
    keys = {"text_column": "review title", "pair_column": "body", "label_column": "stars"}
    job = plan(tmp_path, "a.csv", **keys)[1]
    samples = texts.read_texts(tmp_path / "a.csv", job.model.instance.columns)
    assert [sample[1:] for sample in samples] == [("a", "b", "good"), ("c", "d", "bad")]
    other = plan(tmp_path, "a.csv", **keys | {"label_column": "none"})[1]
    assert job.model.folder != other.model.folder
    assert texts.read_texts(tmp_path / "a.csv", Columns(label="none"))[0] == (2, "x", "", "")
    with pytest.raises(ConfigError, match=r"`label_column` is 'star', but it has only .*stars"):
        plan(tmp_path, "a.csv", label_column="star")
    with pytest.raises(ConfigError, match="`body` is taken"):
        plan(tmp_path, "a.csv", text_column="body", pair_column="body")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "it is empty"),
        ("a.csv", "text,label\n", "holds no texts"),
        ("a.csv", "review,label\na,0\ntext,1\nb,0\n", "`text_column` to one of review, label"),
        ("a.tsv", "review\tmood\nArt, text, song\tgood\n", "`text_column` to one of review, mood"),
        ("a.csv", "sentence,prompt\na,b\n", "several columns could hold the text"),
        ("a.csv", "premise,hypothesis,label,gold_label\na,b,0,1\n", "set `label_column` to"),
        ("a.csv", "text\nFine\nPoor\nTotal\n", "a.csv:4: the last row looks like a total"),
        ("a.tsv", 'text\n"Start\nend"\n', "one text or one for each line"),
        ("a.parquet", "PAR1", "not a readable Parquet file"),
        ("a.parquet", pd.DataFrame({"text": [[1]]}).to_parquet(), "must be one string"),
        ("a.csv", "text,Text\na,b\n", "two columns"),
        ("a.csv", CLEAN.encode("cp1252"), "a.csv:3: this is not UTF-8"),
        ("a.csv", "text,label\nok,0\nwell, yes,1\n", r"a.csv:3: .*more cells"),
        ("a.csv", 'text,label\nok,0\n"open,1\nmore,1\n', r"a.csv:3: this is not valid CSV"),
        ("a.csv", "text,label\nok,0\nfine,\n", r"a.csv:3: this row has no label"),
        ("a.csv", "text,label\nok,0\nok,meh\n", r"a.csv:3: the label 'meh'.*bad, good"),
        ("a.csv", "text,label\nok,0\nok,0.5\n", "the label '0.5'"),
        ("a.csv", "text\nalone\n", "leaves none to score"),
        ("a.csv", "text\n" + "a\n" * (tables.MAX_ROWS + 1), "more than 100,000 rows"),
        ("a.jsonl", '[{"text": "a"}]', "a.jsonl:1: each line must be one JSON object"),
        ("a.jsonl", '{"text": ["a"]}', "must be one string"),
        ("a.xlsx", "PK", "must end in"),
        ("a.npz", "text", "not a readable .npz"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_planning_names_the_cause(tmp_path, name, content, cause):
    written(tmp_path, name, content)
    with pytest.raises(ConfigError, match=cause):
        plan(tmp_path, name)


def test_files_past_their_limits_are_refused_unread(tmp_path, monkeypatch):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(tables.MAX_BYTES + 1)
    with pytest.raises(ConfigError, match="larger than 32 MiB"):
        plan(tmp_path, "a.csv")
    pd.DataFrame({"text": ["a"] * (tables.MAX_ROWS + 1)}).to_parquet(tmp_path / "long.parquet")
    with pytest.raises(ConfigError, match="more than 100,000 rows"):
        plan(tmp_path, "long.parquet")
    monkeypatch.setattr(tables, "MAX_BYTES", 2**16)
    pd.DataFrame({"text": ["a" * 1000] * 1000}).to_parquet(tmp_path / "packed.parquet")
    assert (tmp_path / "packed.parquet").stat().st_size < tables.MAX_BYTES
    with pytest.raises(ConfigError, match="the limit for texts, unpacked"):
        plan(tmp_path, "packed.parquet")
    monkeypatch.setattr(arrays, "MAX_BYTES", 2**16)
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros(2**16))
    with pytest.raises(ConfigError, match="the limit for arrays"):
        plan(tmp_path, "a.npz")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"x": np.array([[1], [1, 2]], object)}, "holds object"),
        ({"x": np.zeros((3, 2)), "label": np.zeros(4)}, "x has 3, label has 4"),
        ({"x": np.zeros((3, 2)), "label": np.eye(3)}, "one class for each sample"),
        ({"x": np.zeros((3, 2)), "label": np.array([0, 1, 2])}, "sample 2: the label '2' is past"),
    ],
)
def test_bad_arrays(tmp_path, content, cause):
    np.savez(tmp_path / "a.npz", **content)
    with pytest.raises(ConfigError, match=cause):
        plan(tmp_path, "a.npz")


def test_text_needs_a_tokenizer(tmp_path):
    written(tmp_path, "a.csv", CLEAN)
    with pytest.raises(ConfigError, match="has no tokenizer"):
        plan(tmp_path, "a.csv", {"tokenizer": None})


@pytest.mark.parametrize(
    ("tag", "stored"),
    [(3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270"), (2, "FLIP_LEFT_RIGHT")],
)
def test_an_image_is_turned_as_its_tag_says(tmp_path, tag, stored):
    pixels = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype="uint8")
    tags = Image.Exif()
    tags[0x0112] = tag
    Image.fromarray(pixels).transpose(Image.Transpose[stored]).save(tmp_path / "a.png", exif=tags)
    assert np.array_equal(open_image(tmp_path / "a.png"), pixels)


def test_deep_and_transparent_images_look_as_in_a_viewer(tmp_path):
    Image.fromarray(np.full((2, 2), 0x8000, "uint16")).save(tmp_path / "deep.png")
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    assert open_image(tmp_path / "deep.png").getpixel((0, 0)) == (128, 128, 128)
    assert open_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)


def test_a_channels_last_model_gets_its_own_layout(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype="uint8")
    Image.fromarray(pixels).save(tmp_path / "a.png")
    (sample,) = load_batch([tmp_path / "a.png"], (8, 8, 3), Preprocess(mean=(0, 0.5, 1)))
    np.testing.assert_allclose(sample, pixels / 255 - [0, 0.5, 1], atol=1e-6)
