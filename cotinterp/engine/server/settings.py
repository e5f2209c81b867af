"""`Server`: where a server is, and how it is to be used."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from cotinterp.engine.server.client import checked_url
from cotinterp.errors import InputError, at_least, unknown

KEY_VARIABLE = "COTINTERP_SERVER_KEY"


@dataclass(frozen=True)
class Server:
    """A vLLM, SGLang or llama.cpp server of the same model. A plain URL stands for the defaults."""

    url: str
    """Its address, up to and including /v1."""
    model: str | None = None
    """The model to ask for, if it serves several."""
    key_variable: str | None = None
    """The environment variable that holds its key. By default COTINTERP_SERVER_KEY, if set."""
    concurrency: int | None = None
    """The most requests in flight. By default llama.cpp's number of slots, or else 128."""
    retries: int = 5
    """Further tries after a failure, with pauses that double from half a second to 30."""
    timeout: float = 600.0
    """Seconds to wait for one segment of a trace."""
    tolerance: float = 0.1
    """How far its log-probabilities may lie from the local model's, in nats a token."""

    def __post_init__(self) -> None:
        for field in fields(self):  # the value is not shown, in case it is a secret
            allowed: Any = int | float if field.type is float else field.type
            if not isinstance(getattr(self, field.name), allowed):
                raise InputError(f"A server's {field.name} has the wrong type.")
        object.__setattr__(self, "url", checked_url(self.url))
        at_least(1, concurrency=self.concurrency)
        at_least(0, retries=self.retries)
        if not (0 < self.timeout < math.inf and self.tolerance > 0):
            raise InputError("A server's timeout and tolerance must be above 0.")

    @property
    def variable(self) -> str | None:
        """The environment variable from which its key is read, if it has a key."""
        return self.key_variable or (KEY_VARIABLE if os.environ.get(KEY_VARIABLE) else None)


def listed_servers(given: Any) -> tuple[Server, ...]:
    """Return the servers of a URL, a `Server`, a mapping of its fields, or a list of those."""
    names = [field.name for field in fields(Server)]
    servers = []
    for item in given if isinstance(given, list | tuple) else [given] if given else []:
        if isinstance(item, str):
            item = Server(item)
        elif isinstance(item, Mapping) and isinstance(item.get("url"), str):
            if strays := item.keys() - set(names):
                raise unknown("setting of a server", min(strays), names)
            item = Server(**item)
        elif not isinstance(item, Server):
            raise InputError(
                "Give a server as a URL, as ci.Server(url, ...), or as a list of them."
            )
        servers.append(item)
    return tuple(dict.fromkeys(servers))
