"""The batched sampler, against transformers' filters and against the distribution itself."""

import pytest
import torch
import transformers as hf
from scipy.stats import chisquare, kstest

from cotinterp.engine.decode import sampling
from cotinterp.engine.decode.sampling import Sampling

DRAWS = 20_000
LOGITS = 1.5 * torch.randn(1, 45, generator=torch.Generator().manual_seed(0))


def draws(settings, by):
    counted, fixed = torch.arange(DRAWS), torch.full((DRAWS,), 7)
    keys, positions = (counted, fixed) if by == "key" else (fixed, counted)
    return settings.choose(LOGITS.expand(DRAWS, -1), keys, positions).bincount(minlength=45)


@pytest.mark.parametrize("by", ["key", "position"])
@pytest.mark.parametrize(
    "filters",
    [{}, {"top_p": 0.95}, {"top_p": 0.4}, {"top_k": 9, "top_p": 0.8}, {"top_p": 0.9, "min_p": 0.1}],
)
def test_draws_follow_what_transformers_would_sample_from(filters, by):
    scores = LOGITS / 1.3
    warpers = hf.TopKLogitsWarper, hf.TopPLogitsWarper, hf.MinPLogitsWarper
    for name, warper in zip(("top_k", "top_p", "min_p"), warpers, strict=True):
        scores = warper(filters[name])(None, scores) if name in filters else scores
    expected = DRAWS * scores[0].double().softmax(dim=0)
    kept, found = expected > 0, draws(Sampling(1.3, **filters), by)
    assert kept.sum() > 1 and not found[~kept].any()
    assert chisquare(found[kept], expected[kept]).pvalue > 0.001
    colder = draws(Sampling(1.1, **filters), by)[kept]
    assert chisquare(colder, expected[kept]).pvalue < 0.001 or filters.get("top_p") == 0.4


def test_a_draw_depends_on_its_own_row_alone_and_survives_rounding():
    stream = torch.Generator().manual_seed(0)
    logits, keys = 3 * torch.randn(64, 5000, generator=stream), torch.arange(64) - 2**62
    settings, positions = Sampling(0.9, 0.95), torch.arange(64) * 500
    together = settings.choose(logits, keys, positions)
    alone = [settings.choose(logits[[n]], keys[[n]], positions[[n]]) for n in range(64)]
    assert torch.equal(torch.cat(alone), together) and (together != logits.argmax(-1)).any()
    rounded = logits + 1e-5 * torch.randn(logits.shape, generator=stream)
    assert torch.equal(settings.choose(rounded, keys, positions), together)


def test_the_random_numbers_are_splitmix64():
    def mixed(state):
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state = (state ^ state >> shift) * factor % 2**64
        return state

    assert mixed(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF  # its first output from a seed of 0
    waits = sampling._exponentials(torch.tensor([-5]), torch.tensor([3]), 4000)[0]
    states = ((-5 + (3 * 4000 + n) * 0x9E3779B97F4A7C15) % 2**64 for n in range(4000))
    uniform = torch.tensor([mixed(state) / 2**64 for state in states])
    assert torch.allclose(-torch.expm1(-waits), uniform, atol=1e-6)
    assert kstest(waits, "expon").pvalue > 0.01


def test_tokens_that_tie_at_the_edge_of_the_nucleus_are_all_in_it():
    logits = torch.tensor([[3.0, 1, 1, 1, -4]]).expand(400, -1)
    chosen = Sampling(1.0, 0.75).choose(logits, torch.arange(400), torch.zeros(400).long())
    assert set(chosen.tolist()) == {0, 1, 2, 3}
