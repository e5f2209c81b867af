"""The two kinds of probe that minimise a logistic loss, for every split and penalty at once.

The loss is the cross-entropy, binary or multinomial, summed over a split's examples, plus
penalty |w|² / 2.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor

from cotinterp.probes.learners import Features, Scaling, Splits, Targets
from cotinterp.probes.weights import Bags, Weights

PerItem = Float[Tensor, "out fit item"]
PerAxis = Float[Tensor, "out fit axis"]
PerFit = Float[Tensor, "1 fit 1"]
Train = Float[Tensor, "1 fit item"]
Penalty = Float[Tensor, "1 fit axis"]
Map = Callable[[PerAxis], PerAxis]

_MOST_STEPS = 60
_TYPICAL = 0.002
"""An example's p(1 - p), for the preconditioner only. It is small once most are well fitted."""
_BIAS_PENALTY = 1e-4
"""Keeps a fit finite if its split lacks a class."""
_ADAM_STEPS = 100
_ADAM_RATE = 0.5


class Logistic:
    """Logistic regression, by Newton's method.

    Each step is solved by conjugate gradients, at two matrix products an iteration for all fits
    together. With fewer examples than features, these are turned to their principal axes, where the
    Hessian is nearly diagonal. With more, it is close to a multiple of their Gram matrix, which is
    far cheaper to invert than to diagonalise. No fit's step depends on another's labels, beyond how
    far past the tolerance it is taken.
    """

    penalties = (0.001, 0.01, 0.1, 1.0)

    def __init__(self, features: Features) -> None:
        self.features = features
        self.scaling = Scaling(features)
        x = self.scaling.apply(features, torch.float32)
        self.axes = None
        if len(x) < x.shape[1]:
            variances, vectors = torch.linalg.eigh(x @ x.T)
            spanned = variances > 1e-6 * variances[-1]
            self.axes = x.T @ (vectors[:, spanned] / variances[spanned].sqrt())
            x = x @ self.axes
        self.z = torch.cat([x, x.new_ones(len(x), 1)], dim=1)  # the last column is the bias's

    def fit(self, targets: Targets, splits: Splits, penalties: Sequence[float]) -> Weights:
        """Return the weights, as `Learner.fit` says."""
        y, train, penalty = _for_each_fit(targets, splits, penalties, self.z)
        penalty = penalty.repeat(1, 1, self.z.shape[1])
        penalty[..., -1] = _BIAS_PENALTY
        if self.axes is None:
            gram = _TYPICAL * self.z.T @ self.z
            weights = self.z.new_empty(len(y), *penalty.shape[1:])
            for index in range(len(penalties)):
                factor = torch.linalg.cholesky(gram + penalty[0, index].diag())
                newton = _Newton(self.z, torch.cholesky_inverse(factor), 5e-6 * len(self.z), 0.2)
                fits = slice(index, None, len(penalties))
                weights[:, fits] = newton.minimise(y[:, fits], train[:, fits], penalty[:, fits])
        else:
            weights = _Newton(self.z).minimise(y, train, penalty)
        weights = weights.movedim(0, -1).unflatten(0, (len(targets), len(splits), len(penalties)))
        value = weights[..., :-1, :] if self.axes is None else self.axes @ weights[..., :-1, :]
        return self.scaling.undo(value, weights[..., -1, :])


class Attention:
    """The attention probe: a linear score for each token, averaged by a learned softmax.

    It starts as a mean over the span. All fits train side by side with Adam, which moves each
    weight by its gradient alone, for a fixed number of steps and from a fixed start.
    """

    penalties = (0.003, 0.1)

    def __init__(self, features: Bags) -> None:
        self.features = features
        self.scaling = Scaling(features.tokens)
        self.x = self.scaling.apply(features.tokens, torch.float32)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def fit(self, targets: Targets, splits: Splits, penalties: Sequence[float]) -> Weights:
        """Return the weights, as `Learner.fit` says."""
        y, train, penalty = _for_each_fit(targets, splits, penalties, self.x)
        outputs, fits, _ = y.shape
        # Each fit's query, followed by its values.
        weights = self.x.new_zeros(self.x.shape[1], fits, 1 + outputs, requires_grad=True)
        bias = self.x.new_zeros(fits, outputs, requires_grad=True)
        groups: list[dict] = [{"params": [weights]}, {"params": [bias], "lr": 0.1}]
        optimizer = torch.optim.Adam(groups, lr=_ADAM_RATE, betas=(0.9, 0.95))
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _ADAM_STEPS)
        for _ in range(_ADAM_STEPS):
            by_token = (self.x @ weights.flatten(1)).unflatten(1, (fits, -1))
            logits = self.features.attend(by_token[..., 0], by_token[..., 1:]) + bias
            loss = (train * _log_loss(logits.permute(2, 1, 0), y)).sum()
            optimizer.zero_grad()
            (loss + (penalty * weights.square()).sum() / 2).backward()
            optimizer.step()
            schedule.step()
        shape = (len(targets), len(splits), len(penalties))
        final = weights.detach().transpose(0, 1).unflatten(0, shape)
        return self.scaling.undo(final[..., 1:], bias.detach().unflatten(0, shape), final[..., 0])


def _for_each_fit(
    targets: Targets, splits: Splits, penalties: Sequence[float], like: Float[Tensor, "_ _"]
) -> tuple[PerItem, Train, PerFit]:
    """Each fit's targets, training examples and penalty, in the order of set, split and penalty."""
    counts = (len(targets), len(splits), len(penalties))
    sets, split, penalty = torch.cartesian_prod(*map(torch.arange, counts)).T
    y = targets[sets].movedim(-1, 0).contiguous().to(like)
    return y, splits[split][None].to(like), torch.tensor(penalties)[None, penalty, None].to(like)


def _log_loss(logits: PerItem, y: PerItem) -> Train:
    binary = len(logits) == 1
    total = torch.nn.functional.softplus(logits) if binary else logits.logsumexp(0, keepdim=True)
    return total - (y * logits).sum(0, keepdim=True)


def _dot(first: Float[Tensor, "_ fit n"], second: Float[Tensor, "_ fit n"]) -> PerFit:
    return (first * second).sum((0, 2), keepdim=True)


@dataclass
class _Newton:
    """Newton's method for many logistic fits on the same examples `z`."""

    z: Float[Tensor, "item axis"]
    inverse: Float[Tensor, "axis axis"] | None = None
    """Roughly the inverse of every fit's Hessian. Without it, their diagonals precondition."""
    tolerance: float = 1e-4
    """About twice the loss, summed over examples, that is left to gain when a fit stops."""
    forcing: float = 0.04
    """The share of its squared residual that a Newton step may leave."""

    @cached_property
    def squares(self) -> Float[Tensor, "item axis"]:
        return self.z.square()

    def minimise(self, y: PerItem, train: Train, penalty: Penalty) -> PerAxis:
        """Return each fit's weights. A fit leaves the batch when it has converged."""
        weights = self.z.new_zeros(len(y), y.shape[1], self.z.shape[1])
        going = torch.arange(y.shape[1], device=self.z.device)
        for _ in range(_MOST_STEPS):
            step, to_gain = self._step(*(part[:, going] for part in (weights, y, train, penalty)))
            weights[:, going] += step
            going = going[to_gain.flatten() > self.tolerance]
            if not len(going):
                return weights
        warnings.warn(
            f"{len(going)} logistic fits stopped before they had converged.", stacklevel=2
        )
        return weights

    def _step(
        self, start: PerAxis, y: PerItem, train: Train, penalty: Penalty
    ) -> tuple[PerAxis, PerFit]:
        """A step that lowers each loss, and Newton's estimate of twice what there was to gain."""
        z = self.z
        logits = start @ z.T
        p = logits.sigmoid() if len(logits) == 1 else logits.softmax(0)
        trained = train * p

        def hessian(direction: PerAxis) -> PerAxis:
            moved = direction @ z.T
            return (trained * (moved - (p * moved).sum(0))) @ z + penalty * direction

        gradient = (trained - train * y) @ z + penalty * start
        if self.inverse is None:
            diagonal = (trained * (1 - p)) @ self.squares + penalty
            step = self._conjugate_gradients(hessian, -gradient, lambda r: r / diagonal)
        else:
            step = self._conjugate_gradients(hessian, -gradient, partial(torch.matmul, other=self.inverse))
        moved = step @ z.T
        to_gain = -_dot(gradient, step)

        def loss(size: PerFit) -> PerFit:
            at = start + size * step
            return _dot(train, _log_loss(logits + size * moved, y)) + _dot(penalty * at, at) / 2

        # Halve each step until it gains a tenth of what its slope promises.
        size = torch.ones_like(to_gain)
        before = loss(0 * size)
        for _ in range(20):
            if not (worse := loss(size) > before * (1 + 1e-6) - 0.1 * size * to_gain).any():
                break
            size = torch.where(worse, size / 2, size)
        return size * step, to_gain

    def _conjugate_gradients(self, product: Map, residual: PerAxis, precondition: Map) -> PerAxis:
        """Solve `product(x) = residual` for each fit, until it leaves only the `forcing` share."""
        solution = torch.zeros_like(residual)
        direction = precondition(residual)
        size = _dot(residual, direction)
        enough = self.forcing * size + 1e-12
        for _ in range(_MOST_STEPS):
            if not (going := size > enough).any():
                break
            moved = product(direction)
            length = torch.where(going, size / _dot(direction, moved), 0.0)
            solution = solution + length * direction
            residual = residual - length * moved
            rough = precondition(residual)
            size, last_size = _dot(residual, rough), size
            direction = rough + torch.where(going, size / last_size, 0.0) * direction
        return solution
