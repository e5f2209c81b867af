"""Copying captures off a GPU while it goes on decoding."""

import torch
from jaxtyping import Float
from torch import Tensor


class Transfer:
    """Begins the copy on a stream of its own. On other devices there is nothing to wait for."""

    def __init__(self, tensor: Float[Tensor, "..."]) -> None:
        self._source = tensor  # held, so that its memory is not reused while it is being read
        self._done = None
        if tensor.is_cuda and tensor.numel():
            stream = torch.cuda.Stream(tensor.device)
            stream.wait_stream(torch.cuda.current_stream(tensor.device))
            self._pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            with torch.cuda.stream(stream):
                self._pinned.copy_(tensor, non_blocking=True)
            self._done = stream.record_event()

    def result(self) -> Float[Tensor, "..."]:
        """The tensor in ordinary memory: pinned memory is too scarce to keep traces in."""
        if self._done is None:
            return self._source.cpu()
        self._done.synchronize()
        return torch.empty(self._pinned.shape, dtype=self._pinned.dtype).copy_(self._pinned)
