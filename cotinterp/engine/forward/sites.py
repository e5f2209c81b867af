"""Sites: TransformerLens names for the module boundaries of a plain transformers model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn

from cotinterp.engine.sites import HEADS, KINDS, STREAMS, SUBLAYER_KINDS, Site, parse_sites  # noqa: F401

Hidden = Float[Tensor, "batch position width"]
Tap = Callable[[Hidden], Hidden]
"""Sees a site's activation and returns it, or an edited copy."""


def is_foreign(hook: object) -> bool:
    """transformers' own hooks are idle unless hidden states are asked for, and do not count."""
    return not getattr(hook, "__module__", "").startswith("transformers.")


def have_foreign_hooks(modules: Iterable[nn.Module]) -> bool:
    """Whether any of these has a foreign hook, before or after its own pass."""
    tables = (table for m in modules for table in (m._forward_hooks, m._forward_pre_hooks))
    return any(is_foreign(hook) for table in tables for hook in table.values())


@contextmanager
def without_users_hooks(module: nn.Module) -> Iterator[None]:
    """Lift the user's hooks for a while. Those by which a library runs the model stay."""
    with ExitStack() as undo:
        for part in module.modules():
            for name in ("_forward_hooks", "_forward_pre_hooks"):
                table = getattr(part, name)
                kept = {key: hook for key, hook in table.items() if _is_a_librarys(hook)}
                if len(kept) < len(table):
                    undo.callback(setattr, part, name, table)
                    setattr(part, name, type(table)(kept))
        yield


def _is_a_librarys(hook: object) -> bool:
    home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return home.partition(".")[0] in ("torch", "transformers", "accelerate", "peft", "deepspeed")


def _on_input(
    tap: Tap, _: nn.Module, args: tuple, kwargs: dict[str, Any]
) -> tuple[tuple, dict[str, Any]]:
    if args:
        return (tap(args[0]), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": tap(kwargs["hidden_states"])}


def _on_output(tap: Tap, _: nn.Module, args: tuple, output: Any) -> Any:
    return (tap(output[0]), *output[1:]) if isinstance(output, tuple) else tap(output)


def tap_input(module: nn.Module, tap: Tap, hooks: ExitStack) -> None:
    hooks.enter_context(module.register_forward_pre_hook(partial(_on_input, tap), with_kwargs=True))


def tap_output(module: nn.Module, tap: Tap, hooks: ExitStack) -> None:
    hooks.enter_context(module.register_forward_hook(partial(_on_output, tap)))


def tap_order(site: Site) -> int:
    return (HEADS, KINDS[0], STREAMS, *KINDS[1:]).index(site.kind)


def on_streams(
    tap: Tap, active: int | None, streams: Float[Tensor, "stream batch position width"]
) -> Float[Tensor, "stream batch position width"]:
    """Show `tap` the `active` stream, as TransformerLens does, or else all of them as one."""
    if active is None:
        joined = tap(einops.rearrange(streams, "s b p w -> b p (s w)"))
        return einops.rearrange(joined, "b p (s w) -> s b p w", s=len(streams)).contiguous()
    return torch.stack([tap(own) if n == active else own for n, own in enumerate(streams)])


def swap_forward(module: nn.Module, forward: Callable[..., Any], hooks: ExitStack) -> None:
    """Give a module another `forward`, for as long as the hooks last."""
    own = vars(module)
    if "forward" in own:
        hooks.callback(own.update, forward=own["forward"])
    else:
        hooks.callback(own.pop, "forward")
    own["forward"] = forward


def tap_block(
    kind: str, block: nn.Module, sublayers: Mapping[str, nn.Module], tap: Tap, hooks: ExitStack
) -> None:
    """Attach `tap` to one site of a block. Taps must be attached in the order of `tap_order`."""
    if kind in ("resid_pre", STREAMS):
        tap_input(block, tap, hooks)
    elif kind == "resid_post":
        tap_output(block, tap, hooks)
    elif kind == HEADS:
        tap_input(sublayers[kind], tap, hooks)
    elif kind == "resid_mid":
        _tap_middle(block, sublayers["attn_out"], tap, hooks)
    else:
        tap_output(sublayers[kind], tap, hooks)


def _tap_middle(block: nn.Module, attention: nn.Module, tap: Tap, hooks: ExitStack) -> None:
    """No module sees both uses of the middle residual, so an edit goes in with the attention."""
    entered: list[Hidden] = []

    def remember(residual: Hidden) -> Hidden:
        entered.append(residual)
        return residual

    def through_attention(output: Hidden) -> Hidden:
        middle = entered.pop().to(output.device) + output
        edited = tap(middle)
        return output if edited is middle else output + (edited - middle)

    tap_input(block, remember, hooks)
    tap_output(attention, through_attention, hooks)
