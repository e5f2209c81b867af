"""Requests to an OpenAI-compatible server, for rollouts and for judges.

No secret gets past this module. An address that could hold one is refused, the key is read from
the environment, and the words of a server's error are never passed on, since some repeat the key.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from cotinterp.errors import InputError

_OVERFLOW = re.compile(
    r"(?i)context.{0,20}(?:length|size|window)|too long|too many tokens|max_model_len"
    r"|maximum (?:allowed|model) length"
)
_REFUSALS = {401: "wants a valid key", 403: "refuses this key", 404: "has no such model or path"}


class RequestError(InputError):
    """A request that failed, where another one may succeed.

    Attributes:
        invalid: Whether the server objected to the request, so that sending it again is no use.
        too_long: Whether it objected that the request does not fit its context.
        fields: The fields of the request that it named.
    """

    def __init__(
        self, reason: str, invalid: bool = False, too_long: bool = False, fields: Sequence[str] = ()
    ) -> None:
        super().__init__(reason)
        self.invalid, self.too_long, self.fields = invalid, too_long, fields


class Client:
    """Sends JSON to one server. Several threads may use it at once.

    Args:
        url: The server's address, up to and including /v1.
        key_variable: The environment variable that holds the key. With None there is no key.
        timeout: Seconds to wait for one reply.
    """

    def __init__(self, url: str, key_variable: str | None, timeout: float) -> None:
        import openai  # it is optional, and callers say which extra has it

        self.url, self._timeout = checked_url(url), timeout
        self._openai = openai
        self._client = openai.OpenAI(base_url=self.url, api_key=_key(key_variable))

    def send(
        self,
        path: str,
        body: Mapping[str, Any] | None = None,
        retries: int = 0,
        timeout: float | None = None,
    ) -> Any:
        """Post `body` to a path, or with no body get it. Return the reply; None if it is no JSON.

        A path lies below the address, or beside its /v1 if it begins with a slash. A failure of
        the server or of the connection is tried again `retries` times, with growing pauses.
        """
        url = self.url.removesuffix("/v1") + path if path[0] == "/" else f"{self.url}/{path}"
        options = {"max_retries": retries, "timeout": min(timeout or self._timeout, self._timeout)}
        try:
            if body is None:
                text = self._client.get(url, cast_to=str, options=options)
            else:
                text = self._client.post(url, cast_to=str, body=body, options=options)
        except self._openai.APIStatusError as error:
            raise self._error(error.status_code, error.message, body or {}) from None
        except self._openai.APIConnectionError:
            raise RequestError("the server could not be reached in time") from None
        try:
            return json.loads(text)
        except (ValueError, TypeError):
            return None

    def close(self) -> None:
        """Close its connections."""
        self._client.close()

    def _error(self, status: int, message: str, body: Mapping[str, Any]) -> InputError:
        """Return the error for a status, with only those words of its message that are ours."""
        if status in _REFUSALS:
            return InputError(f"{self.url} {_REFUSALS[status]} (status {status}).")
        invalid = status in (400, 413, 422)
        too_long = status == 413 or (invalid and bool(_OVERFLOW.search(message)))
        fields = [name for name in body if re.search(rf"\b{re.escape(name)}\b", message)]
        return RequestError(f"the server answered with status {status}", invalid, too_long, fields)


def checked_url(url: str) -> str:
    """Return a server's address, or refuse it. It is stored with the run, so may hold no secret."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    if not usable or "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError(
            "A server's url looks like http://localhost:8000/v1, with no password or query in it. "
            "For a key, name its environment variable in key_variable."
        )
    return url.rstrip("/")


def _key(variable: str | None) -> str:
    """Read the key. No variable is read unasked: one provider's key must not go to another."""
    if variable is None:
        return "none"
    if not (key := os.environ.get(variable, "").strip()):
        raise InputError("The environment variable that key_variable names is not set.")
    if not (key.isascii() and key.isprintable()):
        raise InputError("The server's key holds a character that cannot be sent in a header.")
    return key
