"""Stand-ins for vLLM, SGLang and llama.cpp on loopback, which run a tiny model.

Each has its original's fields, order of filters and stop tokens. What a request leaves out is
filled in with a default that would change the trace.
"""

import threading
from contextlib import contextmanager
from functools import cache

import torch
import transformers as hf

import served
import tiny

KINDS = ("vllm", "sglang", "llamacpp")
DEFAULTS = {"temperature": 0.8, "top_k": 5, "top_p": 0.7, "min_p": 0.3, "max_tokens": 3, "seed": 1}
DEFAULTS |= {"repetition_penalty": 2.0, "repeat_penalty": 2.0, "ignore_eos": True}
ORDERS = {
    "vllm": ["temperature", "min_p", "top_k", "top_p"],
    "sglang": ["temperature", "top_p", "top_k", "min_p"],
    "llamacpp": ["penalties", "top_k", "top_p", "min_p", "temperature"],
}
_running = threading.Lock()


@cache
def weights(seed=0, noise=0.0):
    """A function from ids to the next logits of the tiny Llama, with `noise` in its head."""
    module = tiny.module("llama", seed)
    module.lm_head.weight.data += noise * torch.randn_like(module.lm_head.weight)

    @cache
    def logits(ids):
        with _running, torch.no_grad():
            return module(torch.tensor([ids]), use_cache=False).logits[0, -1]

    return logits


def filtered(logits, ids, request, order):
    for name in order:
        value = request.get(name)
        if name == "penalties":
            penalty = request["repeat_penalty" if "samplers" in request else "repetition_penalty"]
            warper = hf.RepetitionPenaltyLogitsProcessor(penalty)
        elif name == "temperature":
            warper = hf.TemperatureLogitsWarper(value or 1e-6)
        elif name == "top_k":
            warper = hf.TopKLogitsWarper(value if value > 0 else tiny.VOCAB)
        else:
            warper = {"top_p": hf.TopPLogitsWarper, "min_p": hf.MinPLogitsWarper}[name](value)
        logits = warper(torch.tensor([ids]), logits[None])[0]
    return logits


def decodes(ids):
    return "\ufffd" not in tiny.tokenizer("llama").decode(ids)


class Mock:
    """A server's state, which a test may change while it runs.

    `before(request)` may answer a request for a segment in its place, and `after(reply)` may
    change any completion. `dead` makes it hang up on everything.
    """

    def __init__(self, kind, logits):
        self.kind, self.logits = kind, logits
        self.models, self.context, self.ends = ["tiny"], 4096, {tiny.EOS}
        self.key, self.dead, self.before, self.after = None, False, None, None
        self.paths, self.segments, self.checks = [], [], 0

    def answer(self, path, request, key):
        self.paths.append(path)
        if self.dead:
            return None
        if self.key and key != f"Bearer {self.key}":
            return 401, {"error": f"{key} is wrong"}
        if path == "/v1/models":
            self.checks += 1
            return 200, {"data": [{"id": name, "owned_by": self.kind} for name in self.models]}
        if path == "/props" and self.kind == "llamacpp":
            return 200, {"total_slots": 2}
        wanted = "/completion" if self.kind == "llamacpp" else "/v1/completions"
        if path != wanted or request["model"] not in self.models:
            return 404, {}
        if not (request.get("logprobs") or request.get("n_probs")):
            self.segments.append(request)
            if self.before and (answered := self.before(request)):
                return answered
        complete = self.llama_cpp if self.kind == "llamacpp" else self.completions
        status, reply = complete(DEFAULTS | request)
        if self.after and status == 200:
            self.after(reply)
        return None if self.dead else (status, reply)

    def write(self, request, order, ends, tokens):
        ids, scores = list(request["prompt"]), []
        generator = torch.Generator().manual_seed(request["seed"])
        while len(scores) < tokens and not (scores and ids[-1] in ends):
            logits = self.logits(tuple(ids))
            chances = filtered(logits, ids, request, order).softmax(-1)
            ids.append(int(torch.multinomial(chances, 1, generator=generator)))
            scores.append(float(logits.log_softmax(-1)[ids[-1]]))
        return ids[len(request["prompt"]) :], scores

    def completions(self, request):
        prompt, named = request["prompt"], request.get("stop_token_ids", [])
        if len(prompt) + request["max_tokens"] > self.context:
            return 400, {"message": f"This model's maximum context length is {self.context}."}
        if self.kind == "sglang" and request["top_k"] == 0:
            return 400, {"message": "top_k must be -1 (disable) or at least 1, got 0."}
        ends = set() if request["ignore_eos"] else {*self.ends, *named}
        order = ["penalties", *ORDERS[self.kind]]
        ids, scores = self.write(request, order, ends, request["max_tokens"])
        stop = ids[-1] if ids[-1] in ends else None
        choice = {"text": "?", "finish_reason": "length" if stop is None else "stop"}
        if self.kind == "sglang":
            choice["matched_stop"] = stop
        else:
            choice["stop_reason"] = None if stop == tiny.EOS else stop
        if request.get("return_token_ids"):
            choice |= {"token_ids": ids, "prompt_token_ids": prompt}
        choice["logprobs"] = {"token_logprobs": scores} if request.get("logprobs") else None
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
        return 200, {"choices": [choice], "usage": usage}

    def llama_cpp(self, request):
        room = self.context - len(request["prompt"])
        if room <= 0:
            return 400, {"error": {"message": "request exceeds the available context size"}}
        order = request.setdefault("samplers", ORDERS["llamacpp"])
        ends = set() if request["ignore_eos"] else self.ends
        ids, scores = self.write(request, order, ends, min(request["max_tokens"], room))
        if not decodes(ids) and "chat_parser" not in request:
            return 500, {"error": {"message": "Failed to parse input at pos 0"}}
        reply = {"tokens": ids if request.get("return_tokens") else []}
        reply |= {"tokens_evaluated": len(request["prompt"]), "truncated": len(ids) == room}
        if request.get("n_probs"):
            entries = [{"id": i, "logprob": score} for i, score in zip(ids, scores, strict=True)]
            reply["completion_probabilities"] = [e for e in entries if decodes([e["id"]])]
        return 200, reply


@contextmanager
def mock_server(kind="vllm", logits=None):
    mock = Mock(kind, logits or weights())
    with served.listening(mock.answer) as mock.url:
        yield mock


def brisk(monkeypatch):
    """Makes segments, checks and pauses short."""
    from cotinterp.engine.server import check, rollouts

    monkeypatch.setattr(rollouts, "SEGMENT", 4)
    monkeypatch.setattr(rollouts, "SEGMENT_WITH_STOP_STRINGS", 3)
    monkeypatch.setattr(rollouts, "FIRST_PAUSE", 0.002)
    monkeypatch.setattr(check, "REPLY_TOKENS", 5)
    monkeypatch.setattr(check, "QUESTIONS", ("a",))
