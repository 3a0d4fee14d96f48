"""Generation on a real GPU. A target is `ok` only if its logits matched the fp32 reference."""

import pytest

from benchmill.results.samples import read_samples
from tests import support

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("model", "precision", "batch_size"),
    [
        ("llama3.1-8b", "bf16", 1),
        ("llama3.1-8b", "int8", 2),
        ("llama3.1-8b", "int4", 1),
        ("llama2-7b", "bf16", 2),
    ],
)
def test_a_captured_step_decodes_with_flash_attention(tmp_path, model, precision, batch_size):
    keys = {"task": "generation", "model": model, "precision": precision, "batch_size": batch_size}
    job, rows = support.measure(tmp_path, device="cuda", smoke=True, cuda_graph=True, **keys)
    if rows[0].status == "skipped":
        pytest.skip(rows[0].reason)
    assert {row.status for row in rows} == {"ok"}, rows[0].reason
    assert read_samples(job.folder).devices[0].findings.evidence["decoding_attention"] == "flash"
