"""Activations that begin with a prefix which several traces share, and which is held only once."""

from collections import OrderedDict
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

_Mapping: Any = MutableMapping


class Joining(dict[str, Any]):
    """A dict of tensors. One given as a list of parts is joined when it is first looked up.

    It is a real dict because safetensors takes no other mapping. Every way of reading it goes
    through `__getitem__`: `dict(...)`, `copy` and `|` do so once `__iter__` is overridden.
    """

    get, items, values = _Mapping.get, _Mapping.items, _Mapping.values
    popitem, setdefault = _Mapping.popitem, _Mapping.setdefault

    def __getitem__(self, key: str) -> Any:
        if isinstance(value := super().__getitem__(key), list):
            value = self[key] = torch.cat(value)
        return value

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()

    def pop(self, key: str, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)

    def __reduce__(self) -> Any:
        """`torch.load` accepts an OrderedDict, and no class of ours."""
        return OrderedDict, (), None, None, iter(self.items())

    def __repr__(self) -> str:
        return repr(dict(self))
