"""One update of a model, on one rank or on many, in all the ways that the settings ask for."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from benchmill.machine import ranks
from benchmill.machine.device import Device
from benchmill.models.tensors import weight_type
from benchmill.results.status import TargetError
from benchmill.runtimes import torch_modes
from benchmill.tasks.training import linears, network, recipe, sharding
from benchmill.tasks.training.blocks import blocks_of, recompute
from benchmill.tasks.training.facts import StepFacts
from benchmill.tasks.training.objective import Labelled, Objective
from benchmill.tasks.training.own import OwnFunction, naming_lines, unwrapped
from benchmill.tasks.training.phases import Phase, Phases
from benchmill.tasks.training.spec import TrainingSettings

# Blocks of one class share their compiled code. Past this many variants, the rest run eagerly.
_COMPILED_VARIANTS = 256
# A scaler that has halved this far has skipped update after update, and timed no optimizer.
MIN_LOSS_SCALE = 2**-10


class TrainingStep:
    def __init__(
        self,
        settings: TrainingSettings,
        module: nn.Module,
        device: Device,
        facts: StepFacts,
        data: OwnFunction | None = None,
    ) -> None:
        """`module` has been through `linears.adapt`, and is changed in place."""
        self.module, self._settings, self._device, self._facts = module, settings, device, facts
        self.phases, self.parts = Phases(device), settings.accumulation
        self.objective = Objective(settings, facts, device.place, data)
        self.model = self.objective.model_of(module)
        self.sharded = settings.sharding == "fsdp" and ranks.count() > 1
        self._autocast = torch_modes.autocast(settings.autocast, device)
        self._fetching: Phase = "data" if settings.reads_data else "forward"

        if settings.precision == "fp8":
            # A user's model may have an encoder of another length, or route tokens to experts.
            known_rows = not facts.may_skip_layers
            linears.convert_to_fp8(module, settings, device.place.type == "cpu", known_rows)
        if settings.activation_checkpointing:
            self._checkpoint()
        if self.sharded:
            self._shard()
        else:
            self._place(module, "")
        self.optimizer = recipe.make_optimizer(module, settings, facts.optimizer, facts.sparse)
        own = settings.functions.get("optimizer")
        self.own_optimizer = OwnFunction("optimizer", own) if own else None
        self.scaler = torch.amp.GradScaler(
            device.place.type, settings.loss_scale, enabled=settings.precision == "amp-fp16"
        )
        module.train()
        self._replicas = self._replicate() if ranks.count() > 1 and not self.sharded else None
        self._forward: Callable[..., Any] = self._replicas or self.model
        if settings.compile:
            self._compile()

    @naming_lines()
    def update(self, batches: Iterator[Labelled]) -> list[torch.Tensor]:
        """Return this rank's losses. The mean over the ranks of their sum is the update's."""
        self.phases.start("optimizer")
        self.optimizer.zero_grad()
        losses = self.backward(batches)
        self.phases.enter("optimizer")
        own = self.own_optimizer
        with own.blamed("gave an optimizer that failed") if own else nullcontext():
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.phases.stop()
        return losses

    def backward(self, batches: Iterator[Labelled]) -> list[torch.Tensor]:
        """Accumulate the gradients of one update, as the mean over all ranks."""
        phases, objective, losses = self.phases, self.objective, []
        for number, ((inputs, labels), share) in enumerate(self._shares(batches), 1):
            # DDP all-reduces with the last part. FSDP reduces each, and keeps no whole gradient.
            early = number < self.parts
            with self._replicas.no_sync() if self._replicas and early else nullcontext():
                phases.enter("forward")
                ranks.advance()
                with self._autocast:
                    # The outputs, which may be the largest tensors, are not kept.
                    loss = objective.loss(objective.outputs(self._forward, inputs), labels) * share
                ranks.advance()
                phases.enter("backward")
                if ranks.count() > 1:
                    phases.enter_after_backward(loss, "communication")
                self.scaler.scale(loss).backward()
            losses.append(loss.detach())
            phases.enter(self._fetching if early else "optimizer")
        return losses

    def _shares(self, batches: Iterator[Labelled]) -> Iterator[tuple[Labelled, Any]]:
        """Pair each batch with the weight of its loss, which is its share of the counted tokens."""
        self.phases.enter(self._fetching)
        first = next(batches)
        rest = islice(batches, self.parts - 1)
        if self.objective.counted(first[1]) is None or self.parts == ranks.count() == 1:
            yield first, 1 / self.parts
            del first
            yield from ((batch, 1 / self.parts) for batch in rest)
            return
        parts = [first, *rest]
        counts = torch.stack([self.objective.counted(labels) for _, labels in parts])
        total = counts.sum()
        if ranks.count() > 1:
            self.phases.enter("communication")
            ranks.advance()
            dist.all_reduce(total)
        yield from zip(parts, counts * ranks.count() / total.clamp(min=1), strict=True)

    def _checkpoint(self) -> None:
        if not (blocks := blocks_of(self.model)):
            raise TargetError(
                "activation_checkpointing recomputes the members of an nn.ModuleList or an "
                f"nn.Sequential, and {self._settings.model} has none"
            )
        for block in blocks.values():
            recompute(block)

    def _place(self, part: nn.Module, name: str) -> None:
        settings = self._settings
        network.draw_weights(part, name, settings.seed, self._device.place)
        torch_modes.place_module(part, settings.precision, settings.memory_format, self._device)
        for layer in () if self.sharded else part.modules():  # FSDP needs one type in a block.
            if isinstance(layer, _BatchNorm):
                layer.float()  # Its statistics need the range, and cuDNN's fast kernel this type.

    def _shard(self) -> None:
        if sparse := self._facts.sparse:
            raise TargetError(f"FSDP cannot shard {sparse[0]}, whose gradient is sparse; use ddp")
        # As in torchtitan, a language model's weights are gathered in the type that they run in.
        half = self._facts.language and self._settings.autocast == "amp-bf16"
        gathered_as = weight_type("bf16") if half else None
        sharding.shard(self.model, self._device.place, self._place, gathered_as, self.phases)

    def _replicate(self) -> DistributedDataParallel:
        place = self._device.place
        ranks.advance()
        return DistributedDataParallel(
            self.model,
            device_ids=[place.index] if place.type == "cuda" else None,
            find_unused_parameters=self._facts.may_skip_layers or self._settings.loss is not None,
        )

    def _compile(self) -> None:
        dynamic = None if self._settings.shapes_vary else False
        self.objective.compile(dynamic)
        # transformers' blocks set a variable. A checkpointed block that does would run eagerly.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        blocks = blocks_of(unwrapped(self.module)) if self.sharded else {}
        if not blocks:
            self._forward = torch.compile(self._forward, dynamic=dynamic)
        for block in blocks.values():  # FSDP's hooks stay outside the graphs.
            torch._dynamo.config.cache_size_limit = _COMPILED_VARIANTS
            block.forward = torch.compile(block.forward, dynamic=dynamic)
