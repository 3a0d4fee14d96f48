"""Score a target on real data: how near it is to fp32, and its accuracy where there are labels."""

from collections.abc import Callable, Sequence

import torch

from benchmill.models.labelled import RealData
from benchmill.models.reference import Reference
from benchmill.models.store import Facts
from benchmill.models.tensors import Tensors
from benchmill.results.samples import Findings
from benchmill.results.status import TargetError
from benchmill.spec.model import Dataset

# An output with such a name is a vector of features, whose largest value predicts nothing.
_FEATURES = ("hidden", "embed", "pool", "feature")
_SCORES = ("logit", "score", "prob")
_NEIGHBORS = 10
# Similarities this close are a tie, as those of a repeated text are.
_TIE = 1e-6


def predictions(scores: torch.Tensor) -> torch.Tensor:
    """Return the class of each sample, token or pixel. Whole numbers are classes already."""
    if not scores.is_floating_point():
        return scores
    return scores.argmax(1 if scores.ndim > 3 else -1)


def compare_embeddings(found: torch.Tensor, expected: torch.Tensor) -> Findings:
    """Return `cosine`, and `neighbor_recall` if there are enough samples. Each has a row."""
    found, expected = (torch.nn.functional.normalize(x.double()) for x in (found, expected))
    cosines = (found * expected).sum(1)
    findings = Findings(
        metrics={"cosine": float(cosines.mean())}, evidence={"cosine_min": float(cosines.min())}
    )
    # With more than half of the others as neighbours, even noise would recall most of them.
    if count := min(_NEIGHBORS, (len(found) - 1) // 2):
        ours, theirs = ((x @ x.T).fill_diagonal_(-2) for x in (found, expected))
        farthest = theirs.topk(count).values[:, -1:]
        recalled = theirs.gather(1, ours.topk(count).indices) >= farthest - _TIE
        findings.metrics["neighbor_recall"] = 100 * float(recalled.double().mean())
        findings.evidence["neighbors"] = {"nearest": count, "among": len(found) - 1}
    return findings


def _embedding_output(names: Sequence[str], outputs: Tensors, batch: int) -> int | None:
    """Find the output with a vector for each sample, by its name or else by its length of 1."""
    vectors = {
        number: (name.lower(), x)
        for number, (name, x) in enumerate(zip(names, outputs, strict=False))
        if x.is_floating_point() and x.ndim == 2 and len(x) == batch and x.shape[1] > 1
        if not any(word in name.lower() for word in _SCORES)
    }
    named = [number for number, (name, _) in vectors.items() if "embed" in name]
    if named or 0 not in vectors:
        return next(iter(named), None)
    name, first = vectors[0]
    # Probabilities that are sure of one class have that length too.
    unit = (first.norm(dim=1) - 1).abs().max() < 1e-3 and first.min() < 0
    return 0 if unit or any(word in name for word in _FEATURES) else None


class Scores:
    """Collects the predictions of the calls that the check makes."""

    def __init__(self, real: RealData, data: Dataset | None, facts: Facts, reference: Reference):
        """`data` is the user's, where `real` is from. The built-in samples have no labels."""
        self._data, self._real, self._reference = data, real, reference
        self._facts, self._batch = facts, len(reference.rows(0))
        first = [outputs[0] for outputs in reference.distinct_outputs()]
        self._shape = tuple(reference.outputs(0)[0].shape)
        # One score for each sample is a probability, or else a logit, of the second of two classes.
        self._binary = first[0].is_floating_point() and self._shape[1:] in ((), (1,))
        self._threshold = 0.5 if all(((x >= 0) & (x <= 1)).all() for x in first) else 0.0
        self._by_sample = self._shape[:1] == (self._batch,) and len({x.shape for x in first}) == 1
        name = "".join(facts.output_names[:1]).lower()
        self._features = any(x in name for x in _FEATURES) and not any(x in name for x in _SCORES)
        self._embedding = _embedding_output(facts.output_names, reference.outputs(0), self._batch)
        self._features |= self._embedding == 0
        self._vectors: dict[int, torch.Tensor] = {}
        """By sample, its embedding above that of fp32."""
        self._labels = [label for _, label in self._real.held_out]
        self._why_no_top1 = ""
        if real.random_weights:
            self._why_no_top1 = "random weights predict nothing"
        elif any(label is not None for label in self._labels):
            self._check_labels(first[0].is_floating_point())
        self._guesses: dict[int, torch.Tensor] = {}
        self._equal: dict[int, torch.Tensor] = {}

    def add(self, number: int, outputs: Tensors) -> None:
        """Take the outputs for one batch of the reference."""
        if self._embedding is not None:
            sides = (x[self._embedding].cpu() for x in (outputs, self._reference.outputs(number)))
            both = torch.stack([x.float() for x in sides], 1)
            self._vectors |= dict(zip(self._reference.rows(number), both, strict=True))
        if not self._by_sample:
            return
        guesses = self._predict(outputs[0])
        equal = guesses == self._predict(self._reference.outputs(number)[0])
        inputs = zip(self._facts.input_names, self._reference.inputs(number), strict=False)
        masks = (x != 0 for name, x in inputs if "mask" in name and x.shape == equal.shape)
        counted = next(masks, torch.ones_like(equal))  # Padding predicts nothing.
        for place, row in enumerate(self._reference.rows(number)):
            self._guesses[row], self._equal[row] = guesses[place], equal[place][counted[place]]

    def finish(self, call: Callable[[Tensors], Tensors]) -> Findings:
        """Score the samples beyond the reference too, by `call`, and return the metrics."""
        findings = _about_texts(self._real)
        if self._vectors:
            findings |= compare_embeddings(*torch.stack(list(self._vectors.values())).unbind(1))
        scored = not self._why_no_top1 and any(label is not None for label in self._labels)
        if self._equal and (scored or not (self._features or self._binary)):
            agreement = torch.cat(list(self._equal.values())).double().mean()
            findings.metrics["agreement"] = 100 * float(agreement)
            findings.evidence["agreement_samples"] = len(self._equal)
        elif self._data and not self._vectors:
            findings.notes.append("no `agreement`, since the first output holds no class scores")
        if self._why_no_top1:
            findings.notes.append(f"no `top1`, since {self._why_no_top1}")
        if not scored:
            return findings
        guesses = [int(self._guesses[row]) for row in range(self._reference.samples)]
        rest, example = self._real.held_out[len(guesses) :], self._reference.inputs(0)
        for inputs, items in self._real.input_batches(rest, self._batch, example):
            guesses += self._predict(call(inputs)[0]).flatten()[: len(items)].tolist()
        pairs = zip(guesses, self._labels, strict=True)
        hits = [guess == label for guess, label in pairs if label is not None]
        findings.metrics["top1"] = 100 * sum(hits) / len(hits)
        kind = "images" if self._data and self._data.is_images else "samples"
        findings.evidence[f"top1_{kind}"] = len(hits)
        return findings

    def _predict(self, scores: torch.Tensor) -> torch.Tensor:
        scores = scores.cpu()
        return (scores > self._threshold).long().flatten() if self._binary else predictions(scores)

    def _check_labels(self, of_floats: bool) -> None:
        assert self._data
        path, classes = self._data.path, self._real.class_count
        count = 2 if self._binary else self._shape[-1] if of_floats else None
        one_class = len(self._shape) <= 2 if of_floats else self._shape[1:] in ((), (1,))
        if not (self._by_sample and one_class) or (self._features and classes != count):
            self._why_no_top1 = "the first output holds no score for each sample and class"
        elif count and classes and max(classes, 2) != count:
            raise TargetError(
                f"{path} is numbered for {classes} classes, but the model's first output has the "
                f"shape {self._shape}; its `classes` can name each output"
            )
        elif count and (highest := max(label or 0 for label in self._labels)) >= count:
            raise TargetError(
                f"{path} has the label {highest}, but the model's {count} classes count "
                f"from 0 to {count - 1}; its `classes` can list the label of each output"
            )


def _about_texts(real: RealData) -> Findings:
    lengths: Sequence[int] = real.lengths
    if not lengths:
        return Findings()
    mean = sum(lengths) / len(lengths)
    findings = Findings(evidence={"tokens": {"padded_to": real.padded_to, "mean": mean}})
    if cut := sum(length > real.cut_at for length in lengths):
        findings.flags.append("truncated-text")
        findings.notes.append(
            f"{cut} of {len(lengths)} texts were cut to {real.cut_at} tokens, and the longest "
            f"has {max(lengths)}; `seq_len`, or a file's `dims`, sets the length"
        )
    return findings
