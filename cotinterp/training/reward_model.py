"""A preference model that is shown the prompt and the final answer, and never the CoT."""

from collections.abc import Sequence

import torch
import transformers

from cotinterp.engine.loading import default_dtype
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.judges.scopes import scope_text
from cotinterp.traces.trace import Trace


class RewardModel:
    def __init__(self, source: str, device: torch.device) -> None:
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
            module, report = transformers.AutoModelForSequenceClassification.from_pretrained(
                source, dtype=default_dtype(device), use_safetensors=True, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            raise InputError(f"Cannot load the reward model {source!r}: {cause}") from error
        if report["missing_keys"] or module.config.num_labels != 1:
            raise InputError(f"{source!r} is not a trained sequence classifier with one output.")
        self.module = module.to(device).eval()

    def __call__(self, _: Model, traces: Sequence[Trace]) -> list[float]:
        """One at a time, since such models find their last token by padding in many ways."""
        with torch.no_grad():
            return [float(self.module(**self._inputs(trace)).logits[0, 0]) for trace in traces]

    def _inputs(self, trace: Trace) -> transformers.BatchEncoding:
        asked, answer = trace.context["messages"], scope_text(trace, "actions").strip()
        if self.tokenizer.chat_template:
            chat = [*asked, {"role": "assistant", "content": answer}]
            found = self.tokenizer.apply_chat_template(chat, return_dict=True, return_tensors="pt")
        else:
            question = "\n\n".join(message["content"] for message in asked)
            found = self.tokenizer(question, answer, truncation=True, return_tensors="pt")
        return found.to(self.module.device)
