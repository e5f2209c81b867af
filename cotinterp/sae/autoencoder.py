"""A sae-lens autoencoder, with the model, the site and the questions that it belongs to."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from cotinterp.engine.forward.sites import parse_sites
from cotinterp.engine.model import Model
from cotinterp.errors import InputError, writing_to
from cotinterp.probes.origin import Maker, Origin
from cotinterp.sae.names import same_model
from cotinterp.store.atomic import staged
from cotinterp.store.checksums import checksum, file_checksum
from cotinterp.store.sharing import path_remover, paths_in
from cotinterp.traces.edits import Edit, Where

FORMAT = 1
RECORD = "cotinterp.json"
"""Lies beside sae-lens's own two files, so that sae-lens reads the folder too."""
Rows = Float[Tensor, "token width"]
_CELLS_AT_ONCE = 1 << 24


@dataclass(frozen=True, eq=False, repr=False)
class SAE:
    """`load_sae` and `train_sae` make one.

    It computes on its own device in float32, and answers on the device of the activations.
    """

    lens: Any
    """The sae-lens module."""
    site: str
    name: str
    origin: Origin | None = None
    """None for one trained elsewhere, which knows its model by name at most."""
    trained_on: frozenset[str] = frozenset()
    """Digests of the questions, on which it is never scored."""

    def __repr__(self) -> str:
        return f"SAE({self.name!r}, {self.site}, {self.size} features of width {self.width})"

    @property
    def width(self) -> int:
        return self.lens.cfg.d_in

    @property
    def size(self) -> int:
        """How many features it has."""
        return self.lens.cfg.d_sae

    @property
    def centred(self) -> bool:
        """Whether it was trained on TransformerLens's centred weights.

        Centring takes each activation's own mean from it, which is done here on the way in. The
        other kinds of weight processing leave the five sites of a block as they are.
        """
        processing = self.lens.cfg.metadata.model_from_pretrained_kwargs or {}
        return bool(processing.get("center_writing_weights"))

    @cached_property
    def checksums(self) -> dict[str, str]:
        """Of each of its weights, whole."""
        return {name: checksum(weight) for name, weight in self.lens.state_dict().items()}

    @cached_property
    def digest(self) -> str:
        """Of its site and a sample of each weight, as every stored run has it."""
        total = sha256(self.site.encode())
        for weight in self.lens.state_dict().values():
            total.update(weight.flatten()[:: weight.numel() // 4093 + 1].cpu().numpy().tobytes())
        return total.hexdigest()[:16]

    def check(self, maker: Maker) -> None:
        """Refuse another model, by its weights or else its name, and then a site that it lacks."""
        other, named = Origin.of(maker), self.lens.cfg.metadata.model_name
        if self.origin is not None:
            self.origin.check(other, "SAE")
        elif named and not same_model(named, other.name):
            raise InputError(
                f"The SAE {self.name} was trained on {named}, not on {other.name}. To carry it "
                "over on purpose, use its `for_model`, or `any_model: true` in a config."
            )
        parse_sites(self.site, other.layers)
        if isinstance(maker, Model):
            self._check_width(maker.width)
            norms = (isinstance(part, nn.LayerNorm) for part in maker.module.modules())
            if self.centred and not any(norms):
                raise InputError(
                    f"The SAE {self.name} expects centred weights, and {other.name} cannot have "
                    "them: it has no LayerNorm."
                )

    def for_model(self, model: Maker) -> "SAE":
        """The same SAE, for another model such as a fine-tune. Its fit is still checked."""
        return replace(self, origin=Origin.of(model))

    @torch.no_grad()
    def encode(self, activations: Rows) -> Float[Tensor, "token feature"]:
        return self.lens.encode(self._taken(activations)).to(activations.device)

    @torch.no_grad()
    def analyse(self, activations: Rows) -> tuple[Float[Tensor, "token feature"], Rows]:
        """The features, and the error: what they leave of the activations. Both are float32."""
        taken = self._taken(activations)
        features = self.lens.encode(taken)
        error = taken - self.lens.decode(features)
        return features.to(activations.device), error.to(activations.device)

    def ablate(self, model: Model, features: Any, span: Where = "cot") -> Edit:
        """An edit that sets these features to zero, and keeps the others and the error."""
        self.check(model)
        return FeatureEdit.of(self, features, Edit.ablate(self.site, span=span))

    def patch(self, model: Model, features: Any, donor: Any, span: Where = "cot") -> Edit:
        """An edit that gives these features the values that they have in `donor` activations.

        The donor is one vector, or one row for each position. The rest is kept, error included.
        """
        self.check(model)
        return FeatureEdit.of(self, features, Edit.replace(self.site, donor, span))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """As a sae-lens folder, with a record of its model, site, questions and checksum."""
        path, origin = new_folder(folder), self.origin and self.origin.record()
        record = {"site": self.site, "origin": origin, "trained_on": sorted(self.trained_on)}
        with writing_to(path), staged(path) as stage:
            weights, config = self.lens.save_model(stage)
            settings = json.loads(config.read_bytes())
            config.write_text(json.dumps(path_remover(paths_in(settings))(settings)))
            record["checksum"] = file_checksum(weights)
            (stage / RECORD).write_text(json.dumps({"format": FORMAT} | record))

    def indices(self, features: Any) -> tuple[int, ...]:
        """Checked, from one feature or several. A mask is refused: it would read as 0 and 1."""
        given = features.tolist() if hasattr(features, "tolist") else features
        given = list(given) if isinstance(given, Iterable) else [given]
        whole = all(isinstance(f, Integral) and not isinstance(f, bool) for f in given)
        if not (given and whole and all(0 <= f < self.size for f in given)):
            raise InputError(f"Give some features from 0 to {self.size - 1}, not {given!r:.80}.")
        return tuple(dict.fromkeys(map(int, given)))

    @property
    def tokens_at_once(self) -> int:
        return max(1, _CELLS_AT_ONCE // self.size)

    def _taken(self, activations: Rows) -> Rows:
        self._check_width(activations.shape[-1])
        rows = activations.to(self.lens.device, torch.float32)
        return rows - rows.mean(dim=-1, keepdim=True) if self.centred else rows

    def _check_width(self, width: int) -> None:
        if width != self.width:
            raise InputError(
                f"The SAE {self.name} reads activations of width {self.width}, and those at "
                f"{self.site} have width {width}. It belongs to another model."
            )


@dataclass(frozen=True, eq=False)
class FeatureEdit(Edit):
    """x + decode(changed features) - decode(features), so that the error stays what it was.

    `values` are the donor's activations; with none, the features become zero.
    """

    sae: SAE
    features: tuple[int, ...]

    @staticmethod
    def of(sae: SAE, features: Any, whole: Edit) -> "FeatureEdit":
        """The part of an edit of the `whole` activation that lies in these features."""
        chosen = sae.indices(features)
        name = f"features {', '.join(map(str, chosen))} of the SAE {sae.name}"
        return FeatureEdit(whole.kind, whole.site, whole.values, whole.span, sae, chosen, name=name)

    def apply(self, old: Float[Tensor, "count width"], first: int) -> Float[Tensor, "count width"]:
        size, donors = self.sae.tokens_at_once, super().apply(old.float(), first)
        changes = map(self._change, old.split(size), donors.split(size))
        return (old + torch.cat(list(changes)).to(old.device)).to(old.dtype)

    @torch.no_grad()
    def _change(self, old: Rows, donor: Rows) -> Rows:
        """An SAE that normalizes its input remembers the scale from one encode to one decode."""
        lens, chosen, taken = self.sae.lens, list(self.features), self.sae._taken(old)
        new = 0 if self.values is None else lens.encode(self.sae._taken(donor))[:, chosen]
        features = lens.encode(torch.cat([taken, taken]))
        features[len(old) :, chosen] = new
        before, after = lens.decode(features).chunk(2)
        return after - before


def new_folder(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).expanduser().absolute()
    if path.is_file() or any(path.glob("*")):
        raise InputError(f"{path} is taken. Choose a new folder for the SAE.")
    return path
