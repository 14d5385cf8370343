"""Trains one LoRA adapter, alone or as one rank of several."""

import json
import math
import re
import traceback
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from rollmill.server import wire
from rollmill.server.engine import Example
from rollmill.server.errors import Invalid, NonFinite
from rollmill.server.pytorch import adapters, losses
from rollmill.server.pytorch.model import Model, out_of_memory
from rollmill.server.pytorch.packing import Tree, pack
from rollmill.server.settings import Settings

OPTIMIZER = "optimizer.safetensors"
LOGIT_ROWS = 512
"""How many rows of logits exist in fp32 at one time."""

SUMS = ("loss", "entropy", "clipped", "kl", "gap", "fresh")


class Team:
    """The ranks that share a step. This one has a single member."""

    size = 1

    def wrap(self, net: Any) -> Any:
        return net

    def share(self, trees: list[Tree]) -> list[Tree]:
        """This rank's part of the step."""
        return trees

    def accumulate(self, net: Any, *, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def total(self, sums: Tensor) -> Tensor:
        return sums

    def finish(self, parameters: Sequence[Tensor]) -> None:
        """Leaves every rank with the mean of the ranks' gradients."""


def layers(net: Any) -> list[Any]:
    """The language model's repeated blocks."""
    return [module for module in net.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]


def targets(model: Model, wanted: list[str]) -> list[str] | str:
    """Names linear layers of the language model. A vision tower stays frozen, whatever its layers are called."""
    decoder = model.net.get_decoder()
    linear = {name for name, module in decoder.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)}
    leaves = sorted({name.rpartition(".")[2] for name in linear})
    for name in wanted:
        if not any(f".{full}".endswith(f".{name}") for full in linear):
            raise Invalid(f'model.target_modules: the model has no "{name}"; it has {", ".join(leaves)}')
    if not model.vision:
        return wanted or leaves
    prefix = next(name for name, module in model.net.named_modules() if module is decoder)
    return rf"{re.escape(prefix)}\..*\.({'|'.join(map(re.escape, wanted or leaves))})"


class Trainer:
    """Holds the adapter and its optimizer. Calls must not overlap."""

    def __init__(self, settings: Settings, shape: wire.Shape, model: Model, team: Team | None = None) -> None:
        self._model, self._team = model, team or Team()
        self._budget = settings.micro_batch_tokens
        if settings.gradient_checkpointing:
            for layer in layers(model.net):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        alpha = shape.lora_alpha or 2 * shape.lora_rank
        self._config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=shape.lora_rank,
            lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
            target_modules=targets(model, shape.target_modules),
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.net.modules()),
        )
        torch.manual_seed(shape.seed % 2**63)
        net = peft.get_peft_model(model.net, self._config).eval()
        self._config.base_model_name_or_path = settings.base_model
        self._config.revision = settings.revision or None
        self._net = self._team.wrap(net)
        self._parameters: dict[str, Tensor] = {
            name.replace(".default.", "."): value for name, value in net.named_parameters() if value.requires_grad
        }
        if shape.init_from:
            self._adopt(adapters.locate(shape.init_from))
        self._start = self._weights()
        self._optimizer = torch.optim.AdamW(self._parameters.values(), foreach=True)

    def _weights(self) -> dict[str, Tensor]:
        return {name: value.detach().to("cpu", copy=True) for name, value in self._parameters.items()}

    @torch.no_grad()
    def _set(self, weights: Mapping[str, Tensor]) -> None:
        for name, value in self._parameters.items():
            value.copy_(weights[name])

    def _adopt(self, folder: Path) -> None:
        """Takes an adapter's weights. It may have another alpha, or fewer modules: those keep B at zero."""
        adapter, weights = adapters.read(folder), self._weights()
        factor = adapter.scaling / (self._config.lora_alpha / self._config.r)
        for name, value in adapter.tensors.items():
            if name not in weights:
                raise Invalid(f"{folder} has {name}, which this run does not train; check the model and target_modules")
            if value.shape != weights[name].shape:
                raise Invalid(
                    f"{folder} has rank {min(value.shape)} and shape {tuple(value.shape)} where this run has "
                    f"{tuple(weights[name].shape)}; use its base model and its model.lora_rank"
                )
            weights[name] = value.float() * factor if ".lora_B." in name else value
        self._set(weights)

    def save(self, folder: Path, *, optimizer: bool) -> None:
        """Writes a PEFT adapter, and with `optimizer` also what training needs to go on from it."""
        with self._model.turns.take():
            weights = self._weights()
            state = {
                f"{name}:{key}": value.cpu()
                for name, parameter in self._parameters.items()
                for key, value in self._optimizer.state.get(parameter, {}).items()
                if optimizer
            }
        save_file(weights, folder / adapters.WEIGHTS, metadata={"format": "pt"})
        config = self._config.to_dict() | {"inference_mode": True}
        (folder / adapters.CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True, default=sorted))
        if optimizer:
            save_file(state, folder / OPTIMIZER)

    def load(self, folder: Path | None) -> None:
        """Returns to a checkpoint, or to the start of the run."""
        state: dict[int, dict[str, Tensor]] = {}
        with self._model.turns.take():
            self._set(self._start)
            if folder is not None:
                self._adopt(folder)
                if not (folder / OPTIMIZER).exists():
                    raise Invalid(f"{folder} has no {OPTIMIZER}, so training cannot resume from it")
                index = {name: i for i, name in enumerate(self._parameters)}
                for label, value in load_file(folder / OPTIMIZER).items():
                    name, _, key = label.partition(":")
                    state.setdefault(index[name], {})[key] = value.clone()
            self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})

    def _forward(self, tree: Tree, temperature: float) -> tuple[Tensor, Tensor]:
        """Each trained token's log-probability and entropy, example by example."""
        model = self._model
        pixels = model.pixels(tree.images)
        positions = None
        for path in tree.paths:
            own = model.positions([tree.ids[i] for i in path], pixels)
            if positions is None:
                positions = own.new_zeros((*own.shape[:-1], len(tree.ids)))
            positions[..., path] = own
        assert positions is not None
        sources = [path[p - 1] for e, path in zip(tree.examples, tree.paths, strict=True) for p in e.places]
        targets = model.tensor([e.ids[p] for e in tree.examples for p in e.places])
        kept, rows = model.tensor(sources).unique(return_inverse=True)
        inputs = model.inputs(tree.ids, positions, pixels)
        logits = self._net(
            **inputs, attention_mask=tree.mask(model.device), logits_to_keep=kept, use_cache=False
        ).logits

        def read(part: Tensor, row: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
            spread = model.distribution(part, temperature)
            return spread[row, target], torch.special.entr(spread.detach().exp()).sum(-1)[row]

        logprobs = torch.zeros(len(sources), device=model.device)
        entropy = torch.zeros_like(logprobs)
        for i, part in enumerate(logits[0].split(LOGIT_ROWS)):
            here = rows // LOGIT_ROWS == i
            arguments = (part, rows[here] % LOGIT_ROWS, targets[here])
            recompute = len(kept) > LOGIT_ROWS
            logprobs[here], entropy[here] = (
                checkpoint(read, *arguments, use_reentrant=False) if recompute else read(*arguments)
            )
        return logprobs, entropy

    def _references(self, trees: list[Tree], temperature: float) -> list[Tensor]:
        """The starting policy's log-probabilities."""
        current, found = self._weights(), []
        self._set(self._start)
        try:
            for tree in trees:
                with self._model.turns.take(), torch.no_grad():
                    found.append(self._forward(tree, temperature)[0])
        finally:
            self._set(current)
        return found

    def _sums(self, tree: Tree, step: wire.Step, loss: losses.Loss, reference: Tensor | None) -> Tensor:
        """The tree's SUMS. The first carries the gradient."""
        logprobs, entropy = self._forward(tree, step.temperature or 1.0)
        floats = partial(self._model.tensor, dtype=torch.float32)
        values, clipped, gaps = [], [], []
        # A loss sees one sequence at a time, so that a user's loss cannot depend on how the batch was packed.
        for example, own in zip(tree.examples, logprobs.split([len(e.places) for e in tree.examples]), strict=True):
            sampled = own.detach() if example.logprobs is None else floats(example.logprobs)
            value, clip = loss(losses.Tokens(own, sampled, floats(example.weights)))
            values.append(value)
            clipped.append(clip)
            fresh = self._model.tensor(example.fresh or [False] * len(own), torch.bool)
            gaps.append((own.detach() - sampled)[fresh].abs())
        gap = torch.cat(gaps)
        kl = floats(0.0) if reference is None else losses.kl(logprobs, reference).sum()
        total = torch.cat(values).sum() + step.loss.kl_coef * kl
        return torch.stack([total, entropy.sum(), torch.cat(clipped).sum(), kl, gap.sum(), floats(len(gap))])

    def _pack(self, examples: Sequence[Example]) -> list[Tree]:
        return pack(examples, self._budget, branch=self._model.plain, image_id=self._model.image_id)

    def score(self, examples: Sequence[Example], temperature: float) -> dict[int, list[float]]:
        """The log-probabilities of this rank's share of the examples, by their index."""
        index = {id(example): i for i, example in enumerate(examples)}
        found: dict[int, list[float]] = {}
        for tree in self._team.share(self._pack(examples)):
            with self._model.turns.take(), torch.no_grad():
                parts = self._forward(tree, temperature)[0].split([len(e.places) for e in tree.examples])
                found |= {index[id(e)]: part.tolist() for e, part in zip(tree.examples, parts, strict=True)}
        return found

    def step(self, examples: Sequence[Example], step: wire.Step) -> dict[str, float]:
        """Takes one optimizer step. A refusal leaves the weights as they were."""
        loss = losses.find(step.loss.name, step.loss.options)
        model, team = self._model, self._team
        every = self._pack(examples)
        trees = team.share(every)
        try:
            references = self._references(trees, step.temperature or 1.0) if step.loss.kl_coef else [None] * len(trees)
            sums = torch.zeros(len(SUMS), device=model.device)
            for i, (tree, reference) in enumerate(zip(trees, references, strict=True)):
                with model.turns.take(), team.accumulate(self._net, last=i == len(trees) - 1):
                    own = self._sums(tree, step, loss, reference) * tree.counts
                    (own[0] * team.size / step.loss.denominator).backward()
                    sums += own.detach()
            with model.turns.take():
                found = dict(zip(SUMS, team.total(sums).tolist(), strict=True))
                if not all(map(math.isfinite, found.values())):
                    raise NonFinite(f"the loss of step {step.step} is not finite, so the step was not applied")
                norm = self._update(step.optimizer)
        except torch.OutOfMemoryError as error:
            # The frames of the failed pass hold its activations, and sampling needs the room.
            traceback.clear_frames(error.__traceback__)
            where = f"in a step with micro-batches of up to {max(len(tree.ids) for tree in every)} tokens"
            repair = "lower backend.micro_batch_tokens, or set backend.gradient_checkpointing = true"
            raise out_of_memory(error, where, repair) from None
        finally:
            self._optimizer.zero_grad()
        tokens = sum(len(example.places) for example in examples)
        metrics = {
            "train/loss": found["loss"] / step.loss.denominator,
            "train/entropy": found["entropy"] / tokens,
            "train/grad_norm": norm,
            "train/clip_fraction": found["clipped"] / tokens,
            "train/micro_batches": float(len(every)),
        }
        if step.loss.kl_coef:
            metrics["train/kl"] = found["kl"] / tokens
        if found["fresh"]:
            metrics["mismatch/abs_logprob_diff"] = found["gap"] / found["fresh"]
        return metrics

    def _update(self, adam: wire.Optimizer) -> float:
        parameters = list(self._parameters.values())
        self._team.finish(parameters)
        norm = float(torch.nn.utils.clip_grad_norm_(parameters, adam.max_grad_norm or math.inf))
        if not math.isfinite(norm):
            raise NonFinite(f"the gradient's norm is {norm}, so the step was not applied")
        self._optimizer.param_groups[0].update(
            lr=adam.learning_rate, betas=(adam.beta1, adam.beta2), eps=adam.eps, weight_decay=adam.weight_decay
        )
        self._optimizer.step()
        return norm

    @property
    def size(self) -> int:
        """The adapter's size in bytes."""
        return sum(value.nbytes for value in self._start.values())

    def close(self) -> None:
        """Nothing outlives a Trainer; this is here to match Ranks."""
