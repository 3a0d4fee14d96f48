"""The check sees a dead part, is not decided by a few inputs, and blames the right party."""

import re
from pathlib import Path

import onnx
import pytest
import torch

from benchmill.results.status import Invalid
from benchmill.tasks.inference.fidelity import OutputCheck
from tests.support import workload

HARD_NETS = Path(__file__).with_name("hard_nets.py")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    return lambda name, **keys: workload(
        folder, models={name: {"factory": f"{HARD_NETS}:{name}"}}, model=name, **keys
    )


def worst(outputs, expected, samples=()):
    comparison = OutputCheck([(expected,)], len(expected), exact=False)
    return comparison.worst([comparison.sums((outputs,), (expected,), len(expected))], samples)


@pytest.mark.parametrize(
    ("arrange", "where"),
    [
        (lambda x: x, "4 to 11 of axis 1"),
        (lambda x: x.transpose(1, 2), "4 to 11 of axis 2"),
        (lambda x: x.flatten(1), "80 to 239 of axis 1"),
    ],
)
def test_a_small_part_cannot_hide_behind_a_large_one(arrange, where):
    torch.manual_seed(0)
    expected = torch.cat([640 * torch.rand(16, 4, 20), torch.rand(16, 8, 20)], 1)
    for factor in (0, 0.7):
        outputs = torch.cat([expected[:, :4], factor * expected[:, 4:]], 1)
        found = worst(arrange(outputs), arrange(expected))
        assert found.error == pytest.approx(1 - factor)
        assert (found.all_zero, where in found.part.describe()) == (factor == 0, True)


def test_tiny_probabilities_and_rounding_noise_are_no_parts_to_fail_by():
    torch.manual_seed(0)
    logits = torch.randn(64, 3) + torch.tensor([10, 0, 0])
    assert worst((logits + 0.3 * torch.randn(64, 3)).softmax(1), logits.softmax(1)).error < 0.02
    scales = torch.tensor([1, 1, 1e-8])
    expected = torch.randn(64, 3) * scales
    assert worst(expected + 1e-8 * torch.randn(64, 3), expected).error < 1e-6


def test_samples_are_pooled():
    expected = torch.tensor([[3.0, -4.0]] * 39 + [[0.003, -0.004]])
    assert worst(expected + 0.1, expected).error == pytest.approx(0.1 * (80 / 975) ** 0.5, rel=1e-3)
    flipped = torch.cat([-expected[:1], expected[1:]])
    assert worst(flipped, expected, range(40)).error == pytest.approx((100 / 975) ** 0.5)
    flipped[0] = torch.nan
    assert worst(flipped, expected).error == torch.inf


def test_a_sample_that_fills_many_rows_counts_once_with_its_largest_error():
    expected = torch.ones(10, 1)
    outputs = torch.tensor([1.0] * 8 + [2.0, 1.0])[:, None]
    assert worst(outputs, expected, [0] * 9 + [1]).error == pytest.approx(0.5**0.5)


def test_a_detectors_scores_survive_int8_and_dead_ones_are_invalid(load):
    task = load("detector", runtime="onnxruntime", precision="int8")
    found = task.inspect()
    assert (found.metrics["output_error"] < 0.02, found.flags) == (True, ["random-calibration"])
    assert found.evidence["checked_samples"] == 16
    graph = onnx.load(task.request.job.graph).graph
    restored = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    assert all(restored.isdisjoint(x.input) for x in graph.node if x.op_type == "Concat")

    task = load("detector", runtime="onnxruntime", precision="int8")
    run = task._session.run
    task._session.run = lambda: ((run()[0] / 2.5).round() * 2.5,)  # One scale for both.
    with pytest.raises(Invalid, match=r"4 to 11 of axis 1.*all 0.*benchmill profile.*float_layers"):
        task.inspect()


def test_a_wrong_output_is_called_by_its_name(load):
    task = load("two_heads", runtime="onnxruntime")
    run = task._session.run
    task._session.run = lambda: (run()[0], 2 * run()[1])
    with pytest.raises(Invalid, match=r"^the output `scores` differs"):
        task.inspect()


@pytest.mark.parametrize("runtime", ["pytorch", "onnxruntime"])
def test_an_output_whose_shape_depends_on_the_input(load, runtime):
    task = load("kept", runtime=runtime, boundary="host")
    assert task.comparison.shapes_vary
    assert task.inspect().metrics["output_error"] < 1e-5
    task = load("kept", runtime=runtime)
    run = task._session.run
    task._session.run = lambda: (run()[0] if runtime == "onnxruntime" else run())[:-1]
    with pytest.raises(Invalid, match="shape depends on the input's values"):
        task.inspect()


def test_a_far_output_is_blamed_neither_on_its_shape_nor_on_a_stale_input(load):
    task = load("kept")
    run = task._session.run
    task._session.run = lambda: -run()
    task._errors_to_nearer_answers = lambda *_: [0.9]
    with pytest.raises(Invalid, match=r"reference by 2 .* is 0.0001\. `benchmill profile"):
        task.inspect()


def test_a_random_model_is_told_from_a_wrong_runtime(load):
    with pytest.raises(Invalid, match="different outputs for one input") as raised:
        load("sampler").inspect()
    advised = float(re.search(r"`max_error: ([\d.]+)`", str(raised.value))[1])
    assert load("sampler", max_error=advised).inspect().flags == ["weak-check"]
    task = load("sampler")
    run = task._session.run
    task._session.run = lambda: 3 * run()
    with pytest.raises(Invalid, match="differs from the fp32 reference"):
        task.inspect()
