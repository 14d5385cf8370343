"""Samples from any number of adapters over one copy of the base model, in batches that requests join and leave."""

import copy
import random
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rollmill.server.engine import Prompt, Reply
from rollmill.server.errors import Invalid
from rollmill.server.prefix import common_prefix
from rollmill.server.pytorch.adapters import Adapter
from rollmill.server.pytorch.model import Model, out_of_memory

CACHED_PROMPTS = 32
CACHED_TOKENS = 16384


@dataclass(eq=False)
class Loaded:
    """An adapter on the device. Caches are keyed by this object, never by a name."""

    pairs: dict[str, tuple[Tensor, Tensor]]

    def equals(self, other: "Loaded") -> bool:
        return self.pairs.keys() == other.pairs.keys() and all(
            torch.equal(a, other.pairs[name][0]) and torch.equal(b, other.pairs[name][1])
            for name, (a, b) in self.pairs.items()
        )


@dataclass(eq=False)
class Job:
    """One generation. Cancelling `done` ends it at its next token."""

    adapter: Loaded
    prompt: Prompt
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    done: Future[Reply] = field(default_factory=Future)

    def __post_init__(self) -> None:
        self.random = random.Random(self.prompt.seed)
        self.key = (self.adapter, self.prompt.images, self.prompt.ids)

    def end(self, result: Reply | Exception) -> None:
        with suppress(InvalidStateError):
            self.done.set_exception(result) if isinstance(result, Exception) else self.done.set_result(result)


@dataclass
class _Prefill:
    cache: Any
    logits: Tensor
    next_position: int


@dataclass
class _Batch:
    """Jobs of one adapter that advance together. Shorter rows are padded on the left."""

    jobs: list[Job]
    cache: Any
    mask: Tensor
    positions: Tensor

    def keep(self, rows: list[int]) -> None:
        index = torch.tensor(rows, dtype=torch.long, device=self.mask.device)
        self.jobs = [self.jobs[row] for row in rows]
        self.cache.reorder_cache(index)
        self.mask, self.positions = self.mask[index], self.positions[index]

    def fit(self, width: int) -> None:
        """Adds padding, or removes it, so that every row is `width` long."""
        if change := width - self.mask.shape[1]:
            self.mask = functional.pad(self.mask, (change, 0))
            for layer in self.cache.layers:
                layer.keys = functional.pad(layer.keys, (0, 0, change, 0))
                layer.values = functional.pad(layer.values, (0, 0, change, 0))

    def absorb(self, other: "_Batch") -> None:
        width = max(self.mask.shape[1], other.mask.shape[1])
        self.fit(width)
        other.fit(width)
        self.jobs += other.jobs
        self.mask, self.positions = torch.cat([self.mask, other.mask]), torch.cat([self.positions, other.positions])
        for ours, theirs in zip(self.cache.layers, other.cache.layers, strict=True):
            ours.keys, ours.values = torch.cat([ours.keys, theirs.keys]), torch.cat([ours.values, theirs.values])


def _narrow(spread: Tensor, job: Job) -> Tensor:
    """Applies top-k and top-p to one row of log-probabilities."""
    ranked, order = spread.sort(descending=True)
    if job.prompt.top_k > 0:
        ranked = ranked[: job.prompt.top_k].log_softmax(-1)
    mass = ranked.exp()
    ranked = ranked[: max(1, int((mass.cumsum(-1) - mass < job.prompt.top_p).sum()))].log_softmax(-1)
    return torch.full_like(spread, -torch.inf).scatter(0, order[: len(ranked)], ranked)


class Sampler:
    """Runs jobs on a thread of its own."""

    def __init__(self, model: Model, max_batch: int) -> None:
        self._model, self._max_batch = model, max_batch
        self._changed = threading.Condition()
        self._waiting: deque[Job] = deque()
        self._batches: list[_Batch] = []
        self._prefills: OrderedDict[tuple[Loaded, tuple[bytes, ...], tuple[int, ...]], _Prefill] = OrderedDict()
        self._closed = False
        self.base = self._active = Loaded({})
        self.prompt_tokens = self.sampled_tokens = 0
        """How many tokens have been computed; a prompt that is found in the cache adds none."""
        for name, module in model.net.named_modules():
            if isinstance(getattr(module, "weight", None), Tensor) and module.weight.ndim == 2:
                module.register_forward_hook(partial(self._add_lora, name))
        self._thread = threading.Thread(target=self._run, name="sampler", daemon=True)
        self._thread.start()

    def _add_lora(self, name: str, _: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if name not in self._active.pairs:
            return output
        a, b = self._active.pairs[name]
        return (output + functional.linear(functional.linear(inputs[0].to(a.dtype), a), b)).to(output.dtype)

    def load(self, adapter: Adapter) -> Loaded:
        modules, device = dict(self._model.net.named_modules()), self._model.device
        pairs = {}
        for name, (a, b) in adapter.pairs().items():
            if name not in modules or sorted(modules[name].weight.shape) != sorted((a.shape[1], b.shape[0])):
                raise Invalid(f"the adapter was made for another model: its {name} does not fit")
            pairs[name] = (a.to(device, torch.float32, copy=True), b.to(device, torch.float32) * adapter.scaling)
        return Loaded(pairs)

    def submit(self, *jobs: Job) -> None:
        with self._changed:
            self._waiting += jobs
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    @torch.inference_mode()
    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._batches or self._closed)
                if self._closed:
                    return
            with self._model.turns.take():
                # Counted once a turn, or a stream of one-token jobs would keep the turn for ever.
                room = self._max_batch - sum(len(batch.jobs) for batch in self._batches)
                while room > 0 and (jobs := self._next_group(room)):
                    room -= len(jobs)
                    self._guard(jobs, partial(self._start, jobs))
                for batch in self._batches:
                    self._guard(batch.jobs, partial(self._advance, batch))
                self._batches = [batch for batch in self._batches if not all(j.done.done() for j in batch.jobs)]

    def _guard(self, jobs: list[Job], work: Callable[[], None]) -> None:
        """Runs work on the jobs' adapter. A failure, such as a full device, fails these jobs and no others."""
        self._active = jobs[0].adapter
        try:
            work()
        except torch.OutOfMemoryError as error:
            self._prefills.clear()
            for job in jobs:
                job.end(out_of_memory(error, "in sampling", "lower backend.max_sample_batch or model.max_seq_len"))
        except Exception as error:
            for job in jobs:
                job.end(error)

    def _next_group(self, room: int) -> list[Job]:
        """Takes the oldest waiting job, and those with the same prompt, as far as there is room."""
        with self._changed:
            while self._waiting and self._waiting[0].done.done():
                self._waiting.popleft()
            if not self._waiting:
                return []
            key = self._waiting[0].key
            jobs = [job for job in self._waiting if job.key == key][:room]
            for job in jobs:
                self._waiting.remove(job)
            return jobs

    def _prefill(self, job: Job) -> _Prefill:
        model, key = self._model, job.key
        if key in self._prefills:
            self._prefills.move_to_end(key)
            return self._prefills[key]
        cache, known = model.new_cache(), 0
        if model.plain and not job.prompt.images:
            kin = [(common_prefix(k[2], job.prompt.ids[:-1]), p) for k, p in self._prefills.items() if k[:2] == key[:2]]
            known, best = max(kin, key=lambda pair: pair[0], default=(0, None))
            if known and best:
                for i, layer in enumerate(best.cache.layers):
                    cache.update(layer.keys[:, :, :known], layer.values[:, :, :known], i)
        pixels = model.pixels(job.prompt.images)
        positions = model.positions(job.prompt.ids, pixels)
        inputs = model.inputs(job.prompt.ids[known:], positions[..., known:], pixels)
        logits = model.net(**inputs, cache=cache, use_cache=True, logits_to_keep=1).logits[:, -1]
        self.prompt_tokens += len(job.prompt.ids) - known
        prefill = self._prefills[key] = _Prefill(cache, logits, int(positions.max()) + 1)
        while len(self._prefills) > 1 and (
            len(self._prefills) > CACHED_PROMPTS or sum(len(k[2]) for k in self._prefills) > CACHED_TOKENS
        ):
            self._prefills.popitem(last=False)
        return prefill

    def _start(self, jobs: list[Job]) -> None:
        prefill, model = self._prefill(jobs[0]), self._model
        self._draw(jobs, prefill.logits.expand(len(jobs), -1))
        if not (live := [job for job in jobs if not job.done.done()]):
            return
        mask = torch.ones(1, len(jobs[0].prompt.ids), dtype=torch.bool, device=model.device)
        batch = _Batch(live[:1], copy.deepcopy(prefill.cache), mask, model.tensor([[prefill.next_position]]))
        batch.keep([0] * len(live))
        batch.jobs = live
        host = next((b for b in self._batches if model.plain and b.jobs[0].adapter is live[0].adapter), None)
        if host:
            self._guard(host.jobs + live, partial(host.absorb, batch))
        else:
            self._batches.append(batch)

    def _advance(self, batch: _Batch) -> None:
        rows = [row for row, job in enumerate(batch.jobs) if not job.done.done()]
        if not rows:
            return
        if len(rows) < len(batch.jobs):
            batch.keep(rows)
            batch.fit(int(batch.mask.sum(-1).max()))
        batch.mask = functional.pad(batch.mask, (0, 1), value=True)
        output = self._model.net(
            input_ids=self._model.tensor([job.ids[-1:] for job in batch.jobs]),
            attention_mask=batch.mask,
            position_ids=batch.positions,
            cache=batch.cache,
            use_cache=True,
        )
        batch.positions = batch.positions + 1
        self._draw(batch.jobs, output.logits[:, -1])

    def _draw(self, jobs: list[Job], logits: Tensor) -> None:
        """Gives each job its next token. A job draws from its own seed, so its batch mates do not matter."""
        floats = partial(self._model.tensor, dtype=torch.float32)
        spread = self._model.distribution(logits, floats([[job.prompt.temperature or 1.0] for job in jobs]))
        if spread.isnan().any():
            raise FloatingPointError("the model's output is not finite; its weights have diverged")
        for row, job in enumerate(jobs):
            if job.prompt.top_p < 1 or job.prompt.top_k > 0:
                spread[row] = _narrow(spread[row], job)
        mass = spread.exp().cumsum(-1)
        # Strictly under the total, so that rounding never picks a token past the last possible one.
        points = floats([[min(job.random.random(), 1 - 2**-22)] for job in jobs]) * mass[:, -1:]
        drawn = torch.searchsorted(mass, points, right=True)
        greedy = self._model.tensor([[job.prompt.temperature == 0] for job in jobs], torch.bool)
        tokens = torch.where(greedy, spread.argmax(-1, keepdim=True), drawn)
        self.sampled_tokens += len(jobs)
        for job, (token,), (logprob,) in zip(jobs, tokens.tolist(), spread.gather(1, tokens).tolist(), strict=True):
            job.ids.append(token)
            job.logprobs.append(logprob)
            stopped = token in job.prompt.stop_ids or job.prompt.has_stop_text(job.ids)
            if stopped or len(job.ids) >= job.prompt.max_tokens:
                job.end(Reply(job.ids, job.logprobs, truncated=not stopped))
