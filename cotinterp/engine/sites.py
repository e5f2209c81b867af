"""Sites: TransformerLens names for the module boundaries of a plain transformers model."""

import re
from dataclasses import dataclass

from cotinterp.errors import InputError, unknown

KINDS = ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")
HEADS = "z"
"""The heads' outputs side by side, before the attention's projection. Only patching uses it."""
STREAMS = "streams"
"""All of a block's input streams side by side, in a model with several, such as Gemma 3n."""
SUBLAYER_KINDS = (HEADS, "attn_out", "resid_mid", "mlp_out")
_NAME = re.compile(r"blocks\.(\d+|\*)\.hook_(\w+)")


@dataclass(frozen=True)
class Site:
    layer: int
    kind: str

    def __str__(self) -> str:
        return f"blocks.{self.layer}.hook_{self.kind}"


def parse_sites(name: str, n_layers: int) -> list[Site]:
    """The site called `name`, or one a layer if `*` stands for the layer."""
    found = _NAME.fullmatch(name)
    if not found or found[2] not in KINDS:
        layer = number[0] if (number := re.search(r"\d+|\*", name)) else "0"
        error = unknown("site", name, (f"blocks.{layer}.hook_{kind}" for kind in KINDS))
        raise InputError(f"{error} Finer sites are on model.bridge.")
    if found[1] == "*":
        return [Site(layer, found[2]) for layer in range(n_layers)]
    if int(found[1]) >= n_layers:
        raise InputError(f"Unknown site {name!r}: the model's layers are 0 to {n_layers - 1}.")
    return [Site(int(found[1]), found[2])]
