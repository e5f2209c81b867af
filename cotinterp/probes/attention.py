"""The attention probe: a linear score for each token, averaged by a learned softmax over the span.

It starts as a mean over the span. All fits train side by side with Adam, which moves each weight
by its own gradient alone, for a fixed number of steps and from a fixed start.
"""

from collections.abc import Sequence

import torch

from cotinterp.probes.learners import Scaling, Splits, Targets
from cotinterp.probes.logistic import losses, spread_over_fits
from cotinterp.probes.weights import Bags, Weights

_STEPS = 100
_RATE = 0.5


class Attention:
    penalties = (0.003, 0.1)

    def __init__(self, features: Bags) -> None:
        self.features, self.scaling = features, Scaling(features.tokens)
        self.x = self.scaling.apply(features.tokens, torch.float32)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def fit(self, targets: Targets, splits: Splits, penalties: Sequence[float]) -> Weights:
        shape = (len(targets), len(splits), len(penalties))
        y, train, penalty = spread_over_fits(targets, splits, penalties, self.x)
        outputs, fits, _ = y.shape
        both = self.x.new_zeros(self.x.shape[1], fits, 1 + outputs, requires_grad=True)
        bias = self.x.new_zeros(fits, outputs, requires_grad=True)
        groups: list[dict] = [{"params": [both]}, {"params": [bias], "lr": 0.1}]
        optimizer = torch.optim.Adam(groups, lr=_RATE, betas=(0.9, 0.95))
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
        for _ in range(_STEPS):
            read = (self.x @ both.flatten(1)).unflatten(1, (fits, -1))
            logits = self.features.attend(read[..., 0], read[..., 1:]) + bias
            loss = (train * losses(logits.permute(2, 1, 0), y)).sum()
            optimizer.zero_grad()
            (loss + (penalty * both.square()).sum() / 2).backward()
            optimizer.step()
            schedule.step()
        found = both.detach().transpose(0, 1).unflatten(0, shape)
        return self.scaling.undo(found[..., 1:], bias.detach().unflatten(0, shape), found[..., 0])
