"""Logistic regression, binary or multinomial, for every split and penalty at once.

Newton's method solves each step by conjugate gradients, at two matrix products an iteration for
all fits together. One preconditioner serves them all. With fewer examples than features, these
are turned to their principal axes, where the Hessian is nearly diagonal; with more, it is close to
a multiple of their Gram matrix, which is far cheaper to invert than to diagonalise.
No fit's step depends on another's labels, beyond how far past the tolerance it is taken.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from cotinterp.probes.learners import Features, Scaling, Splits, Targets
from cotinterp.probes.weights import Weights

PerItem = Float[Tensor, "out fit item"]
PerAxis = Float[Tensor, "out fit axis"]
PerFit = Float[Tensor, "1 fit 1"]
Penalty = Float[Tensor, "1 fit axis"]
Map = Callable[[PerAxis], PerAxis]

_MOST_STEPS = 60
_TYPICAL = 0.002
"""An example's p(1 - p), for the preconditioner only. It is small once most are well fitted."""
_BIAS_PENALTY = 1e-4
"""Keeps a fit finite if its split lacks a class."""


@dataclass(frozen=True)
class _Solver:
    preconditioner: Callable[[PerItem, Penalty], Map]
    tolerance: float = 1e-4
    """About twice the loss, summed over examples, that is left to gain when a fit stops."""
    forcing: float = 0.04
    """The share of its squared residual that a Newton step may leave."""


class Logistic:
    penalties = (0.001, 0.01, 0.1, 1.0)

    def __init__(self, features: Features) -> None:
        self.features, self.scaling = features, Scaling(features)
        x = self.scaling.apply(features, torch.float32)
        self.axes = _principal_axes(x) if len(x) < x.shape[1] else None
        self.z = torch.cat(
            [x if self.axes is None else x @ self.axes, x.new_ones(len(x), 1)], dim=1
        )

    def fit(self, targets: Targets, splits: Splits, penalties: Sequence[float]) -> Weights:
        shape = (len(targets), len(splits), len(penalties))
        y, train, penalty = spread_over_fits(targets, splits, penalties, self.z)
        penalty = penalty.repeat(1, 1, self.z.shape[1])
        penalty[..., -1] = _BIAS_PENALTY
        if self.axes is None:
            gram, found = _TYPICAL * self.z.T @ self.z, self.z.new_empty(len(y), *penalty.shape[1:])
            for index in range(len(penalties)):
                own = slice(index, None, len(penalties))
                inverse = torch.cholesky_inverse(
                    torch.linalg.cholesky(gram + penalty[0, index].diag())
                )
                fits = (part[:, own] for part in (y, train, penalty))
                solver = _Solver(partial(_by_inverse, inverse), 5e-6 * len(self.z), 0.2)
                found[:, own] = _minimise(self.z, solver, *fits)
        else:
            solver = _Solver(partial(_by_diagonal, self.z.square()))
            found = _minimise(self.z, solver, y, train, penalty)
        found = found.movedim(0, -1).unflatten(0, shape)
        value = found[..., :-1, :] if self.axes is None else self.axes @ found[..., :-1, :]
        return self.scaling.undo(value, found[..., -1, :])


def _by_inverse(inverse: Float[Tensor, "axis axis"], curvature: PerItem, penalty: Penalty) -> Map:
    return lambda residual: residual @ inverse


def _by_diagonal(squares: Float[Tensor, "item axis"], curvature: PerItem, penalty: Penalty) -> Map:
    diagonal = curvature @ squares + penalty
    return lambda residual: residual / diagonal


def spread_over_fits(
    targets: Targets, splits: Splits, penalties: Sequence[float], like: Float[Tensor, "_ _"]
) -> tuple[PerItem, Float[Tensor, "1 fit item"], PerFit]:
    """Each fit's targets, training examples and penalty, in the order of set, split and penalty."""
    counts = (len(targets), len(splits), len(penalties))
    sets, split, penalty = torch.cartesian_prod(*map(torch.arange, counts)).T
    y = targets[sets].movedim(-1, 0).contiguous().to(like)
    return y, splits[split][None].to(like), torch.tensor(penalties)[None, penalty, None].to(like)


def probabilities(logits: Float[Tensor, "out *rest"]) -> Float[Tensor, "out *rest"]:
    return logits.sigmoid() if len(logits) == 1 else logits.softmax(0)


def losses(logits: PerItem, y: PerItem) -> Float[Tensor, "1 fit item"]:
    binary = len(logits) == 1
    total = torch.nn.functional.softplus(logits) if binary else logits.logsumexp(0, keepdim=True)
    return total - (y * logits).sum(0, keepdim=True)


def _principal_axes(x: Features) -> Float[Tensor, "feature axis"]:
    sizes, vectors = torch.linalg.eigh(x @ x.T)
    kept = sizes > 1e-6 * sizes[-1]
    return x.T @ (vectors[:, kept] / sizes[kept].sqrt())


def _dot(first: Float[Tensor, "_ fit n"], second: Float[Tensor, "_ fit n"]) -> PerFit:
    return (first * second).sum((0, 2), keepdim=True)


def _minimise(
    z: Float[Tensor, "item axis"],
    solver: _Solver,
    y: PerItem,
    train: Float[Tensor, "1 fit item"],
    penalty: Penalty,
) -> PerAxis:
    """A fit leaves the batch when it has converged."""
    found = z.new_zeros(len(y), y.shape[1], z.shape[1])
    own = torch.arange(y.shape[1], device=z.device)
    for _ in range(_MOST_STEPS):
        fits = (part[:, own] for part in (found, y, train, penalty))
        step, left = _newton(z, solver, *fits)
        found[:, own] += step
        if not len(own := own[left.flatten() > solver.tolerance]):
            return found
    warnings.warn(f"{len(own)} logistic fits stopped before they had converged.", stacklevel=2)
    return found


def _newton(
    z: Float[Tensor, "item axis"],
    solver: _Solver,
    start: PerAxis,
    y: PerItem,
    train: Float[Tensor, "1 fit item"],
    penalty: Penalty,
) -> tuple[PerAxis, PerFit]:
    """A step that lowers each loss, and Newton's estimate of twice what there was to gain."""
    logits = start @ z.T
    p = probabilities(logits)
    trained = train * p

    def hessian(direction: PerAxis) -> PerAxis:
        moved = direction @ z.T
        return (trained * (moved - (p * moved).sum(0))) @ z + penalty * direction

    gradient = (trained - train * y) @ z + penalty * start
    rough = solver.preconditioner(trained * (1 - p), penalty)
    step = _conjugate_gradients(hessian, -gradient, rough, solver.forcing)
    moved, left, size = step @ z.T, -_dot(gradient, step), torch.ones_like(penalty[..., :1])

    def loss(size: PerFit) -> PerFit:
        at = start + size * step
        return _dot(train, losses(logits + size * moved, y)) + _dot(penalty * at, at) / 2

    before = loss(0 * size)
    for _ in range(20):
        if not (worse := loss(size) > before * (1 + 1e-6) - 0.1 * size * left).any():
            break
        size = torch.where(worse, size / 2, size)
    return size * step, left


def _conjugate_gradients(
    product: Map, right: PerAxis, roughly_solved: Map, forcing: float
) -> PerAxis:
    """Each fit's system, solved until its squared residual has fallen to that share."""
    found, direction = torch.zeros_like(right), roughly_solved(right)
    size = _dot(right, direction)
    enough = forcing * size + 1e-12
    for _ in range(_MOST_STEPS):
        if not (going := size > enough).any():
            break
        moved = product(direction)
        length = torch.where(going, size / _dot(direction, moved), 0.0)
        found, right = found + length * direction, right - length * moved
        rough = roughly_solved(right)
        size, last = _dot(right, rough), size
        direction = rough + torch.where(going, size / last, 0.0) * direction
    return found
