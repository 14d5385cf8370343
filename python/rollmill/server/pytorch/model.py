"""The base model, and the parts of a forward pass that sampler and trainer must do alike."""

import copy
import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
import transformers
from torch import Tensor

from rollmill.server.errors import Invalid
from rollmill.server.images import Vision, has_vision
from rollmill.server.settings import Settings


def pick_device(name: str) -> torch.device:
    """Reads a device's name. A bare number is a CUDA device, and an empty name the best one present."""
    if not name:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{name}" if name.isdigit() else name)
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise Invalid(f'cannot use the device "{name}" ({error}); change backend.devices') from error


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    half = name == "bfloat16" or (name == "auto" and device.type == "cuda" and torch.cuda.is_bf16_supported())
    return torch.bfloat16 if half else torch.float32


def out_of_memory(error: Exception, where: str, repair: str) -> MemoryError:
    """Names the setting to change. The result has no traceback, which would keep the failed pass's tensors alive."""
    sizes = ". ".join(str(error).split(". ")[1:3])
    return MemoryError(f"the device ran out of memory {where}; {repair} ({sizes or error})")


class Turns:
    """A lock that is granted in order, so that sampler and trainer alternate on one device."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._issued = self._served = 0

    @contextmanager
    def take(self) -> Iterator[None]:
        with self._changed:
            ticket = self._issued
            self._issued += 1
            self._changed.wait_for(lambda: self._served == ticket)
        try:
            yield
        finally:
            with self._changed:
                self._served += 1
                self._changed.notify_all()


class Model:
    """A frozen base model on one device."""

    def __init__(self, settings: Settings, device: torch.device, *, move: bool = True) -> None:
        config = transformers.AutoConfig.from_pretrained(settings.base_model, **settings.hub)
        self.vision = Vision(settings) if has_vision(config) else None
        kind = transformers.AutoModelForImageTextToText if self.vision else transformers.AutoModelForCausalLM
        self.dtype = pick_dtype(settings.dtype, device)
        self.device = device
        self.turns = Turns()
        # Always in eval mode: dropout would make the trainer's log-probabilities differ from the sampler's.
        self.net: Any = (
            kind.from_pretrained(settings.base_model, dtype=self.dtype, **settings.hub).eval().requires_grad_(False)
        )
        if move:
            try:
                self.net.to(device)
            except torch.OutOfMemoryError as error:
                repair = 'free it, set backend.dtype = "bfloat16", or use a smaller model'
                raise Invalid(str(out_of_memory(error, f"for the weights of {settings.base_model}", repair))) from None
        self.config = self.net.config
        self.image_id: int | None = config.image_token_id if self.vision else None
        self._takes = inspect.signature(self.net.forward).parameters
        if "logits_to_keep" not in self._takes:
            raise Invalid(f"{settings.base_model} is a {config.model_type} model, which the model server cannot run")
        self._rope_index = getattr(self.net.base_model, "get_rope_index", None)
        self.plain = (
            all(type(layer) is transformers.DynamicLayer for layer in self.new_cache().layers)
            and self.config._attn_implementation == "sdpa"
            and "position_ids" in self._takes
            and not getattr(self.config, "alibi", False)
        )
        """Whether every layer is full attention, so that sequences can share a row or a cache behind a mask."""

    def twin(self) -> "Model":
        """Returns a model that shares this one's weights and turns, with modules of its own to attach adapters to."""
        twin = copy.copy(self)
        twin.net = copy.deepcopy(self.net, {id(t): t for t in chain(self.net.parameters(), self.net.buffers())})
        return twin

    def new_cache(self) -> Any:
        return transformers.DynamicCache(config=self.config)

    def tensor(self, values: Any, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def pixels(self, images: Sequence[bytes]) -> dict[str, Tensor]:
        if not images or not self.vision:
            return {}
        return {name: value.to(self.device) for name, value in self.vision.pixels(images).items()}

    def positions(self, ids: Sequence[int], pixels: dict[str, Tensor]) -> Tensor:
        """A sequence's position ids: [1, n], or [3, 1, n] where the model gives pictures rows and columns."""
        if not pixels or self._rope_index is None:
            return torch.arange(len(ids), device=self.device)[None]
        row = self.tensor([ids])
        positions: Tensor = self._rope_index(row, row.eq(self.image_id or 0).int(), pixels["image_grid_thw"])[0]
        return positions

    def inputs(self, ids: Sequence[int], positions: Tensor, pixels: dict[str, Tensor]) -> dict[str, Any]:
        """The arguments of a forward pass over one row."""
        row = self.tensor([ids])
        inputs = {"input_ids": row, "position_ids": positions, **pixels}
        if pixels:
            kinds = row.eq(self.image_id or 0).long()
            inputs |= {name: kinds for name in ("mm_token_type_ids", "token_type_ids") if name in self._takes}
        return inputs

    def distribution(self, logits: Tensor, temperature: Tensor | float) -> Tensor:
        """The policy: log-probabilities over the vocabulary, in fp32, at the sampling temperature."""
        scaled = logits.float() / temperature
        if self.image_id is not None:
            # A sampled image token would have no pixels behind it when the sequence trains.
            scaled[..., self.image_id] = -1e9
        return scaled.log_softmax(-1)
