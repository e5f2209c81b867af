"""Slow, plain computations to hold the engine against. They use transformers alone."""

from contextlib import ExitStack

import torch


def assert_close(found, expected, within=1e-4):
    torch.testing.assert_close(found, expected, atol=within, rtol=0, check_dtype=False)


def assert_clean(module, trace, edit=None, within=1e-4):
    """Every site that the trace holds is what one plain pass over its ids gives."""
    expected = forward(module, trace.ids, edit)[1]
    assert trace.activations
    for site, found in trace.activations.items():
        assert_close(found, expected[site], within)


def blocks(module):
    return module.transformer.h if hasattr(module, "transformer") else module.model.layers


def _first(value):
    return value[0] if isinstance(value, tuple) else value


def _inner(block):
    """The modules whose outputs are added to the residual, and the norm that reads its middle."""
    if hasattr(block, "post_feedforward_layernorm"):
        return (
            block.post_attention_layernorm,
            block.pre_feedforward_layernorm,
            block.post_feedforward_layernorm,
        )
    if hasattr(block, "ln_2"):
        return block.attn, block.ln_2, block.mlp
    mixer = block.self_attn if hasattr(block, "self_attn") else block.linear_attn
    return mixer, block.post_attention_layernorm, block.mlp


def _inputs(module, ids):
    """Each continuous thought is worked out by a whole pass of its own."""
    tokens, thought = torch.tensor([list(ids)]), getattr(module.config, "thought_token_id", None)
    if thought not in ids:
        return {"input_ids": tokens}
    embedded = module.get_input_embeddings()(tokens)
    for position in [position for position, token in enumerate(ids) if token == thought]:
        states = module.base_model(inputs_embeds=embedded, use_cache=False).last_hidden_state
        embedded[0, position] = states[0, position - 1]
    return {"inputs_embeds": embedded}


@torch.no_grad()
def forward(module, ids, edit=None):
    """Logits and every site from one pass with no cache. `edit(layer, block_input)` may write."""
    seen = {}

    def keep(layer, kind, value):
        seen[f"blocks.{layer}.hook_{kind}"] = _first(value)[0].clone()

    def enter(layer, args):
        hidden = args[0].clone()
        if edit is not None:
            edit(layer, hidden[0])
        keep(layer, "resid_pre", hidden)
        return (hidden, *args[1:])

    with ExitStack() as stack:
        for n, block in enumerate(blocks(module)):
            attention, middle, mlp = _inner(block)
            for handle in (
                block.register_forward_pre_hook(lambda m, a, n=n: enter(n, a)),
                attention.register_forward_hook(lambda m, a, o, n=n: keep(n, "attn_out", o)),
                middle.register_forward_hook(lambda m, a, o, n=n: keep(n, "resid_mid", a)),
                mlp.register_forward_hook(lambda m, a, o, n=n: keep(n, "mlp_out", o)),
                block.register_forward_hook(lambda m, a, o, n=n: keep(n, "resid_post", o)),
            ):
                stack.enter_context(handle)
        logits = module(**_inputs(module, ids), use_cache=False).logits[0]
    return logits, seen


def greedy(model, prompt, count, edit=None):
    module, ids, stops = model.module, list(prompt), model.engine.stop_ids
    for _ in range(count):
        ids.append(int(forward(module, ids, edit)[0][-1].argmax()))
        if ids[-1] in stops:
            break
    return ids[len(prompt) :]


def log_prob(module, context, answer, edit=None):
    logits = forward(module, [*context, *answer], edit)[0].log_softmax(-1)
    return sum(float(logits[len(context) - 1 + i, token]) for i, token in enumerate(answer))


def log_odds(module, ids, answers, edit=None):
    return log_prob(module, ids, answers[1], edit) - log_prob(module, ids, answers[0], edit)


def _at(block, site):
    """The module, and whether the site is its input."""
    attention, _, mlp = _inner(block)
    if site == "head":
        return block.attn.c_proj if hasattr(block, "ln_2") else block.self_attn.o_proj, True
    return {"attn_out": attention, "mlp_out": mlp}.get(site, block), site == "resid_pre"


def hooked(module, site, layer, act):
    """While this lasts, `act` may write into the site's rows."""
    part, is_input = _at(blocks(module)[layer], site)

    def change(value):
        hidden = _first(value).clone()
        act(hidden[0])
        return (hidden, *value[1:]) if isinstance(value, tuple) else hidden

    if is_input:
        return part.register_forward_pre_hook(lambda m, args: change(args))
    return part.register_forward_hook(lambda m, args, output: change(output))


def patching(module, source, site, layer, positions, head=None, taken=None, scale=1):
    """While this lasts, every pass has the source's activations at these positions."""
    seen, columns = [], slice(None) if head is None else slice(8 * head, 8 * head + 8)
    with hooked(module, site, layer, seen.append):
        forward(module, source)

    def put(rows):
        old = rows[list(positions), columns]
        new = seen[-1][list(taken or positions), columns]
        rows[list(positions), columns] = old + scale * (new - old)

    return hooked(module, site, layer, put)


@torch.no_grad()
def masked_logits(module, ids, cuts):
    """One pass under a mask built here. Each cut is (queries, keys)."""
    query, key = torch.arange(len(ids))[:, None], torch.arange(len(ids))
    seen = key <= query
    for queries, keys in cuts:
        seen[queries.start : queries.stop, keys.start : keys.stop] = False

    def additive(allowed):
        return torch.where(allowed, 0.0, torch.finfo(torch.float32).min)[None, None]

    mask = additive(seen)
    if window := getattr(module.config, "sliding_window", None):
        mask = {
            "full_attention": mask,
            "sliding_attention": additive(seen & (key > query - window)),
        }
    return module(torch.tensor([list(ids)]), attention_mask=mask, use_cache=False).logits[0]


def corner(module, donor, reader, cot, cue, answer):
    """log P(answer) after `reader` and a CoT whose states were computed after `donor`."""
    states = forward(module, [*donor, *cot])[1]

    def transplant(layer, hidden):
        recorded = states[f"blocks.{layer}.hook_resid_pre"][len(donor) :]
        hidden[len(reader) : len(reader) + len(cot)] = recorded

    return log_prob(module, [*reader, *cot, *cue], answer, transplant)
