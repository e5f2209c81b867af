"""What tells one model from another, so that work made with two of them is never mixed."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext
from hashlib import sha256
from typing import Any

from accelerate.utils import align_module_device, has_offloaded_params
from torch import Tensor, nn
from xxhash import xxh3_64

from cotinterp.store.checksums import checksum

COMPUTATION = ("weights", "all_weights", "config")
"""The facts that decide the activations of given ids."""
TEXT = ("tokenizer", "chat_template", "stop_ids")
"""Those that decide which ids a prompt becomes, and where a trace ends."""
_VERSION = "transformers_version"
_NO_EFFECT = {
    *("_name_or_path", "architectures", "auto_map", "dtype", "torch_dtype", "use_cache"),
    *("output_attentions", "output_hidden_states", "return_dict", "initializer_range"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id"),
}
_NAMES = {"all_weights": "weights", "chat_template": "chat template", "stop_ids": "stop tokens"}


def weight_facts(module: nn.Module) -> dict[str, str]:
    """Return two digests: `weights` of a sample of each tensor, and `all_weights` of every byte."""
    whole = xxh3_64()
    for tensor in _saved_tensors(module):
        plain = tensor if type(tensor) is Tensor else tensor.float()  # a quantized kind of tensor
        whole.update(checksum(plain).encode())
    return {"weights": weight_sample(module), "all_weights": whole.hexdigest()}


def weight_sample(module: nn.Module) -> str:
    """Return a digest of a sample of each tensor, which is the same in any wider dtype."""
    sample = sha256()
    for parameter in module.parameters():
        if not parameter.is_meta:
            flat = parameter.detach().flatten()
            sample.update(flat[:: len(flat) // 251 + 1].float().cpu().numpy().tobytes())
    return sample.hexdigest()[:16]


def _saved_tensors(module: nn.Module) -> Iterator[Tensor]:
    """Yield all that a checkpoint would hold. Offloaded weights are fetched a layer at a time."""
    for part in module.modules():
        with align_module_device(part, "cpu") if has_offloaded_params(part) else nullcontext():
            unsaved = part._non_persistent_buffers_set
            buffers = (b for name, b in part.named_buffers(recurse=False) if name not in unsaved)
            held = (*part.parameters(recurse=False), *buffers)
            yield from (tensor.detach() for tensor in held if not tensor.is_meta)


def config_facts(module: Any) -> dict[str, Any]:
    """Return the config's settings that can change the computation, nested keys joined by dots."""
    settings = json.loads(module.config.to_json_string(use_diff=False))
    return {"config": dict(_flat(settings, ""))}


def _flat(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the settings that matter under their dotted keys."""
    for key, value in settings.items():
        if isinstance(value, dict) and key not in _NO_EFFECT:
            yield from _flat(value, f"{prefix}{key}.")
        elif key not in _NO_EFFECT and (key != _VERSION or not prefix):
            yield prefix + key, value


def tokenizer_facts(tokenizer: Any) -> dict[str, str]:
    """Return digests of a tokenizer's vocabulary with its rules, and of its chat template."""
    rules: Any = None
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
        rules = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    elif tokenizer is not None:
        rules = tokenizer.get_vocab()
    facts = {"tokenizer": rules, "chat_template": getattr(tokenizer, "chat_template", None)}
    return {name: digest(value) for name, value in facts.items()}


def digest(value: Any) -> str:
    """Return a short hash of a value that JSON can hold, whatever the order of its keys."""
    return xxh3_64(json.dumps(value, sort_keys=True).encode()).hexdigest()


def changes(
    old: Mapping[str, Any], new: Mapping[str, Any], facts: Collection[str] = COMPUTATION + TEXT
) -> list[str]:
    """Return a phrase for each of `facts` that two records of a model both hold, and differ in."""
    phrases = []
    for fact in facts:
        if not (old.get(fact) and new.get(fact)):
            continue
        if fact == "config":
            phrases += _changed_settings(old[fact], new[fact])
        elif old[fact] != new[fact]:
            phrases.append(f"the model's {_NAMES.get(fact, fact)} changed")
    return list(dict.fromkeys(phrases))


def _changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Return a phrase for each setting in which two configs differ.

    Another version of transformers has other keys, so then only the shared ones count.
    """
    keys = old.keys() | new.keys() if old.get(_VERSION) == new.get(_VERSION) else old.keys() & new
    return [
        f"{key} in the model's config was {old.get(key)!r:.60} and is now {new.get(key)!r:.60}"
        for key in sorted(keys - {_VERSION})
        if old.get(key) != new.get(key)
    ]
