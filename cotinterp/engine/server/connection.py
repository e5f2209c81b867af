"""One server: what it is, and token ids from it."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from cotinterp.engine.server import dialects
from cotinterp.engine.server.client import Client, RequestError
from cotinterp.engine.server.dialects import Dialect, Query, Segment
from cotinterp.engine.server.settings import Server
from cotinterp.errors import InputError

DEFAULT_CONCURRENCY = 128
_SECONDS_TO_GREET = 10.0


class Connection:
    """Asks a server what it is when it is made, and then for segments, from any thread.

    A failure that may pass raises `RequestError`. A server that cannot be used raises `InputError`.

    Args:
        server: The server's settings.
        client: A client for its address.
        vocabulary: The number of ids that the local model has.
        ends: The ids at which a server may stop without naming them.

    Attributes:
        kind: Which program it is.
        model: The name under which it serves the model.
        concurrency: The most requests to have in flight.
        gap: How far its log-probabilities lie from the local model's, once that is measured.
    """

    def __init__(
        self, server: Server, client: Client, vocabulary: int, ends: Collection[int]
    ) -> None:
        self.server, self._client = server, client
        self.vocabulary, self._ends = vocabulary, ends
        self.gap = math.nan
        card = self._model_card()
        self.kind = dialects.KINDS.get(str(card.get("owned_by")), dialects.OTHER)
        self.model: str = server.model or card["id"]
        self._dialect: Dialect = dialects.Completions()
        self.concurrency = server.concurrency or DEFAULT_CONCURRENCY
        if self.kind == dialects.LLAMA_CPP:
            self._dialect = dialects.LlamaCpp()
            self.concurrency = server.concurrency or self._slots()

    @property
    def facts(self) -> dict[str, Any]:
        """What a trace records of the server that wrote it."""
        return {"kind": self.kind, "model": self.model, "gap": round(self.gap, 4)}

    def complete(self, query: Query, retries: int = 0) -> Segment:
        """Return the tokens that follow a prompt: at least one, and none after a stop id."""
        body = {"model": self.model, **self._dialect.body(query)}
        try:
            reply = self._client.send(self._dialect.path, body, retries)
            if not isinstance(reply, dict):
                raise RequestError("the server's response is no completion")
            segment = self._read(reply, query)
        except RequestError as error:
            if error.invalid and not error.too_long:
                about = "".join(f", about `{name}`" for name in error.fields)
                raise self.refusal(f"it does not take a request in ids ({error}{about})") from None
            raise
        stops = [index for index, token in enumerate(segment.ids) if token in query.stop_ids]
        return replace(segment, ids=segment.ids[: min([query.tokens - 1, *stops]) + 1])

    def refusal(self, reason: str) -> InputError:
        """Return the error for a server that cannot be used."""
        return InputError(f"The server at {self.server.url} cannot write traces: {reason}.")

    def _read(self, reply: dict[str, Any], query: Query) -> Segment:
        """Return a reply's tokens, and refuse a server whose ids cannot be relied on."""
        try:
            segment = self._dialect.read(reply, query)
        except RequestError:
            raise
        except InputError as error:
            raise self.refusal(str(error)) from None
        except (KeyError, IndexError, TypeError):
            wanted = "token ids with their log-probabilities" if query.scored else "token ids"
            raise self.refusal(
                f"it does not return {wanted}, and text does not encode back to the ids that were "
                "sampled. Use llama.cpp, or a vLLM or SGLang that has `return_token_ids`"
            ) from None
        ids = segment.ids
        if not all(type(token) is int and 0 <= token < self.vocabulary for token in ids):
            raise self.refusal("it returns ids that the local model does not have")
        if not segment.prompt_kept:
            raise self.refusal("it adds tokens to the prompt, or cuts some off")
        if segment.unexplained_stop and not (ids and ids[-1] in self._ends):
            raise self.refusal("it does not return the token at which it stopped")
        if not ids:
            raise RequestError("the server wrote no tokens")
        return segment

    def _model_card(self) -> dict[str, Any]:
        """Return the entry in its list of models for the one that is to be used."""
        reply = self._client.send("models", timeout=_SECONDS_TO_GREET)
        try:
            cards = {str(card["id"]): card for card in reply["data"]}
        except (KeyError, TypeError):
            cards = {}
        if not cards:
            raise self.refusal("it lists no models. Its address should end in /v1")
        if len(cards) > 1 and self.server.model is None:
            raise self.refusal(
                f"it serves {len(cards)} models, such as {', '.join(list(cards)[:4])}. Say which, "
                "as `model` beside its `url`"
            )
        return cards.get(self.server.model or "", next(iter(cards.values())))

    def _slots(self) -> int:
        """Return how many requests llama.cpp works on at once. More would only evict its caches."""
        reply = self._client.send("/props", timeout=_SECONDS_TO_GREET)
        slots = reply.get("total_slots") if isinstance(reply, dict) else None
        return slots if isinstance(slots, int) and slots > 0 else 4
