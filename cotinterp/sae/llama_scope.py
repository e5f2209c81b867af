"""Reading SAEs in the layout of Llama Scope's release for DeepSeek-R1-Distill-Llama-8B.

A folder holds config.json and sae_weights.safetensors, as their trainer, lm-saes, writes them. An
activation is scaled so that the mean length is the square root of the width, and a feature fires if
its input, times its decoder's length where the config says so, is over its threshold.

sae-lens's own reader takes only the names of its release, names the base Llama as their model, and
leaves the decoder's length out.
"""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from cotinterp.errors import InputError

MODEL = "deepseek-ai/DeepSeek-R1-Distill-Llama-8B"
RELEASE = "llama_scope_r1_distill"
ON_NEURONPEDIA = "deepseek-r1-distill-llama-8b/"
_CONFIG = "config.json"
_WEIGHTS = "sae_weights.safetensors"
_REPOSITORY = "llama-scope-r1-distill"
_MIXTURE = re.compile(r"\w+-Slimpajama-\w+-OpenR1-Math-220k")


def is_on_the_hub(source: str) -> bool:
    """Whether this is sae-lens's name for the release, or its repository under any owner."""
    return source == RELEASE or source.rpartition("/")[2].casefold() == _REPOSITORY


def is_in(folder: Path) -> bool:
    """Whether the folder has this layout, and not sae-lens's."""
    return (folder / _CONFIG).is_file() and not (folder / "cfg.json").exists()


def download(sae_lens: Any, source: str, id: str) -> Any:
    """Fetch one as a sae-lens module. `id` is sae-lens's, or a folder of the repository."""
    release = sae_lens.loading.pretrained_saes_directory.get_pretrained_saes_directory()[RELEASE]
    if source == RELEASE and id not in release.saes_map:
        raise InputError(f"{RELEASE} has no SAE {id!r}. An id is like {min(release.saes_map)}.")
    repository = release.repo_id if source == RELEASE else source
    fetch = sae_lens.loading.pretrained_sae_loaders.hf_hub_download
    folder = release.saes_map.get(id, id)
    config, weights = (Path(fetch(repository, f"{folder}/{name}")) for name in (_CONFIG, _WEIGHTS))
    return _module(sae_lens, config, weights, MODEL, release.norm_scaling_factor.get(id))


def read(sae_lens: Any, folder: Path) -> Any:
    """Read a downloaded folder as a sae-lens module."""
    # The files do not name their model. The names of the release's folders do.
    parts = folder.absolute().parts[-3:]
    is_r1 = any(part.casefold() == _REPOSITORY or _MIXTURE.fullmatch(part) for part in parts)
    return _module(sae_lens, folder / _CONFIG, folder / _WEIGHTS, MODEL if is_r1 else None, None)


def _module(
    sae_lens: Any, config_file: Path, weights_file: Path, model: str | None, scale: float | None
) -> Any:
    """A JumpReLU with the scaling folded in. With no `scale` given, the files must have one."""
    config = json.loads(config_file.read_bytes())
    site = config["hook_point_in"]
    supported = {
        "act_fn": "jumprelu",
        "norm_activation": "dataset-wise",
        "hook_point_out": site,
        "use_glu_encoder": False,
    }
    for key, value in supported.items():
        if config.get(key, value) != value:
            raise InputError(f"{config_file} has {key} {config[key]!r}; only {value!r} is read.")
    stored = {name: tensor.float() for name, tensor in load_file(weights_file).items()}
    size, width = stored["encoder.weight"].shape
    decoder = stored["decoder.weight"].T
    threshold = stored["log_jumprelu_threshold"].exp()
    if config.get("sparsity_include_decoder_norm"):
        # input * length > threshold is the same as input > threshold / length.
        threshold = threshold / decoder.norm(dim=1).clamp(min=torch.finfo().eps)
    settings = sae_lens.JumpReLUSAEConfig(
        d_in=width,
        d_sae=size,
        device="meta",
        apply_b_dec_to_input=config.get("apply_decoder_bias_to_pre_encoder", False),
        metadata=sae_lens.saes.sae.SAEMetadata(model_name=model, hook_name=site),
    )
    weights = {
        "W_enc": stored["encoder.weight"].T.contiguous(),
        "b_enc": stored["encoder.bias"],
        "W_dec": decoder.contiguous(),
        "b_dec": stored["decoder.bias"],
        "threshold": threshold,
    }
    lens = sae_lens.JumpReLUSAE(settings)
    lens.load_state_dict(weights, assign=True)
    scale = scale or width**0.5 / stored[f"dataset_average_activation_norm.{site}"]
    lens.fold_activation_norm_scaling_factor(float(scale))
    return lens
