"""Make sure that a target runs the whole model, and say what had to be assumed about it."""

from pathlib import Path

from benchmill.models import store
from benchmill.models.catalog import FAMILIES, built_in
from benchmill.models.input_rules import describe_guesses
from benchmill.results.samples import Findings
from benchmill.results.status import Invalid, TargetError
from benchmill.spec.jobs import MeasureJob

# An exporter may fold some work on weights into constants, but not this much of a model.
_MIN_EXPORTED_SHARE = 0.5


def facts_of(job: MeasureJob) -> store.Facts:
    """A model that is given as ONNX has no module to find attention in, so its graph is read."""
    facts = store.read_facts(job.model)
    if job.model.instance.spec.family != "onnx" or job.graph is None:
        return facts
    import onnx_ir  # PyTorch targets need no onnx.

    from benchmill.graphs.traversal import attention_softmaxes

    layers = len(attention_softmaxes(onnx_ir.load(job.graph).graph))
    return facts.model_copy(update={"attention_layers": layers})


def caveats(facts: store.Facts) -> Findings:
    findings = Findings(evidence={"input_names": facts.input_names})
    if facts.guessed_inputs:
        findings.flags.append("guessed-input")
        findings.notes.append(describe_guesses(facts.guessed_inputs))
        findings.evidence["guessed_inputs"] = facts.guessed_inputs
    if facts.uncounted:
        findings.flags.append("unknown-flops")
        findings.notes.append(f"the FLOPs of its {facts.uncounted} operator cannot be counted")
    return findings


def require_whole_export(job: MeasureJob) -> None:
    """Refuse an exported graph that has other shapes than the target, or lacks much of its work."""
    spec = job.model.instance.spec
    if job.graph is None or spec.family == "onnx" or built_in(spec.family, spec.source):
        return
    # Several runtimes and precisions share a graph, and counting its FLOPs can take seconds.
    passed = job.graph.with_name(f"whole-{job.model.folder.name}-b{job.model.batch}")
    if not passed.exists():
        _require_whole(job, job.graph)
        passed.touch()


def _require_whole(job: MeasureJob, graph: Path) -> None:
    from benchmill.graphs.flops import graph_work  # PyTorch targets need no onnx.

    spec = job.model.instance.spec
    facts = store.ensure(job.model)
    independent = FAMILIES[spec.family].independent_samples
    shapes = [[job.model.batch, *x[1:]] if independent else x for x in facts.input_shapes]
    fixed_batch = _require_shapes(graph, job.model.batch, shapes, spec.name)
    # Work on weights alone does not grow with the batch, so both are counted at one batch size.
    batch = 1 if independent and not fixed_batch else job.model.batch
    if not facts.flops or (work := graph_work(graph, batch, shapes)) is None:
        return
    share = sum(item.flops for item in work) / (facts.flops * batch)
    if share < _MIN_EXPORTED_SHARE:
        raise Invalid(
            f"the exported graph does {share:.0%} of the FLOPs that {spec.name} does in PyTorch, "
            "so their times cannot be compared. An exporter drops the work that leads to no "
            "returned tensor: return every result from `forward`, or take the unused layers out"
        )


def _require_shapes(graph: Path, batch: int, wanted: list[list[int]], name: str) -> bool:
    """Return whether the graph's batch size is fixed."""
    import onnx

    from benchmill.graphs.axes import input_shapes

    model = onnx.load(graph, load_external_data=False)
    same_count = len(model.graph.input) == len(wanted)
    found = input_shapes(model, batch, wanted if same_count else None)
    if list(found.values()) != wanted:
        raise TargetError(
            f"{name} could be exported only for inputs of the shapes {list(found.values())}, and "
            f"this target's are {wanted}; set `static_shapes: true` on the model, to export it for "
            "each batch size and length"
        )
    return input_shapes(model, batch + 1, wanted) == found
