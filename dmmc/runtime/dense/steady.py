"""v exp(τQ), with no subtraction, so that the smallest entries keep their digits and Q may be any rate matrix.

With λ above every rate of leaving, U = I + Q/λ is a stochastic matrix, and exp(τQ) = Σ_m Poisson(m; λτ) Uᵐ.
The whole part of λτ is taken, where that pays, from a ladder of squares of exp(Q/λ).
"""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

# Factors are kept scaled by _UNIT and cut off at _LEAST: entries go down to 1e-304, yet no product is a slow denormal.
_UNIT, _LEAST = 2.0**500, 2.0**-511
_ALWAYS_LADDER = 512
_MOST_TABULATED = 256
# Costs are counted in rows multiplied by U. Reading U costs as much as a few; a ladder takes products and squares.
_READING, _PRODUCTS, _SQUARES = 16, 18, 12
_STRIP = 64


def _rescaled(product: Tensor) -> Tensor:
    return hardshrink(product, _LEAST * _UNIT) / _UNIT


class SteadyChain:
    def __init__(self, rates: Tensor) -> None:
        self.n, exits = len(rates), rates.sum(1)
        # The margin lets the powers of U settle even on a cycle.
        self.speed = 1.0625 * float(exits.max())
        jump = rates * (_UNIT / self.speed)
        jump.diagonal().copy_(_UNIT * (1 - exits / self.speed))
        self._jump = hardshrink(jump, _LEAST)
        self._strips: list[list[tuple[Tensor, Tensor]]] = []
        self._budget = 0.0
        if self.n > _ALWAYS_LADDER:
            # A large U is often banded, and then each strip of its columns needs only a few of its rows.
            sides = [matrix.split(_STRIP, dim=1) for matrix in (self._jump, self._jump.T)]
            used = [[(strip.any(1).nonzero()[:, 0], strip) for strip in side] for side in sides]
            filled = sum(len(rows) for rows, _ in used[0]) / (len(used[0]) * self.n)
            if filled < 0.5:
                self._strips = [[(rows, strip[rows].T) for rows, strip in side] for side in used]
            self._budget = self.n * (_PRODUCTS + _SQUARES / filled)
        self._ladder: list[Tensor] = []
        self._powers: Tensor | None = None

    def apply(self, v: Tensor, span: Tensor, transposed: bool) -> Tensor:
        """v P, or v Pᵀ, for v [batch, rows, n] with no entry above 1 in size, and P = exp(`span` Q) per sample."""
        jumps, v = span * self.speed, hardshrink(v * _UNIT, _LEAST)
        # A large ladder takes long to build, so it waits until the plain series has cost as much.
        if self._budget > 0 and (result := self._series(v, jumps, transposed, metered=True)) is not None:
            return result / _UNIT
        return self._climb(self._fraction(v, jumps.frac(), transposed), jumps.floor(), transposed) / _UNIT

    def lines(self, states: Tensor, span: Tensor, transposed: bool) -> Tensor | None:
        """The rows of P, or of Pᵀ, at `states` [batch, rows], if they are many enough for a table of powers to pay."""
        if self.n > _MOST_TABULATED or 16 * states.shape[1] < self.n:
            return None
        if self._powers is None:
            terms: list[Tensor] = []
            self._series(self._identity(), span.new_ones(1), False, powers=terms)
            self._powers = torch.cat(terms).flatten(1)
        jumps, orders = span * self.speed, torch.arange(len(self._powers), device=span.device)
        weights = hardshrink(_UNIT * _poisson(jumps.frac()[:, None], orders.double()), _LEAST)
        matrices = _rescaled(weights @ self._powers).view(-1, self.n, self.n)
        lines = (matrices.mT if transposed else matrices).take_along_dim(states[..., None], 1)
        return self._climb(lines, jumps.floor(), transposed) / _UNIT

    def _identity(self) -> Tensor:
        return _UNIT * torch.eye(self.n, dtype=torch.float64, device=self._jump.device)[None]

    def _fraction(self, v: Tensor, jumps: Tensor, transposed: bool) -> Tensor:
        result = self._series(v, jumps, transposed)
        assert result is not None
        return result

    def _series(
        self, v: Tensor, jumps: Tensor, transposed: bool, metered: bool = False, powers: list[Tensor] | None = None
    ) -> Tensor | None:
        """Sums until no entry changes. A `metered` sum gives None when the budget runs out."""
        jumps, most = jumps[:, None, None], float(jumps.max())
        if self._strips:  # their products come laid out by state, and so should the sum
            v = v.reshape(-1, self.n).T.contiguous().T.reshape(v.shape)
        total = torch.zeros_like(v)
        for order in itertools.count():
            if powers is not None:
                powers.append(v)
            weight = _poisson(jumps, jumps.new_tensor(order))
            total = total.addcmul(v, weight)
            if order > most and order % 4 == 3 and not (v.abs() * weight > 1e-15 * total.abs() + 1e8 * _LEAST).any():
                break
            before, v = v, self._jumped(v, transposed)
            if metered:
                self._budget -= v.numel() / self.n + _READING
                if self._budget <= 0:
                    return None
                if order % 4 == 3 and not ((v - before).abs() > 1e-14 * v.abs()).any():
                    # The powers have settled, so all later terms are this one.
                    total = total + v * torch.special.gammainc(jumps.new_tensor(order + 1), jumps)
                    break
        return hardshrink(total, _LEAST).contiguous()

    def _jumped(self, v: Tensor, transposed: bool) -> Tensor:
        if self._strips:
            by_state = v.reshape(-1, self.n).T.contiguous()
            parts = [strip @ by_state.index_select(0, rows) for rows, strip in self._strips[transposed]]
            return _rescaled(torch.cat(parts)).T.reshape(v.shape)
        return _rescaled(v @ (self._jump.T if transposed else self._jump))

    def _climb(self, v: Tensor, jumps: Tensor, transposed: bool) -> Tensor:
        """v exp(`jumps` Q/λ) for whole numbers, by their binary digits."""
        for level in range(math.frexp(float(jumps.max()))[1]):
            rung = self._rung(level)
            (chosen,) = ((jumps * 2.0**-level).floor() % 2).nonzero(as_tuple=True)
            if len(chosen):
                v = v.index_copy(0, chosen, _rescaled(v[chosen] @ (rung.T if transposed else rung)))
        return v

    def _rung(self, level: int) -> Tensor:
        if level == len(self._ladder):
            with torch.inference_mode(False):  # it outlives this call, and may later meet autograd
                if level:
                    rung = _rescaled(self._ladder[-1] @ self._ladder[-1])
                else:
                    rung = self._fraction(self._identity(), self._jump.new_ones(1), False)[0]
                # Each squaring would double an error in the rows' sums.
                self._ladder.append(rung * (_UNIT / rung.sum(1, keepdim=True)))
        return self._ladder[level]


def _poisson(mean: Tensor, count: Tensor) -> Tensor:
    return (torch.xlogy(count, mean) - mean - torch.lgamma(count + 1)).exp()
