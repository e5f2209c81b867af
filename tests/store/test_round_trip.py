"""Whatever text, cases and activations go into a run folder come out of it again."""

from dataclasses import replace

import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import cotinterp as ci
from cotinterp.runs import folder
from cotinterp.store.shards import writing_shard
from cotinterp.traces.imported import Written, text_trace

AWKWARD = ["None", "NA", "null", "007", "1e3", "no", "", " ", "\0", "\x85", "\r\n", "é", "🙂"]
TEXT = st.sampled_from(AWKWARD) | st.text("a0 .\"'\\\n\t:#-é日", max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=3,
)
MAPPINGS = st.dictionaries(TEXT, VALUES, max_size=2)
CASES = st.builds(  # the fields only: checking a `Case` draws from `random`, which hypothesis bans
    dict,
    question_id=TEXT,
    dataset=TEXT,
    options=st.none() | st.tuples(TEXT, TEXT),
    hint_text=st.none() | TEXT,
    known_steps=st.lists(TEXT, max_size=2).map(tuple),
    extra=MAPPINGS,
)
PARTS = ["<think>", "</think>", "<tool_call>", "Hm. ", "\n", "The answer is (B)."]
COMPLETIONS = st.lists(st.sampled_from(PARTS) | TEXT, max_size=6).map("".join)
TURNS = st.tuples(COMPLETIONS, TEXT, CASES)
ROWS = st.dictionaries(st.sampled_from(["a", "b@cot"]), st.integers(0, 3))
TRACES = st.tuples(st.lists(TURNS, min_size=1, max_size=2), st.booleans(), ROWS, MAPPINGS)


def trace_of(turns, with_ids, rows, context):
    *earlier, last = (
        text_trace(Written(text, prompt=asked), ci.Case(**case)) for text, asked, case in turns
    )
    return replace(
        last,
        ids=tuple(range(len(last.tokens))) if with_ids else (),
        earlier=tuple(earlier),
        context=context,
        activations={key: torch.randn(count, 2) for key, count in rows.items()},
    )


@settings(max_examples=40, phases=[Phase.generate])  # shrinking a failure takes minutes
@given(st.lists(st.lists(TRACES, min_size=1, max_size=3), min_size=1, max_size=2), MAPPINGS)
def test_a_run_folder_gives_back_what_it_was_given(tmp_path_factory, drawn, config):
    torch.manual_seed(0)
    path, shards = (
        tmp_path_factory.mktemp("run"),
        [[trace_of(*t) for t in shard] for shard in drawn],
    )
    folder.create_run(path, config, {"shards": len(shards)})
    for index, shard in enumerate(shards):
        with writing_shard(folder.shard_path(path, index)) as writer:
            writer.write_traces([writer.spill(trace) for trace in shard])
    run, written = ci.open_run(path), [trace for shard in shards for trace in shard]
    assert run.finished and run.config == config and run.traces == written
    for old, new in zip(written, run.traces, strict=True):
        assert new.context == old.context
        torch.testing.assert_close(dict(new.activations), dict(old.activations), atol=0, rtol=0)
