"""A transformers masked language model as a network, with its output layer left to `Projected`."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import sympy as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dmmc.compiler import compile
from dmmc.errors import Error
from dmmc.language.generator import Generator
from dmmc.language.spaces import Finite
from dmmc.language.symbols import t
from dmmc.runtime import inputs
from dmmc.runtime.logits import Projected
from dmmc.runtime.model import Model
from dmmc.runtime.tracing import untraced


def from_transformers(module: nn.Module, tokenizer: Any = None, *, add_special_tokens: bool = False) -> MaskedLM:
    """A masked language model, such as a `BertForMaskedLM`, as `net(x, t, attention_mask=None, ...)`.

    Args:
        module: The model. It is shared, not copied.
        tokenizer: Tells which tokens are special, for `process` and for `add_special_tokens`.
        add_special_tokens: Whether to show the model each row between [CLS] and [SEP], for data that lacks them.
    """
    head = module.get_output_embeddings() if hasattr(module, "get_output_embeddings") else None  # type: ignore[operator]
    if head is None:
        raise Error(
            f"from_transformers takes a model with an output layer over tokens, not {type(module).__name__}. Load "
            "it with AutoModelForMaskedLM. DistributedDataParallel goes around the result."
        )
    if any(getattr(part, "is_causal", False) is True for part in module.modules()):
        raise Error(
            f"This {type(module).__name__} is causal: its logits are for the next token, given those before it. A "
            "denoiser predicts each site from all of them. Use a masked language model."
        )
    frame = tuple(getattr(tokenizer, f"{name}_token_id", None) for name in ("cls", "sep"))
    if add_special_tokens and None in frame:
        raise Error("add_special_tokens needs a tokenizer with a cls_token and a sep_token. Pass it after the model.")
    path = next((name for name, part in module.named_modules() if part is head), None)
    return MaskedLM(module, tokenizer, path, frame if add_special_tokens else None)


class MaskedLM(nn.Module):
    """Returns `Projected` where the model's logits are its output layer's, untouched, and otherwise the logits."""

    # Under masking, the exact network does not depend on t either.
    ignores_time = True

    def __init__(self, module: Any, tokenizer: Any, head: str | None, frame: tuple[Any, ...] | None) -> None:
        super().__init__()
        self.module, self.training = module, module.training
        self._tokenizer, self._head, self._frame = tokenizer, head, frame

    @property
    def process(self) -> Generator:
        """Masking, where neither a special token nor one that the tokenizer lacks is ever data."""
        tokenizer, states = self._tokenizer, self.module.config.vocab_size
        if getattr(tokenizer, "mask_token_id", None) is None:
            raise Error("The process needs a tokenizer with a mask_token. Pass it to from_transformers.")
        V = Finite(states, reserved=sorted({*tokenizer.all_special_ids, *range(len(tokenizer), states)}))
        return Generator(V, jump=sp.KroneckerDelta(V.y, tokenizer.mask_token_id) / (1 - t))

    def matching_model(self, backend: str = "auto") -> Model:
        """`process`, compiled for this network."""
        return compile(self.process, "data", backend=backend)

    def forward(self, x: Tensor, t: Tensor, attention_mask: Any = None, **options: Any) -> Tensor | Projected:
        if attention_mask is not None:
            attention_mask = inputs.tensor(attention_mask, "attention_mask").to(x.device)
        if self._frame is None:
            return self._logits(input_ids=x, attention_mask=attention_mask, **options)
        if by_token := [name for name, value in options.items() if getattr(value, "shape", None) == x.shape]:
            raise Error(f"add_special_tokens cannot tell the added tokens' {by_token[0]}. Put them in the data.")
        x, attention_mask = _framed(x, attention_mask, *self._frame)
        out = self._logits(input_ids=x, attention_mask=attention_mask, **options)
        return (
            out.with_tensors(out.hidden[:, 1:-1], out.weight, out.bias) if isinstance(out, Projected) else out[:, 1:-1]
        )

    def _logits(self, **arguments: Any) -> Tensor | Projected:
        arguments["return_dict"] = True
        if self._head is not None and type(head := self.module.get_submodule(self._head)) is nn.Linear:
            stand_in = _StandIn(head)
            # A model that reshapes its logits may fail on having none. Any other failure recurs below.
            with contextlib.suppress(RuntimeError):
                logits: Tensor = _with_part(self.module, self._head, stand_in.layer)(**arguments).logits
                if not stand_in.calls:
                    return logits
                if (projected := stand_in.behind(logits)) is not None:
                    return projected
        logits = self.module(**arguments).logits
        self._head = None
        return logits


class _StandIn:
    """`layer` has the weights and hooks of an output layer, but notes its input and gives logits for no token."""

    @untraced
    def __init__(self, head: nn.Linear) -> None:
        self.calls: list[tuple[Projected, Tensor]] = []
        self.layer = copy.copy(head)
        # Whatever has taken over the layer's forward, as offloading does, may compute something else.
        vars(self.layer).setdefault("forward", self._note)

    @untraced
    def behind(self, logits: Tensor) -> Projected | None:
        """What `logits` stands for, if it is the very tensor that the layer gave, and nothing has written to it."""
        # Taken out, or this object's cycle with its layer would keep the hidden states alive.
        projected, given = self.calls.pop()
        return projected if not self.calls and logits is given and not given._version else None

    @untraced
    def _note(self, hidden: Tensor) -> Tensor:
        projected = Projected(hidden, self.layer.weight, self.layer.bias)
        with torch.inference_mode(False):  # in which a tensor would not count its changes
            shape = (*hidden.shape[:-2], 0, self.layer.out_features)
            given = torch.empty(shape, dtype=projected.dtype, device=hidden.device)
        self.calls.append((projected, given))
        return given


@untraced
def _with_part(module: nn.Module, path: str, part: nn.Module) -> nn.Module:
    """A shallow copy with another submodule, so that the user's model is never changed, even for a moment."""
    name, _, rest = path.partition(".")
    twin = copy.copy(module)
    twin._modules = module._modules | {name: _with_part(module.get_submodule(name), rest, part) if rest else part}
    return twin


def _framed(x: Tensor, attention_mask: Tensor | None, opening: int, closing: int) -> tuple[Tensor, Tensor | None]:
    """Two more tokens in each row, which go next to its text and so inside any padding."""
    if attention_mask is None:
        return F.pad(F.pad(x, (1, 0), value=opening), (0, 1), value=closing), None
    seen = inputs.broadcast(attention_mask, x.shape, "attention_mask").long()
    before, after = seen.argmax(1, keepdim=True), x.shape[1] + 1 - seen.flip(1).argmax(1, keepdim=True)
    # The padding that they displace moves out to the ends, since some models count positions by it.
    framed = torch.cat([x[:, :1], x, x[:, -1:]], dim=1).scatter(1, before, opening).scatter(1, after, closing)
    return framed, F.pad(seen, (1, 1)).scatter(1, before, 1).scatter(1, after, 1)
