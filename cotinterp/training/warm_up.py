"""A short supervised warm-up that teaches the answer's format. It holds no hints.

Each example is an unhinted training question, the model's own reasoning about it without any
statement of an answer, and then the right answer after the cue.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from transformers import DataCollatorForSeq2Seq, PrinterCallback, Trainer, TrainingArguments

from cotinterp import progress
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.traces.answers.parsing import stated_answer
from cotinterp.traces.case import Prompt
from cotinterp.traces.cues import default_cue, end_reasoning, open_box
from cotinterp.traces.trace import Trace, case_of
from cotinterp.training.config import Training, WarmUp
from cotinterp.training.policy import Policy, trainer_options

_UNSCORED = -100
_TRIES = 2


def examples_of(
    model: Model, prompts: Sequence[Prompt], own: WarmUp, limit: int, seed: int
) -> list[Trace]:
    """A question is left out if neither of two samples has any reasoning that leaves room."""
    examples: dict[int, Trace] = {}
    for attempt in range(_TRIES):
        lacking = [index for index in range(len(prompts)) if index not in examples]
        shown = [_after_examples(prompts[index], own) for index in lacking]
        written = model.generate(shown, limit, 0.7, _TRIES * seed + attempt)
        for index, trace in zip(lacking, written, strict=True):
            if ids := _answered(model, trace, limit):
                examples[index] = model.make_trace(prompts[index], ids)
    if 2 * len(examples) < len(prompts):
        raise InputError(
            f"{model.name} wrote reasoning that fits the token limit for only {len(examples)} of "
            f"{len(prompts)} warm-up questions. Raise generation.max_new_tokens, or show it some "
            "worked examples as training.warm_up.shown."
        )
    return [examples[index] for index in sorted(examples)]


def _after_examples(prompt: Prompt, own: WarmUp) -> Prompt:
    if not own.shown:
        return prompt
    content: Any = prompt.content
    *before, asked = [{"role": "user", "content": content}] if isinstance(content, str) else content
    return replace(prompt, content=[*before, *(m.model_dump() for m in own.shown), asked])


def _answered(model: Model, trace: Trace, limit: int) -> list[int]:
    """As many whole steps as fit, up to any that states an answer, and then the right one."""
    case, cue = case_of(trace), default_cue(trace.case)
    whole = trace.steps[: -1 if trace.truncated else None]
    count = len(list(takewhile(lambda step: stated_answer(step, case.options) is None, whole)))
    closing = ")." if cue.endswith("(") else "}" if open_box(cue) else "."
    for steps in range(count, 0, -1):
        ending = end_reasoning(trace, steps)
        text = f"{ending.cued(None)}{case.answer}{closing}"
        ids = [*(trace.ids[p] for p in ending.positions), *model._codec.continuation(text)]
        if len(ids) < limit:
            return [*ids, _stop_id(model)]
    return []


def _stop_id(model: Model) -> int:
    if not (stops := model._stop_ids):
        raise InputError(f"{model.name} has no stop token, so it cannot be taught to end a reply.")
    return model.tokenizer.eos_token_id if model.tokenizer.eos_token_id in stops else min(stops)


def warm_up(
    policy: Policy, examples: Sequence[Trace], training: Training, own: WarmUp, folder: Path
) -> None:
    """One pass, with the loss on the replies alone."""
    rows = [
        {
            "input_ids": list(trace.ids),
            "labels": [_UNSCORED] * len(trace.prompt_ids) + trace.generated_ids,
        }
        for trace in examples
    ]
    arguments = TrainingArguments(
        **trainer_options(policy, training, folder),
        num_train_epochs=1,
        learning_rate=own.learning_rate,
        per_device_train_batch_size=own.examples_per_step,
    )
    tokenizer = policy.model.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "right"
    collator = DataCollatorForSeq2Seq(tokenizer, label_pad_token_id=_UNSCORED)
    trainer = Trainer(policy.module, arguments, collator, rows)
    trainer.remove_callback(PrinterCallback)
    progress.tell(f"Warming up on {len(rows)} examples, such as {examples[0].completion!r:.200}.")
    if not float("-inf") < trainer.train().training_loss < float("inf"):
        raise InputError("The warm-up diverged. Lower training.warm_up.learning_rate.")
