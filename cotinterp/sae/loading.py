"""Loading an SAE from a folder, from the hub, or from a sae-lens module."""

import json
import os
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError

from cotinterp.engine.bridge import keeping_verbosity
from cotinterp.engine.loading import device_of
from cotinterp.errors import InputError
from cotinterp.probes.origin import Origin
from cotinterp.sae import llama_scope
from cotinterp.sae.autoencoder import FORMAT, RECORD, SAE
from cotinterp.sae.names import site_of
from cotinterp.store.checksums import file_checksum
from cotinterp.store.versions import check_format

_UNREADABLE = (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError)
_TO_BE_FOLDED = ("expected_average_only_in", "covariance_whitening")
"""Only sae-lens's trainer applies these. Its `encode` skips them without a word."""


def load_sae(
    source: Any, id: str | None = None, *, site: str | None = None, device: Any = None
) -> SAE:
    """`source` is a folder or a sae-lens module; or, with `id`, a sae-lens release or a hub id.

    `site` is needed only if the SAE does not record it. `device` is by default CUDA if there is
    one. The SAE is checked against a model when it meets one.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*This SAE has non-empty model_from_pretrained")
        lens, name, record = _read(source, id)
    metadata = lens.cfg.metadata
    if metadata.hook_name_out or hasattr(lens.cfg, "d_out"):
        raise InputError(f"{name} is a transcoder: it does not reconstruct the site that it reads.")
    if lens.cfg.architecture() == "temporal":
        raise InputError(f"{name} is a temporal SAE, whose features are not those of one token.")
    if (scaling := lens.cfg.normalize_activations) in _TO_BE_FOLDED:
        raise InputError(
            f"The SAE {name} was trained with the normalization {scaling}, which is not folded "
            "into its weights. Fold it in with sae-lens. If that has been done, set "
            '`normalize_activations` to "none" in its config.'
        )
    if not all(weight.isfinite().all() for weight in lens.parameters()):
        raise InputError(f"The SAE {name} has weights that are not finite.")
    if not all(weight.any() for weight in lens.parameters() if weight.ndim == 2):
        raise InputError(f"The SAE {name} is damaged: a matrix of its weights is all zeros.")
    if (metadata.neuronpedia_id or "").startswith(llama_scope.ON_NEURONPEDIA):
        metadata.model_name = llama_scope.MODEL  # sae-lens's reader names the base Llama
    site = site_of(record.pop("site", metadata.hook_name), site, name)
    lens.to(device=device_of(device), dtype=torch.float32).eval().requires_grad_(False)
    _make_contiguous(lens)
    return SAE(lens, site, name, **record)


def sae_lens() -> Any:
    """Imported on first use, because that takes seconds."""
    with keeping_verbosity():
        import sae_lens
    return sae_lens


def _read(source: Any, id: str | None) -> tuple[Any, str, dict[str, Any]]:
    if isinstance(source, sae_lens().SAE):
        return _for_inference(source), type(source).__name__, {}
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"An SAE is a folder, a hub id or a sae-lens module, not {source!r:.80}.")
    name, root = "/".join(filter(None, (os.fspath(source), id))), Path(source).expanduser()
    if id is None and not root.is_dir():
        raise InputError(f"There is no folder {source}. For an SAE on the hub, give its `id` too.")
    folder = root / (id or "")
    try:
        if not root.is_dir() and id and llama_scope.is_on_the_hub(os.fspath(source)):
            return llama_scope.download(sae_lens(), os.fspath(source), id), name, {}
        if llama_scope.is_in(folder):
            return llama_scope.read(sae_lens(), folder), folder.absolute().name, {}
        if not root.is_dir():
            return sae_lens().SAE.from_pretrained(os.fspath(source), id), name, {}
        return sae_lens().SAE.load_from_disk(folder), folder.absolute().name, _record(folder)
    except InputError:
        raise
    except (*_UNREADABLE, EntryNotFoundError) as error:
        raise InputError(f"Cannot load the SAE {name}: {error!r}") from error


def _for_inference(lens: Any) -> Any:
    """A copy, by way of the disk.

    A BatchTopK lets the batch decide a token's features. It reloads as a JumpReLU, which does not.
    """
    _make_contiguous(lens)
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if isinstance(lens, sae_lens().TrainingSAE):
            lens.save_inference_model(folder)
        else:
            lens.save_model(folder)
        return sae_lens().SAE.load_from_disk(folder)


def _make_contiguous(lens: Any) -> None:
    """sae-lens's readers leave some releases' weights transposed, and it cannot save those."""
    for weight in lens.parameters():
        weight.data = weight.data.contiguous()


def _record(folder: Path) -> dict[str, Any]:
    if not (file := folder / RECORD).exists():
        return {}
    record = dict(json.loads(file.read_bytes()))
    check_format(record.get("format"), FORMAT, file)
    weights = folder / "sae_weights.safetensors"
    if "checksum" in record and record["checksum"] != file_checksum(weights):
        raise InputError(
            f"{weights} is damaged, or was changed while its checksum was not. Copy it again or, "
            f"if you changed it on purpose, remove `checksum` from {RECORD}."
        )
    origin = record["origin"] and Origin(**record["origin"])
    return {"site": record["site"], "origin": origin, "trained_on": frozenset(record["trained_on"])}
