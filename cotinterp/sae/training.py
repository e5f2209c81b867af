"""Training an SAE on the CoT tokens of stored traces, with sae-lens's trainer and no logging.

The activations are centred and scaled for training, and both are folded into the weights after.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from math import ceil
from typing import Any

import torch

from cotinterp import progress
from cotinterp.engine.loading import device_of
from cotinterp.engine.sites import parse_sites
from cotinterp.errors import InputError, at_least, unknown
from cotinterp.probes.features import Tokens, stored_sites
from cotinterp.probes.origin import ModelOrRun, Origin, Source, traces_and_model
from cotinterp.probes.questions import digests_of, shuffled, wording_keys
from cotinterp.sae.autoencoder import SAE
from cotinterp.sae.encoding import blocks, holds_cot_rows, with_cot_rows
from cotinterp.sae.loading import load_sae, sae_lens
from cotinterp.sae.pca import Moments
from cotinterp.traces.trace import Trace

ARCHITECTURES = {"topk": "TopKTrainingSAE", "batchtopk": "BatchTopKTrainingSAE"}
BATCH = 512
BUFFER_CELLS = 1 << 27
"""Tokens are shuffled within a buffer of half a gigabyte."""
_LEARNING_RATE = 2e-3


def train_sae(
    source: Source,
    site: str | None = None,
    *,
    model: ModelOrRun | None = None,
    features: int | None = None,
    active: int = 64,
    architecture: str = "topk",
    epochs: int = 10,
    held_out: float = 0.1,
    seed: int = 0,
    device: Any = None,
) -> SAE:
    """Train a sparse autoencoder on the CoT tokens of some traces.

    An epoch costs 12 x width x features operations a token.

    Args:
        source: A run, or traces with their `model`.
        site: Where it reads. By default the only site that is stored over the CoT.
        model: The model of the traces. It replays those that lack the activations.
        features: How many it has. By default four times the site's width.
        active: How many features a token uses: at most with "topk", on average with "batchtopk".
        architecture: "topk" or "batchtopk".
        epochs: Passes over the tokens.
        held_out: The share of the questions that is never read, so that it can be scored on them.
        seed: Decides those questions, the first weights and the order of the tokens.
        device: By default CUDA, if there is one.

    Returns:
        The SAE, which knows its model and its training questions. A feature's value is the length
        that it adds to the activation.
    """
    if architecture not in ARCHITECTURES:
        raise unknown("architecture", architecture, ARCHITECTURES)
    at_least(1, features=features, active=active, epochs=epochs)
    traces, model = traces_and_model(source, model)
    origin = Origin.of(model)
    traces = _training_traces(traces, held_out, seed)
    site = _one_site(site, traces[0], origin.layers)
    traces = with_cot_rows(traces, model, site)

    moments = Moments.of(traces, site)
    width = len(moments.mean)
    size = features or 4 * width
    if not active <= size <= moments.count:
        raise InputError(
            f"Cannot learn {size:,} features, {active} of them active, from {moments.count:,} CoT "
            "tokens. There must be more tokens than features, and more features than are active."
        )
    variance = float(moments.covariance.trace())
    if variance <= 1e-10 * float(moments.mean.square().sum()):
        raise InputError(f"The activations at {site} are the same at every CoT token.")
    mean = moments.mean.float()
    scale = (width / variance) ** 0.5  # gives a coordinate a variance of 1, on average

    with torch.inference_mode(False), torch.enable_grad():
        batches = ((rows - mean) * scale for rows in _batches(traces, site, moments.count, seed))
        name = ARCHITECTURES[architecture]
        lens = _untrained(name, next(batches).shape[1], size, active, seed).to(device_of(device))
        _fit(lens, batches, steps=ceil(epochs * moments.count / BATCH))
        _fold(lens, mean, scale)
    lens.cfg.metadata.model_name = origin.name
    lens.cfg.metadata.hook_name = site
    trained = load_sae(lens, device=device)
    return replace(trained, name="trained", origin=origin, trained_on=digests_of(traces))


def _training_traces(traces: Sequence[Trace], held_out: float, seed: int) -> list[Trace]:
    """Those that have a CoT, less all of a share of the questions."""
    if not 0 <= held_out < 1:
        raise InputError(f"held_out is a share of the questions, below 1; not {held_out}.")
    keys = wording_keys(traces)
    order = shuffled(keys, seed)
    held = set(order[: round(held_out * len(order))])
    training = [t for t, key in zip(traces, keys, strict=True) if key not in held and t.span("cot")]
    if not training:
        raise InputError("There is nothing to train on: no trace that is not held out has a CoT.")
    return training


def _one_site(site: str | None, trace: Trace, layers: int) -> str:
    """The site that was asked for, or else the only one stored over this trace's CoT."""
    stored = [name for name in stored_sites(trace) if holds_cot_rows(trace, name)]
    sites = stored if site is None else list(map(str, parse_sites(site, layers)))
    if len(sites) != 1:
        raise InputError(
            "Give one `site` to train on. Those stored at every CoT token are: "
            f"{', '.join(stored) or 'none; capture one, as in blocks.8.hook_resid_post@cot'}."
        )
    return sites[0]


def _batches(traces: Sequence[Trace], site: str, tokens: int, seed: int) -> Iterator[Tokens]:
    """Shuffled batches without end. If all `tokens` fit in the buffer, they are read only once."""
    order = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    in_memory: list[Tokens] = []
    while True:
        for buffer in in_memory or blocks(order.sample(traces, len(traces)), site, BUFFER_CELLS):
            in_memory = [buffer] if len(buffer) == tokens else []
            places = torch.randperm(len(buffer), generator=generator)
            for batch in places.tensor_split(ceil(len(buffer) / BATCH)):
                yield buffer[batch]


def _untrained(name: str, width: int, size: int, active: int, seed: int) -> Any:
    """A new module of this sae-lens class. The global random state is left as it was."""
    config = getattr(sae_lens(), f"{name}Config")(d_in=width, d_sae=size, k=active)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return getattr(sae_lens(), name)(config)


def _fit(lens: Any, batches: Iterator[Tokens], steps: int) -> None:
    """Step sae-lens's trainer by hand, so that progress is shown as everywhere else."""
    from sae_lens.config import LoggingConfig, SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    config = SAETrainerConfig(
        total_training_samples=steps * BATCH,
        train_batch_size_samples=BATCH,
        lr=_LEARNING_RATE,
        lr_end=_LEARNING_RATE,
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
    """Make the module read plain activations, and give each decoder row a length of 1."""
    lens.fold_activation_norm_scaling_factor(scale)
    lens.fold_W_dec_norm()
    lens.cfg.rescale_acts_by_decoder_norm = False
    lens.b_dec += mean.to(lens.device)
