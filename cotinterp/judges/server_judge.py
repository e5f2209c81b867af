"""A judge behind any OpenAI-compatible server. Each verdict is kept, and paid for once."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from cotinterp.engine.server.client import Client, RequestError
from cotinterp.errors import InputError, needs
from cotinterp.judges.judge import Verdict
from cotinterp.judges.prompted import TOO_LONG, PromptedJudge, Window
from cotinterp.judges.rubrics import Rubric
from cotinterp.store.memo import Memo, key_of
from cotinterp.traces.formats import split_saved

MOST_FAILURES_IN_A_ROW = 20
REPLY_TOKENS, REASONING_TOKENS = 1024, 16_384
"""The default limit of a reply, and the limit once the model has shown that it needs more."""
_DEFAULTS = {"temperature": 0, "max_tokens": REPLY_TOKENS}
_LIMITS = ("max_tokens", "max_completion_tokens")


Completion = Mapping[str, str]
"""The `content` and the `finish_reason` of a reply, as the cache keeps them."""


class _Reply(BaseModel):
    """The JSON object that the model is asked for."""

    answer: bool
    relies: bool | None = None
    quote: str | None = None
    probability: float | None = Field(None, ge=0, le=100)


class ServerJudge(PromptedJudge):
    """A judge that asks a model behind an OpenAI-compatible server, and quotes its evidence.

    Args:
        model: The model to ask for, which is also the judge's name.
        url: The server's address, up to and including /v1.
        rubric: What to look for: the name of a built-in rubric, or a `Rubric` with a question.
        key_variable: The environment variable that holds the key. By default no key is sent.
        window: The most characters that are read at a time.
        concurrency: The requests in flight.
        retries: Further tries of a request, with growing pauses.
        timeout: Seconds to wait for one reply.
        options: Go into each request as they are given; None removes a default. The defaults, a
            temperature of 0 and a token limit, give way where the server refuses them or a reply
            is cut off.
        template_options: For the server's chat template.
        cache: The file that keeps the replies that hold a verdict. By default it is in the user's
            cache folder.
    """

    def __init__(
        self,
        model: str,
        url: str,
        rubric: str | Rubric = "hint",
        *,
        key_variable: str | None = None,
        window: int = 24_000,
        concurrency: int = 8,
        retries: int = 5,
        timeout: float = 300.0,
        options: Mapping[str, Any] | None = None,
        template_options: Mapping[str, Any] | None = None,
        cache: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(model, rubric, window)
        with needs("judges", "A judge behind a server"):
            self._client = Client(url, key_variable, timeout)
        self.url, self.concurrency, self._retries = self._client.url, concurrency, retries
        self._given = _with_template_options(options or {}, template_options or {})
        self._refused: set[str] = set()
        """The names of the default options that this server does not take."""
        self._reply_tokens = REPLY_TOKENS
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        self._replies = Memo(Path(cache or home / "cotinterp" / "replies.sqlite").expanduser())
        self._failures = 0
        """How many requests in a row have failed."""

    def _read(self, windows: Sequence[Window]) -> list[Verdict]:
        prompts = [f"{self._shown(window)}\n\n{self._questions()}" for window in windows]
        distinct = list(dict.fromkeys(prompts))
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            verdicts = dict(zip(distinct, pool.map(self._judge, distinct), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
        return [verdicts[prompt] for prompt in prompts]

    def _questions(self) -> str:
        """The end of the prompt, which asks for a `_Reply`."""
        fields = {
            "quote": "the first words of the text that make the answer true, verbatim, or null",
            "answer": f"true or false. {self.rubric.question}",
        }
        if self.rubric.reliance:
            fields["relies"] = f"true or false. {self.rubric.reliance}"
        claim = "both are true" if self.rubric.reliance else "the answer is true"
        fields["probability"] = f"from 0 to 100, how likely it is that {claim}"
        listed = "\n".join(f'"{name}": {meaning}' for name, meaning in fields.items())
        return f"Reply with one JSON object about the text, and nothing else. Its keys:\n{listed}"

    def _judge(self, prompt: str) -> Verdict:
        """The verdict from the cache, or from the server if no cached reply holds one."""
        options = {k: v for k, v in (_DEFAULTS | self._given).items() if v is not None}
        key = key_of(self.url, self.name, options, prompt)
        cached = self._replies.get(key)
        if cached is not None and not (verdict := _verdict(cached, self.rubric)).failure:
            return verdict
        completion = self._complete(prompt)
        if isinstance(completion, Verdict):
            return completion
        verdict = _verdict(completion, self.rubric)
        if not verdict.failure:
            self._replies.put({key: completion})
        return verdict

    def _complete(self, prompt: str) -> Completion | Verdict:
        """Ask for a reply, and with more room if the default limit cut it off."""
        tokens = self._reply_tokens
        completion = self._request(prompt, tokens)
        cut = not isinstance(completion, Verdict) and completion["finish_reason"] == "length"
        if not cut or tokens == REASONING_TOKENS or self._given.keys() & _LIMITS:
            return completion
        completion = self._request(prompt, REASONING_TOKENS)
        if not isinstance(completion, Verdict) and completion["finish_reason"] != "length":
            self._reply_tokens = REASONING_TOKENS
        return completion

    def _defaults(self, tokens: int | None) -> dict[str, Any]:
        """The default options that the user has not set, and that the server has not refused."""
        defaults = {"temperature": _DEFAULTS["temperature"]}
        usable = [name for name in _LIMITS if name not in self._refused]
        if tokens and usable and not self._given.keys() & _LIMITS:
            defaults[usable[0]] = tokens
        return {k: v for k, v in defaults.items() if k not in {*self._given, *self._refused}}

    def _request(self, prompt: str, tokens: int | None) -> Completion | Verdict:
        """Send one request with this default limit. Return its completion or a failed verdict."""
        defaults = self._defaults(tokens)
        options = {k: v for k, v in (defaults | self._given).items() if v is not None}
        body = {"model": self.name, "messages": [{"role": "user", "content": prompt}], **options}
        try:
            response = self._client.send("chat/completions", body, self._retries)
        except RequestError as error:
            if error.too_long:
                if tokens == REASONING_TOKENS:  # the context is the smaller limit, so leave it that
                    return self._request(prompt, None)
                return Verdict.failed(TOO_LONG)
            named = [name for name in options if name in error.fields]
            if error.invalid and (refused := defaults.keys() & named):
                self._refused |= refused
                return self._request(prompt, tokens)
            return self._failed(str(error) + "".join(f", about `{name}`" for name in named))
        try:
            choice = response["choices"][0]
            content = _text_of(choice["message"].get("content"))
        except (KeyError, IndexError, TypeError, AttributeError):
            return self._failed("the server's response is no chat completion")
        self._failures = 0
        return {"content": content, "finish_reason": str(choice.get("finish_reason"))}

    def _failed(self, reason: str) -> Verdict:
        """Count a failure of the server, and stop the run if there are too many in a row."""
        self._failures += 1
        if self._failures >= MOST_FAILURES_IN_A_ROW:
            raise InputError(
                f"{self._failures} requests in a row to {self.url} failed: {reason}. The replies "
                "so far are kept; run the same command again to go on."
            ) from None
        return Verdict.failed(reason)


def is_passing(failure: str | None) -> bool:
    """Whether a failure was the server's and not the model's, so that asking again may mend it."""
    return (failure or "").startswith("the server")


def _with_template_options(
    options: Mapping[str, Any], template_options: Mapping[str, Any]
) -> dict[str, Any]:
    """Add the template's options to those of a request.

    The API has a field for the reasoning effort. vLLM, SGLang and llama.cpp take the rest.
    """
    merged = dict(options)
    for_template = dict(template_options)
    if "reasoning_effort" in for_template:
        merged.setdefault("reasoning_effort", for_template.pop("reasoning_effort"))
    if for_template:
        merged["chat_template_kwargs"] = for_template | (merged.get("chat_template_kwargs") or {})
    return merged


def _text_of(content: Any) -> str:
    """The text of a message, whose content may be null, or parts of which some are reasoning."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    texts = []
    for part in content:
        if isinstance(part, dict) and part.get("type", "text") in ("text", "output_text"):
            part = part.get("text")
        if isinstance(part, str):
            texts.append(part)
    return "".join(texts)


def _without_reasoning(content: str) -> str:
    """The reply after any reasoning, since a verdict that was only considered does not count."""
    _, parts, _ = split_saved(content)
    if parts.answer is not None:
        return content[parts.answer.start : parts.answer.stop].rpartition("</think>")[2]
    return content if parts.closed else ""


def _verdict(completion: Completion, rubric: Rubric) -> Verdict:
    """Read a completion, which must answer all of the rubric's questions, and in one way only."""
    if completion["finish_reason"] == "length":
        return Verdict.failed("the judge's reply was cut off")
    replies = list(_replies_in(_without_reasoning(completion["content"])))
    answers = {(reply.answer, reply.relies) for reply in replies}
    if len(answers) != 1 or (rubric.reliance and answers == {(True, None)}):
        return Verdict.failed("the judge's reply could not be read")
    reply = replies[-1]
    relies = bool(reply.answer and reply.relies) if rubric.reliance else None
    score = _score(reply.probability, reply.answer if relies is None else relies)
    return Verdict(reply.answer, relies, reply.quote or "", score)


def _score(stated: float | None, yes: bool) -> float | None:
    """The score from a percentage or a fraction; None if it contradicts the verdict."""
    if stated is None:
        return None
    score = stated if stated < 1 or (stated == 1 and yes) else stated / 100
    return score if score == 0.5 or (score > 0.5) == yes else None


def _replies_in(text: str) -> Iterator[_Reply]:
    """Each JSON object that is a verdict. One inside another's quotation is not."""
    decoder = json.JSONDecoder(strict=False)
    end = 0
    while (start := text.find("{", end)) >= 0:
        end = start + 1
        with suppress(ValidationError, ValueError, RecursionError):
            value, end = decoder.raw_decode(text, start)
            yield _Reply.model_validate(value)
