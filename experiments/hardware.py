"""The machine that a figure was measured on, in one line."""

import torch


def describe_machine() -> str:
    if torch.cuda.is_available():
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    cores, vectors = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    return f"{cores} CPU cores with {vectors}, torch {torch.__version__}"
