"""The names by which an SAE's config knows its model and its site."""

import re

from cotinterp.engine.forward.sites import KINDS
from cotinterp.errors import InputError

_SITE = re.compile(rf"blocks\.(\d+)\.hook_({'|'.join(KINDS)})")
_OTHER_SPELLINGS = {
    r"blocks\.(\d+)\.hook_in": "resid_pre",
    r"blocks\.(\d+)\.hook_out": "resid_post",
    r"(?:model\.(?:language_model\.)?layers|gpt_neox\.layers|transformer\.h)\.(\d+)": "resid_post",
}


def same_model(first: str, second: str) -> bool:
    """Whether two names differ only in owner, in case, or as TransformerLens's alias does."""
    from transformer_lens.tools.model_registry.registry_io import resolve_model_alias

    names = (resolve_model_alias(name) or name for name in (first, second))
    return len({name.rstrip("/").rpartition("/")[2].casefold() for name in names}) == 1


def site_of(recorded: str | None, given: str | None, name: str) -> str:
    """The site that the user gives must be the recorded one, if there is a record."""
    if not (recorded or given):
        raise InputError(f"The SAE {name} does not say which site it reads. Give its `site`.")
    sites = [_spelled(site, name) for site in (recorded, given) if site]
    if _as_input(sites[0]) != _as_input(sites[-1]):
        raise InputError(f"The SAE {name} was trained on {recorded}, not on {given}.")
    return sites[-1]


def same_kind(site: str, layers: int) -> list[str]:
    """The same place in every layer."""
    return [f"blocks.{layer}.{site.rpartition('.')[2]}" for layer in range(layers)]


def _spelled(site: str, name: str) -> str:
    for pattern, kind in _OTHER_SPELLINGS.items():
        if found := re.fullmatch(pattern, site):
            return f"blocks.{found[1]}.hook_{kind}"
    if not _SITE.fullmatch(site):
        raise InputError(
            f"The SAE {name} cannot be used at {site!r}. A site is blocks.N.hook_ and one of: "
            f"{', '.join(KINDS)}."
        )
    return site


def _as_input(site: str) -> str:
    """A block's output is the next one's input."""
    _, layer, hook = site.split(".")
    return f"blocks.{int(layer) + 1}.hook_resid_pre" if hook == "hook_resid_post" else site
