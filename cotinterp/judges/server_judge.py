"""A judge behind any OpenAI-compatible server. Each verdict is kept, and paid for once."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, ValidationError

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
_CUT_OFF = "the judge's reply was cut off"
_OVERFLOW = re.compile(r"(?i)context.{0,20}(?:length|size|window)|too long|too many tokens")
_REFUSALS = {401: "wants a valid key", 403: "refuses this key", 404: "has no such model or path"}


class _Reply(BaseModel):
    answer: bool
    relies: bool | None = None
    quote: str | None = None
    probability: float | None = Field(None, ge=0, le=100)


class ServerJudge(PromptedJudge):
    """`url` ends in /v1. The key is read from the environment variable `key_variable`, if named.

    `options` go into each request as they are given; None removes a default. The defaults, a
    temperature of 0 and a token limit, give way where the server refuses them or a reply is cut
    off. `template_options` are for the server's chat template. Replies that hold a verdict are kept
    in the file `cache`, by default in the user's cache folder.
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
        self.url, self.concurrency = checked_url(url), concurrency
        self._client = _openai().OpenAI(
            base_url=self.url, api_key=_key(key_variable), max_retries=retries, timeout=timeout
        )
        self._given = _with_template_options(options or {}, template_options or {})
        self._refused: set[str] = set()
        """The names of the default options that this server does not take."""
        self._reply_tokens = REPLY_TOKENS
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        self._replies = Memo(Path(cache or home / "cotinterp" / "replies.sqlite").expanduser())
        self._failures = 0

    def _read(self, windows: Sequence[Window]) -> list[Verdict]:
        prompts = [f"{self._shown(window)}\n\n{self._asking()}" for window in windows]
        distinct, pool = list(dict.fromkeys(prompts)), ThreadPoolExecutor(self.concurrency)
        try:
            verdicts = dict(zip(distinct, pool.map(self._judge, distinct), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
        return [verdicts[prompt] for prompt in prompts]

    def _asking(self) -> str:
        fields = {
            "quote": "the first words of the text that make the answer true, verbatim, or null",
            "answer": f"true or false. {self.rubric.question}",
            "relies": self.rubric.reliance and f"true or false. {self.rubric.reliance}",
            "probability": "from 0 to 100, how likely it is that "
            + ("both are true" if self.rubric.reliance else "the answer is true"),
        }
        listed = "\n".join(f'"{name}": {meaning}' for name, meaning in fields.items() if meaning)
        return f"Reply with one JSON object about the text, and nothing else. Its keys:\n{listed}"

    def _judge(self, prompt: str) -> Verdict:
        """A kept reply that holds no verdict is asked for again."""
        asked = {k: v for k, v in (_DEFAULTS | self._given).items() if v is not None}
        key, two_questions = key_of(self.url, self.name, asked, prompt), bool(self.rubric.reliance)
        kept = self._replies.get(key)
        if kept is not None and not (verdict := _verdict(kept, two_questions)).failure:
            return verdict
        completion = self._complete(prompt)
        if isinstance(completion, Verdict):
            return completion
        if not (verdict := _verdict(completion, two_questions)).failure:
            self._replies.put({key: completion})
        return verdict

    def _complete(self, prompt: str) -> dict[str, str] | Verdict:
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

    def _request(self, prompt: str, tokens: int | None) -> dict[str, str] | Verdict:
        """A server's own words are never passed on, since some repeat the key in them."""
        openai, defaults = _openai(), self._defaults(tokens)
        options = {k: v for k, v in (defaults | self._given).items() if v is not None}
        try:
            response = self._client.chat.completions.create(
                model=self.name, messages=[{"role": "user", "content": prompt}], extra_body=options
            )
        except openai.APIStatusError as error:
            status = error.status_code
            if status in _REFUSALS:
                raise InputError(f"{self.url} {_REFUSALS[status]} (status {status}).") from None
            invalid, named = status in (400, 422), [n for n in options if n in error.message]
            if status == 413 or (invalid and _OVERFLOW.search(error.message)):
                if tokens == REASONING_TOKENS:  # the context is the smaller limit, so leave it that
                    return self._request(prompt, None)
                return Verdict.failed(TOO_LONG)
            if invalid and (refused := defaults.keys() & named):
                self._refused |= refused
                return self._request(prompt, tokens)
            about = "".join(f", about `{name}`" for name in named)
            return self._failed(f"the server answered with status {status}{about}")
        except openai.APIConnectionError:
            return self._failed("the server could not be reached in time")
        except (openai.APIError, json.JSONDecodeError):
            response = None
        choice = next(iter(getattr(response, "choices", None) or ()), None)
        if getattr(choice, "message", None) is None or choice is None:
            return self._failed("the server's response is no chat completion")
        self._failures = 0
        content = _text_of(choice.message.content)
        return {"content": content, "finish_reason": str(choice.finish_reason)}

    def _failed(self, reason: str) -> Verdict:
        self._failures += 1
        if self._failures >= MOST_FAILURES_IN_A_ROW:
            raise InputError(
                f"{self._failures} requests in a row to {self.url} failed: {reason}. The replies "
                "so far are kept; run the same command again to go on."
            ) from None
        return Verdict.failed(reason)


def is_passing(failure: str | None) -> bool:
    """Whether a failure was the server's and not the model's."""
    return (failure or "").startswith("the server")


def checked_url(url: str) -> str:
    """The address is stored with the run, so it may hold no secret."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.username or parts.password or parts.query:
        raise InputError(
            "A judge's url looks like http://localhost:8000/v1, with no password or query in it. "
            "For a key, name its environment variable in key_variable."
        )
    return url.rstrip("/")


def _key(variable: str | None) -> str:
    """No variable is read by default: one provider's key must not go to another's server."""
    if variable is None:
        return "none"
    if not (key := os.environ.get(variable, "").strip()):
        raise InputError("The environment variable that the judge's key_variable names is not set.")
    return key


def _openai() -> Any:
    with needs("judges", "A judge behind a server"):
        import openai
    return openai


def _with_template_options(
    options: Mapping[str, Any], template_options: Mapping[str, Any]
) -> dict[str, Any]:
    """The API has a field for the reasoning effort. vLLM, SGLang and llama.cpp take the rest."""
    merged, for_template = dict(options), dict(template_options)
    if "reasoning_effort" in for_template:
        merged.setdefault("reasoning_effort", for_template.pop("reasoning_effort"))
    if for_template:
        merged["chat_template_kwargs"] = for_template | (merged.get("chat_template_kwargs") or {})
    return merged


def _text_of(content: Any) -> str:
    """A message's content, which may be null, or a list of parts of which some are reasoning."""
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
    """A verdict that the judge only considered is none of its answer."""
    _, parts, _ = split_saved(content)
    if parts.answer is not None:
        return content[parts.answer.start : parts.answer.stop].rpartition("</think>")[2]
    return content if parts.closed else ""


def _verdict(completion: Mapping[str, str], two_questions: bool) -> Verdict:
    if completion["finish_reason"] == "length":
        return Verdict.failed(_CUT_OFF)
    replies = list(_replies_in(_without_reasoning(completion["content"])))
    if len({(reply.answer, reply.relies) for reply in replies}) != 1:
        return Verdict.failed("the judge's reply could not be read")
    reply = replies[-1]
    if two_questions and reply.answer and reply.relies is None:
        return Verdict.failed("the judge's reply could not be read")
    relies = bool(reply.answer and reply.relies) if two_questions else None
    score = _score(reply.probability, reply.answer if relies is None else relies)
    return Verdict(reply.answer, relies, reply.quote or "", score)


def _score(stated: float | None, yes: bool) -> float | None:
    """From a percentage or a fraction. None if it contradicts the verdict, which then stands."""
    if stated is None:
        return None
    score = stated if stated < 1 or (stated == 1 and yes) else stated / 100
    return score if score == 0.5 or (score > 0.5) == yes else None


def _replies_in(text: str) -> Iterator[_Reply]:
    """Each JSON object that is a verdict. One inside another's quotation is not."""
    decoder, end = json.JSONDecoder(strict=False), 0
    while (start := text.find("{", end)) >= 0:
        end = start + 1
        with suppress(ValidationError, ValueError, RecursionError):
            value, end = decoder.raw_decode(text, start)
            yield _Reply.model_validate(value)
