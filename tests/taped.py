"""What a CUDA graph does, on a CPU: the same operations on the same memory, and no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **kwargs or {})
        self.operations.append((func, args, kwargs or {}, output))
        return output


class Recorder:
    """Stands in for `record_graph`, which must not run the step.

    So the step is taped, and then every tensor that it wrote to is put back as it was.
    """

    def __init__(self):
        self.tapes, self.replays = [], 0

    def __call__(self, step, device, pool):
        with _Undoing() as tape:
            outputs = step()
        for tensor, before in reversed(tape.overwritten):
            tensor.copy_(before)
        self.tapes.append(tape.operations)

        def replay():
            self.replays += 1
            for func, args, kwargs, output in tape.operations:
                again = func(*args, **kwargs)
                for old, new in zip(tree_leaves(output), tree_leaves(again), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            return outputs

        return replay


class _Undoing(Tape):
    def __init__(self):
        super().__init__()
        self.overwritten = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        return super().__torch_dispatch__(func, types, args, kwargs)
