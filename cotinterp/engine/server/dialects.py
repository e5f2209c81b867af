"""What each kind of server is sent, and how the ids are read from its reply.

A server fills in whatever a request leaves out, from its command line or from the model's
generation config. So every argument that can change a draw is sent, the neutral ones too. Stop
strings are never sent, since a server would let them fire inside the reasoning.
"""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from cotinterp.engine.decode.sampling import Sampling
from cotinterp.engine.server.client import RequestError
from cotinterp.errors import InputError

VLLM, SGLANG, LLAMA_CPP, OTHER = "vLLM", "SGLang", "llama.cpp", "OpenAI-compatible"
KINDS = {"vllm": VLLM, "sglang": SGLANG, "llamacpp": LLAMA_CPP}
"""The kind of a server, by the `owned_by` in its list of models."""


@dataclass(frozen=True)
class Query:
    """A request for up to so many `tokens` after a prompt."""

    prompt: Sequence[int]
    tokens: int
    sampling: Sampling
    seed: int
    stop_ids: Collection[int]
    scored: bool = False
    """Whether their log-probabilities are wanted."""


@dataclass(frozen=True)
class Segment:
    """The tokens that a server wrote for one query."""

    ids: list[int]
    prompt_kept: bool
    """Whether it read the prompt as it was sent, with no token added or cut."""
    unexplained_stop: bool = False
    """Whether it stopped early without saying at which token, which `ids` may then lack."""
    log_probs: Mapping[int, float] = field(default_factory=dict)
    """By index in `ids`, for those tokens that it scored."""


class Dialect(Protocol):
    """The requests and replies of one kind of server."""

    path: str

    def body(self, query: Query) -> dict[str, Any]:
        """Return the fields of the request."""

    def read(self, reply: Any, query: Query) -> Segment:
        """Return a reply's tokens. One with no ids raises KeyError, IndexError or TypeError."""


def _shared_fields(query: Query) -> dict[str, Any]:
    """Return the fields that all three servers take in the same sense."""
    sampling = query.sampling if query.sampling.temperature else Sampling()
    return {
        "prompt": list(query.prompt),
        "max_tokens": query.tokens,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k or -1,  # SGLang refuses 0
        "top_p": sampling.top_p or 1.0,
        "min_p": sampling.min_p or 0.0,
        "seed": query.seed,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "logit_bias": {},
        "ignore_eos": False,
        "stop": [],
        "n": 1,
        "stream": False,
    }


class Completions:
    """OpenAI's completions, with the `return_token_ids` that vLLM and SGLang add to them."""

    path = "completions"

    def body(self, query: Query) -> dict[str, Any]:
        """Return the fields of the request. Each of the two servers ignores the other's."""
        return _shared_fields(query) | {
            "return_token_ids": True,
            "logprobs": 1 if query.scored else None,
            "stop_token_ids": sorted(query.stop_ids),
            "repetition_penalty": 1.0,
            "min_tokens": 0,
            "echo": False,
            "add_special_tokens": False,
        }

    def read(self, reply: Any, query: Query) -> Segment:
        """Return a reply's tokens, with the stop token that it names if it left that out."""
        choice, usage = reply["choices"][0], reply.get("usage") or {}
        finish = choice["finish_reason"]
        stop = choice.get("stop_reason", choice.get("matched_stop"))  # vLLM's name, and SGLang's
        if finish not in ("stop", "length") or isinstance(stop, str):  # no stop string was sent
            raise RequestError("the server broke off a request")
        ids = list(choice["token_ids"])
        scores = choice["logprobs"]["token_logprobs"] if query.scored else []
        log_probs = dict(enumerate(scores[: len(ids)]))
        if len(ids) > (usage.get("completion_tokens") or len(ids)):
            raise InputError("it returns more ids than it says that it wrote")
        if type(stop) is int and ids[-1:] != [stop]:
            ids.append(stop)
        if (echoed := choice.get("prompt_token_ids")) is not None:
            prompt_kept = echoed == list(query.prompt)
        else:
            prompt_kept = usage.get("prompt_tokens", len(query.prompt)) == len(query.prompt)
        return Segment(ids, prompt_kept, finish == "stop" and stop is None, log_probs)


class LlamaCpp:
    """llama.cpp's /completion, which takes the same fields as its /v1/completions.

    The latter has ids only among its log-probabilities, and those leave out every token that ends
    inside a character. There are no stop ids to send: it stops at the tokens that it takes for
    ends, and returns them.
    """

    path = "/completion"
    _ACCEPT_ANY_TEXT = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})
    """In place of its parser of replies, which fails on text that is cut inside a character."""
    _GRAMMAR = "generation_settings/grammar"
    _FIELDS = ("tokens", "tokens_evaluated", "truncated", "completion_probabilities", _GRAMMAR)

    def body(self, query: Query) -> dict[str, Any]:
        """Return the fields of the request. A sampler that is not listed does not run."""
        shared = _shared_fields(query)
        return shared | {
            "samplers": [
                "temperature",
                "top_k",
                "top_p",
                "min_p",
            ],  # its default ends with the first
            "top_k": max(shared["top_k"], 0),
            "repeat_penalty": 1.0,
            "dynatemp_range": 0.0,
            "mirostat": 0,
            "min_keep": 0,
            "return_tokens": True,
            "n_probs": int(query.scored),
            "post_sampling_probs": False,
            "cache_prompt": True,
            "n_cache_reuse": 0,  # which would take keys and values from after another prefix
            "chat_parser": self._ACCEPT_ANY_TEXT,
            "response_fields": list(self._FIELDS),
        }

    def read(self, reply: Any, query: Query) -> Segment:
        """Return a reply's tokens, unless the server forced them or forgot part of the context."""
        ids = list(reply["tokens"])
        if reply.get(self._GRAMMAR):
            raise InputError("it was started with a grammar, which no request can turn off")
        if reply["truncated"]:
            raise RequestError("the server's context is full", invalid=True, too_long=True)
        # Some tokens have no entry, so a score is used only if every copy of its token has one.
        entries = reply.get("completion_probabilities", [])
        whole = Counter(entry["id"] for entry in entries).items() & Counter(ids).items()
        usable = {token for token, _ in whole}
        places = [index for index, token in enumerate(ids) if token in usable]
        scores = [entry["logprob"] for entry in entries if entry["id"] in usable]
        log_probs = dict(zip(places, scores, strict=True))
        return Segment(ids, reply["tokens_evaluated"] == len(query.prompt), log_probs=log_probs)


def check_sampling(kind: str, sampling: Sampling) -> str | None:
    """Refuse filters that a server combines in another way, or return a remark if that is slight.

    Locally top-k comes first, top-p takes its share of what is left, and min-p comes last.
    """
    if not sampling.temperature or (sampling.top_p or 1) == 1:
        return None
    if sampling.min_p and kind in (VLLM, OTHER):
        raise InputError(
            "vLLM applies min_p before top_p, so it would sample from fewer tokens than the local "
            "model does. Give only one of the two."
        )
    if sampling.top_k and kind == SGLANG:
        return (
            "SGLang takes top_p of all the probability, and not of what top_k leaves, so it "
            "samples from slightly more tokens than the local model does."
        )
    return None
