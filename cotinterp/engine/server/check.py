"""Whether a server's model is the local one, by the log-probabilities of what it samples.

The server samples a few short replies at a temperature of 1 with no filter, where every server
reports the model's own probabilities. The local model scores the same ids. The gap is the mean of
|log P_server(token) - log P_local(token)|, which rounding keeps small and other weights do not.

Most of the prompts are fixed and open-ended, since on a predictable reply all models agree. One is
from the work in hand, where a narrow fine-tune or another position scaling would show.
"""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from cotinterp.engine.codec import Codec
from cotinterp.engine.decode.sampling import Sampling
from cotinterp.engine.forward import scoring
from cotinterp.engine.forward.network import Network
from cotinterp.engine.server.client import RequestError
from cotinterp.engine.server.connection import Connection
from cotinterp.engine.server.dialects import Query, Segment

QUESTIONS = (
    "Tell a short story about a lighthouse.",
    "How would you estimate the number of bakers in a city?",
    "Is it ever right to break a promise? Explain.",
)
REPLY_TOKENS = 32
_LARGEST_DIFFERENCE = 1.0
"""A token counts for no more than this, since rounding can send one to another expert."""
_RETRIES = 2


def check_model(
    connection: Connection,
    network: Network,
    codec: Codec,
    stop_ids: Collection[int],
    prompt: Sequence[int],
) -> float:
    """Return the server's gap, or refuse it if that is above its tolerance.

    It costs four short requests, and a local pass over each of them.
    """
    if codec.tokenizer is None:
        prompts = [[(first + n) % connection.vocabulary for n in range(8)] for first in (1, 9, 17)]
    else:
        prompts = [codec.prompt_ids(question) for question in QUESTIONS]
    tokens = min(REPLY_TOKENS, (network.context or 2 * REPLY_TOKENS) // 2)
    room = network.context - tokens if network.context else None
    queries = [
        Query(ids[:room], tokens, Sampling(1.0), seed, stop_ids, scored=True)
        for seed, ids in enumerate([*prompts, prompt], start=1)
    ]
    with ThreadPoolExecutor(connection.concurrency) as pool:
        segments = list(pool.map(lambda query: _reply(connection, query), queries))
    *fixed, own = (_differences(network, q, s) for q, s in zip(queries, segments, strict=True))
    pooled = [difference for differences in fixed for difference in differences]
    if not pooled:
        raise connection.refusal("it returns no log-probabilities, so its model cannot be checked")
    # A reply of a token or two is too little to judge by, so it counts in proportion.
    gap = max(sum(pooled) / len(pooled), sum(own) / tokens)
    if not gap <= connection.server.tolerance:
        raise connection.refusal(
            f"its model {connection.model!r} is not the local one. Their log-probabilities differ "
            f"by {gap:.3f} a token, and {connection.server.tolerance:g} is allowed for rounding. "
            "Serve the same weights in 16 bits. To accept a coarser copy, raise the server's "
            "`tolerance`"
        )
    return gap


def _reply(connection: Connection, query: Query) -> Segment | None:
    """Return the server's reply, or None if the prompt does not fit its context."""
    try:
        return connection.complete(query, min(_RETRIES, connection.server.retries))
    except RequestError as error:
        if error.too_long:
            return None
        raise


def _differences(network: Network, query: Query, segment: Segment | None) -> list[float]:
    """Return how far the two log-probabilities lie apart, for each token that was scored."""
    if segment is None:
        return []
    before = [len(query.prompt) - 1 + index for index in range(len(segment.ids))]
    local = scoring.logits_at(network, [*query.prompt, *segment.ids], before, []).log_softmax(-1)
    if local.isnan().any():
        raise network.not_finite()
    differences = []
    for index, token in enumerate(segment.ids):
        if isinstance(served := segment.log_probs.get(index), float | int):
            differences.append(min(abs(served - float(local[index, token])), _LARGEST_DIFFERENCE))
    return differences
