"""GLUE's tasks, in the layouts of its own TSV files and of the hub's Parquet files."""

import json

import pyarrow
import pytest
from pyarrow import parquet

from benchmill.data.labels import Classes
from benchmill.data.texts import read_labels, read_texts
from benchmill.results.status import TargetError
from benchmill.spec.model import Columns

FIRST, SECOND = ['"It rains , she said .', "Nobody came ."], ["It is wet .", 'They left . "']
NLI = ["entailment", "neutral", "contradiction"]
MNLI = (
    "index promptID pairID genre sentence1_binary_parse sentence2_binary_parse sentence1_parse "
    "sentence2_parse sentence1 sentence2 label1 label2 gold_label"
)
STSB = "index genre filename year old_index source1 source2 sentence1 sentence2 score"
# The header, a row, the two rows' labels, and the outputs that those mean.
TSVS = {
    "SST-2": ("sentence label", "{a}|{y}", "10", [1, 0]),
    "SST-2 test": ("index sentence", "7|{a}", "..", None),
    "CoLA": ("", "gj04|{y}||{a}", "10", [1, 0]),
    "MRPC": ("\ufeffQuality #1_ID #2_ID #1_String #2_String", "{y}|11|12|{a}|{b}", "01", [0, 1]),
    "QQP": ("id qid1 qid2 question1 question2 is_duplicate", "7|8|9|{a}|{b}|{y}", "01", [0, 1]),
    "QNLI": ("index question sentence label", "7|{a}|{b}|{y}", NLI[:2], [2, 1]),
    "RTE": ("index sentence1 sentence2 label", "7|{a}|{b}|{y}", NLI[:2], [2, 1]),
    "MNLI": (MNLI, "7|8|8n|slate|(|(|(|(|{a}|{b}|neutral|neutral|{y}", NLI[::2], [2, 0]),
    "STS-B": (STSB, "7|main|MSRvid|2012|1|none|none|{a}|{b}|{y}", ["5.000", "2.400"], None),
}


def written_parquet(path, columns, labels, names=None):
    table = pyarrow.table(dict(zip(columns, (FIRST, SECOND), strict=False)) | {"label": labels})
    label = {"names": names, "_type": "ClassLabel"} if names else {"dtype": "float32"}
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": label}}})}
    parquet.write_table(table.replace_schema_metadata(metadata), path / "a.parquet")
    return path / "a.parquet"


@pytest.mark.parametrize("task", TSVS)
def test_tsv(tmp_path, task):
    header, row, labels, expected = TSVS[task]
    header = header.replace(" ", "\t").replace("_ID", " ID").replace("_String", " String")
    rows = [row.format(a=a, b=b, y=y) for a, b, y in zip(FIRST, SECOND, labels, strict=True)]
    path = tmp_path / "dev.tsv"
    path.write_text("\n".join(filter(None, [header, *rows])).replace("|", "\t") + "\n")
    samples = read_texts(path)
    assert [sample.text for sample in samples] == FIRST
    assert [sample.text_pair for sample in samples] == (SECOND if "{b}" in row else ["", ""])
    assert read_labels(path, Columns(), Classes(NLI[::-1])) == expected


@pytest.mark.parametrize(
    ("columns", "labels", "names", "classes", "expected"),
    [
        (["sentence"], [1, 0], ["negative", "positive"], ["NEGATIVE", "POSITIVE"], [1, 0]),
        (["sentence"], [-1, -1], ["negative", "positive"], ["NEGATIVE", "POSITIVE"], None),
        (["text"], [1, 0], ["neg", "pos"], ["NEGATIVE", "POSITIVE"], [1, 0]),
        (["premise", "hypothesis"], [0, 1], NLI, NLI[::-1], [2, 1]),
        (["premise", "hypothesis"], [0, 1], NLI, ["2", "1", "0"], [2, 1]),
        (["premise", "hypothesis"], [0, -1], NLI, NLI[::-1], [2, -1]),
        (["question1", "question2"], [0, 1], ["not_duplicate", "duplicate"], [], [0, 1]),
        (["question", "sentence"], [1, 0], ["yes", "not_so"], ["Not so", "Yes"], [0, 1]),
        (["sentence1", "sentence2"], [5.0, 2.4], None, [], None),
        (["sentence1", "sentence2"], [-1.0, -1.0], None, [], None),
    ],
)
def test_parquet(tmp_path, columns, labels, names, classes, expected):
    path = written_parquet(tmp_path, columns, labels, names)
    assert [list(filter(None, sample[1:3])) for sample in read_texts(path)] == [
        list(pair[: len(columns)]) for pair in zip(FIRST, SECOND, strict=True)
    ]
    assert read_labels(path, Columns(), Classes(classes)) == expected


def test_classes_that_the_file_and_the_model_name_differently(tmp_path):
    path = written_parquet(tmp_path, ["text"], [0, 1], ["ham", "spam"])
    with pytest.raises(TargetError, match=r"'ham' is neither .* junk, mail; .*`classes`"):
        read_labels(path, Columns(), Classes(["junk", "mail"]))
