"""Lets gradients pass through packed linear layers, which have no backward pass of their own."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gta_server.models.linear import Backend, Linear
from gta_server.models.transformer import Block, Transformer

PROBE = 2.0**20
"""An input so large that a layer's bias, and its rounding of the other channels, vanish."""


class _Through(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layer: "_Reversible") -> Tensor:
        context.layer = layer
        return layer.linear(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.layer.transpose(gradient.contiguous()), None


@dataclass(frozen=True)
class _Reversible:
    linear: Linear
    transpose: Linear

    def __call__(self, x: Tensor) -> Tensor:
        y: Tensor = _Through.apply(x, self)  # type: ignore[no-untyped-call]
        return y


class Differentiable:
    """A served model, with a transposed copy of each linear layer to carry gradients back.

    The copies are read off the served layers at first use. So they cost nothing until then, need
    no checkpoint, and have the served precision.
    """

    def __init__(self, model: Transformer, backend: Backend) -> None:
        self._model = model
        self._backend = backend
        self._layers: dict[int, _Reversible] = {}

    def build(self) -> Generator[None, None, Transformer]:
        """Pauses after each layer that it has to copy."""
        blocks = []
        for block in self._model.blocks:
            missing = id(block.down) not in self._layers
            for linear, inputs in self._inputs(block) if missing else ():
                if id(linear) not in self._layers:
                    self._layers[id(linear)] = _Reversible(linear, self._transpose(linear, inputs))
                    yield
            names = ("qkv", "attention_out", "up", "down")
            blocks.append(replace(block, **{n: self._layers[id(getattr(block, n))] for n in names}))
        return replace(self._model, blocks=blocks)

    def _inputs(self, block: Block) -> list[tuple[Linear, int]]:
        model = self._model
        row = model.token_embedding[:1].float()
        return [
            (block.qkv, row.shape[1]),
            (block.attention_out, model.heads * model.head_dim),
            (block.up, row.shape[1]),
            (block.down, model.activation(block.up(row)).shape[1]),
        ]

    def _transpose(self, linear: Linear, inputs: int) -> Linear:
        weight = linear(torch.eye(inputs, device=self._model.device).mul_(PROBE)).div_(PROBE)
        transpose = self._backend.linear(weight, torch.zeros(inputs))
        # A layer calibrates on its first input, which must not be some stream's gradient.
        transpose(weight.new_tensor([[-1], [0], [1]]).expand(-1, weight.shape[1]).contiguous())
        return transpose
