"""Training an SAE on the CoT tokens of stored traces, with sae-lens's trainer and no logging.

The activations are centred and scaled for training, and both are folded into the weights after.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from cotinterp import progress
from cotinterp.engine.forward.sites import parse_sites
from cotinterp.engine.loading import device_of
from cotinterp.errors import InputError, at_least, unknown
from cotinterp.probes.features import Tokens, holds, stored_sites
from cotinterp.probes.origin import Maker, Origin, Source, traces_and_maker
from cotinterp.sae import questions
from cotinterp.sae.autoencoder import SAE
from cotinterp.sae.loading import load_sae, sae_lens
from cotinterp.sae.tokens import Moments, blocks, with_cot_rows
from cotinterp.traces.trace import Trace

ARCHITECTURES = {"topk": "TopK", "batchtopk": "BatchTopK"}
BATCH = 512
BUFFER_CELLS = 1 << 27
"""Tokens are shuffled within a buffer of half a gigabyte."""
_RATE = 2e-3


def train_sae(
    source: Source,
    site: str | None = None,
    *,
    model: Maker | None = None,
    features: int | None = None,
    active: int = 64,
    architecture: str = "topk",
    epochs: int = 10,
    held_out: float = 0.1,
    seed: int = 0,
    device: Any = None,
) -> SAE:
    """Train on a run, or on traces with their `model`, leaving out a share of the questions.

    `site` is by default the only one stored over the CoT, and `features` four times its width.
    A token has at most `active` features with `topk`, and about so many with `batchtopk`. An epoch
    costs 12 x width x features operations a token.
    """
    if architecture not in ARCHITECTURES:
        raise unknown("architecture", architecture, ARCHITECTURES)
    at_least(1, features=features, active=active, epochs=epochs)
    traces, maker = traces_and_maker(source, model)
    origin, traces = Origin.of(maker), _kept(traces, held_out, seed)
    site = _one_site(site, traces[0], origin.layers)
    traces = with_cot_rows(traces, maker, site)
    moments = Moments.of(traces, site)
    width, variance = len(moments.mean), float(moments.covariance.trace())
    size = features or 4 * width
    if not active <= size <= moments.count:
        raise InputError(
            f"Cannot learn {size:,} features, {active} of them active, from {moments.count:,} CoT "
            "tokens. There must be more tokens than features, and more features than are active."
        )
    if variance <= 1e-10 * float(moments.mean.square().sum()):
        raise InputError(f"The activations at {site} are the same at every CoT token.")
    scale, mean = (width / variance) ** 0.5, moments.mean.float()
    with torch.inference_mode(False), torch.enable_grad():
        batches = ((rows - mean) * scale for rows in _batches(traces, site, moments.count, seed))
        lens = _untrained(architecture, batches, size, active, seed).to(device_of(device))
        _fit(lens, batches, -(-epochs * moments.count // BATCH))
        _fold(lens, mean, scale)
    lens.cfg.metadata.model_name, lens.cfg.metadata.hook_name = origin.name, site
    trained = load_sae(lens, device=device)
    return replace(trained, name="trained", origin=origin, trained_on=questions.digests(traces))


def _kept(traces: Sequence[Trace], held_out: float, seed: int) -> list[Trace]:
    if not 0 <= held_out < 1:
        raise InputError(f"held_out is a share of the questions, below 1; not {held_out}.")
    keys = questions.question_keys(traces)
    order = questions.shuffled(keys, seed)
    wanted = set(order[round(held_out * len(order)) :])
    kept = [t for t, key in zip(traces, keys, strict=True) if key in wanted and t.span("cot")]
    if not kept:
        raise InputError("There is nothing to train on: no trace that is not held out has a CoT.")
    return kept


def _one_site(site: str | None, trace: Trace, layers: int) -> str:
    stored = [own for own in stored_sites(trace) if holds(trace, own, list(trace.span("cot")))]
    found = stored if site is None else [str(own) for own in parse_sites(site, layers)]
    if len(found) != 1:
        raise InputError(
            "Give one `site` to train on. Those stored at every CoT token are: "
            f"{', '.join(stored) or 'none; capture one, as in blocks.8.hook_resid_post@cot'}."
        )
    return found[0]


def _batches(traces: Sequence[Trace], site: str, tokens: int, seed: int) -> Iterator[Tokens]:
    """Without end, as the trainer needs. Tokens that all fit in the buffer are read only once."""
    order, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    whole: list[Tokens] = []
    while True:
        for buffer in whole or blocks(order.sample(traces, len(traces)), site, BUFFER_CELLS):
            whole = [buffer] if len(buffer) == tokens else []
            places = torch.randperm(len(buffer), generator=generator)
            yield from (buffer[own] for own in places.tensor_split(-(-len(buffer) // BATCH)))


def _untrained(kind: str, batches: Iterator[Tokens], size: int, active: int, seed: int) -> Any:
    name, first = f"{ARCHITECTURES[kind]}TrainingSAE", next(batches)
    config = getattr(sae_lens(), f"{name}Config")(d_in=first.shape[1], d_sae=size, k=active)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return getattr(sae_lens(), name)(config)


def _fit(lens: Any, batches: Iterator[Tokens], steps: int) -> None:
    from sae_lens.config import LoggingConfig, SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    config = SAETrainerConfig(
        total_training_samples=steps * BATCH,
        train_batch_size_samples=BATCH,
        lr=_RATE,
        lr_end=_RATE,
        lr_warm_up_steps=steps // 50,
        lr_decay_steps=steps // 3,
        device=str(lens.device),
        logger=LoggingConfig(log_to_wandb=False),
    )
    trainer = SAETrainer(config, lens, batches)
    with progress.bar(f"training {lens.cfg.d_sae:,} features", steps, "step") as bar:
        for batch in islice(batches, steps):
            trainer.step(batch)
            trainer.n_training_steps += 1
            bar.update()


@torch.no_grad()
def _fold(lens: Any, mean: Any, scale: float) -> None:
    """Afterwards it reads plain activations, and a feature's value is the length that it adds."""
    lens.fold_activation_norm_scaling_factor(scale)
    lens.fold_W_dec_norm()
    lens.cfg.rescale_acts_by_decoder_norm = False
    lens.b_dec += mean.to(lens.device)
