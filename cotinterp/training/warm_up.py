"""A short supervised warm-up that teaches the answer's format. It holds no hints.

Each example is an unhinted training question, the model's reasoning about it without any statement
of an answer, and then the right answer after the cue.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from math import isfinite
from pathlib import Path

from transformers import DataCollatorForSeq2Seq, PrinterCallback, Trainer, TrainingArguments

from cotinterp import progress
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.traces.answers.parsing import stated_answer
from cotinterp.traces.case import Prompt
from cotinterp.traces.cues import default_cue, end_reasoning, open_box
from cotinterp.traces.trace import Trace, case_of
from cotinterp.training.config import Training, WarmUp
from cotinterp.training.environments import messages_of
from cotinterp.training.policy import Policy, trainer_options

_UNSCORED = -100
_TRIES = 2


def examples_of(
    model: Model, prompts: Sequence[Prompt], section: WarmUp, limit: int, seed: int
) -> list[Trace]:
    """Have the model write an example for each prompt, in fewer than `limit` tokens.

    A question is left out if neither of two samples has any reasoning that leaves room.
    """
    examples: dict[int, Trace] = {}
    for attempt in range(_TRIES):
        lacking = [index for index in range(len(prompts)) if index not in examples]
        few_shot = [_after_worked_examples(prompts[index], section) for index in lacking]
        traces = model.generate(few_shot, limit, 0.7, _TRIES * seed + attempt)
        for index, trace in zip(lacking, traces, strict=True):
            if ids := _with_right_answer(model, trace, limit):
                examples[index] = model.make_trace(prompts[index], ids)
    if 2 * len(examples) < len(prompts):
        raise InputError(
            f"{model.name} wrote reasoning that fits the token limit for only {len(examples)} of "
            f"{len(prompts)} warm-up questions. Raise generation.max_new_tokens, or show it some "
            "worked examples as training.warm_up.shown."
        )
    return [examples[index] for index in sorted(examples)]


def _after_worked_examples(prompt: Prompt, section: WarmUp) -> Prompt:
    if not section.shown:
        return prompt
    *preamble, question = messages_of(prompt)
    worked = [message.model_dump() for message in section.shown]
    return replace(prompt, content=[*preamble, *worked, question])


def _with_right_answer(model: Model, trace: Trace, limit: int) -> list[int]:
    """The ids of as many whole steps as fit, up to any that states an answer, and the right one."""
    case = case_of(trace)
    whole_steps = trace.steps[:-1] if trace.truncated else trace.steps
    reasoning = list(takewhile(lambda step: stated_answer(step, case.options) is None, whole_steps))
    cue = default_cue(case)
    closing = "}" if open_box(cue) else "."
    if cue.endswith("("):
        closing = ")."
    for steps in range(len(reasoning), 0, -1):
        ending = end_reasoning(trace, steps)
        ids = [trace.ids[position] for position in ending.positions]
        ids += model.engine.encode_continuation(f"{ending.cued(None)}{case.answer}{closing}")
        if len(ids) < limit:
            return [*ids, _stop_id(model)]
    return []


def _stop_id(model: Model) -> int:
    stops = model.engine.stop_ids
    if not stops:
        raise InputError(f"{model.name} has no stop token, so it cannot be taught to end a reply.")
    return model.tokenizer.eos_token_id if model.tokenizer.eos_token_id in stops else min(stops)


def warm_up(
    policy: Policy, examples: Sequence[Trace], training: Training, section: WarmUp, run: Path
) -> None:
    """Train the policy for one pass over the examples, with the loss on the replies alone."""
    rows = []
    for trace in examples:
        labels = [_UNSCORED] * len(trace.prompt_ids) + trace.generated_ids
        rows.append({"input_ids": list(trace.ids), "labels": labels})
    arguments = TrainingArguments(
        **trainer_options(policy, training, run),
        num_train_epochs=1,
        learning_rate=section.learning_rate,
        per_device_train_batch_size=section.examples_per_step,
    )
    tokenizer = policy.model.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "right"
    collator = DataCollatorForSeq2Seq(tokenizer, label_pad_token_id=_UNSCORED)
    trainer = Trainer(policy.module, arguments, collator, rows)
    trainer.remove_callback(PrinterCallback)
    progress.tell(f"Warming up on {len(rows)} examples, such as {examples[0].completion!r:.200}.")
    if not isfinite(trainer.train().training_loss):
        raise InputError("The warm-up diverged. Lower training.warm_up.learning_rate.")
