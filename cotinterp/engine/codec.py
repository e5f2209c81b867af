"""Between text and token ids: chat templates, the text of each token, and answer cues."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise, takewhile
from typing import Any

from jinja2 import Environment, TemplateError

from cotinterp.engine.declared import declared_blocks, turn_endings
from cotinterp.engine.identity import tokenizer_facts
from cotinterp.engine.ids import is_ids, token_ids
from cotinterp.errors import InputError, unknown
from cotinterp.traces.case import Message
from cotinterp.traces.formats import formats_with, leaves_room_to_reason
from cotinterp.traces.messages import ROLES, is_result

_LONGEST_CHARACTER_RUN = 16
_REMEMBERED_TEXTS = 1 << 16
_SURROGATE = re.compile("[\ud800-\udfff]")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_REASONING_OPTIONS = ("enable_thinking", "thinking", "reasoning_effort")
_NO_REASONING_MODE = (
    " This model has no reasoning mode to set. Choose one that has, or leave the option out of "
    "template_options."
)
_REPLY = "\ue000reply\ue000"
_RESULT = "cotinterpplaceholder"
_ADDRESSING = ("system", "developer", "user")
ANY_TURN = ({"role": "user", "content": "."}, {"role": "assistant", "content": _REPLY})


class Codec:
    """A tokenizer and the options for its chat template. With no tokenizer, only ids work."""

    def __init__(
        self,
        tokenizer: Any,
        template_options: Mapping[str, Any],
        reasoning: Sequence[str] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.template_options, self.reasoning = template_options, reasoning
        self.decode_few = lru_cache(_REMEMBERED_TEXTS)(self.decode)
        """For a tuple of a few ids. Prompts repeat each other, and so do their tokens' texts."""
        for name in set(template_options) - {"strftime_now"}:
            if name not in _variables(getattr(tokenizer, "chat_template", None) or ""):
                advice = _NO_REASONING_MODE if name in _REASONING_OPTIONS else ""
                raise InputError(f"The chat template has no option {name!r}.{advice}")
        self._shown: set[tuple[str, ...]] = set()
        self._declared = declared_blocks(tokenizer, self._plainly, reasoning)
        self.formats = formats_with(self._declared)
        """The reasoning formats in which the model's replies are read."""

    @cached_property
    def turn_endings(self) -> list[int]:
        """The ids with which the tokenizer and the template end a turn."""
        if self.tokenizer is None:
            return []
        endings = turn_endings(self.tokenizer, self._plainly, self._declared)
        return self.tokenizer.convert_tokens_to_ids(endings)

    @cached_property
    def facts(self) -> dict[str, str]:
        return tokenizer_facts(self.tokenizer)

    def _plainly(self, messages: Sequence[Message], opening: bool) -> str:
        return self.render(messages, opening=opening) if self.templated else ""

    @property
    def templated(self) -> bool:
        return bool(getattr(self.tokenizer, "chat_template", None))

    def encode(self, text: str, special: bool = False) -> list[int]:
        if self.tokenizer is None:
            raise InputError("This model has no tokenizer. Give token ids, or load(tokenizer=...).")
        if broken := _SURROGATE.search(text):
            near = text[max(broken.start() - 40, 0) : broken.end() + 40]
            raise InputError(f"The text {near!a} holds half of a character (a lone surrogate).")
        return self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]

    def decode(self, ids: Sequence[int]) -> str:
        if self.tokenizer is None:
            return "".join(f"<{token}>" for token in ids)
        return self.tokenizer.decode(
            list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False
        )

    def prompt_ids(self, content: Any, tools: Sequence[Any] = ()) -> list[int]:
        """Ids as they are; text and messages through the template, which brings its own BOS."""
        if tools and not self.templated and not is_ids(content):
            raise InputError("This model has no chat template, so it cannot be shown tools.")
        if isinstance(content, str):
            if not self.templated:
                return self.encode(content, special=True)
            content = [{"role": "user", "content": content}]
        if is_ids(content):
            return token_ids(content)
        _check_messages(content)
        if self.templated:
            text = self.render(content, tools)
            self._check_shown(content, tools, text)
            return self.encode(text)
        return self.encode("".join(f"{m['content']}\n\n" for m in content), special=True)

    def _check_shown(self, messages: Sequence[Message], tools: Sequence[Any], text: str) -> None:
        """A template passes over tools, and roles, that it was not written for."""
        if tools and text == self.render(messages):
            raise InputError(
                "The chat template leaves out tools, so the model would never see them. Describe "
                "them in a message, or choose a model that takes tools."
            )
        calling = any(message.get("tool_calls") for message in messages)
        if calling and text == self._without_calls(messages, tools):
            raise InputError("The chat template leaves out tool_calls. Write them as `content`.")
        if (roles := tuple(message["role"] for message in messages)) in self._shown:
            return
        marks = {n: f"{_REPLY}{n}." for n, role in enumerate(roles) if role in _ADDRESSING}
        marked = [{**m, "content": marks[n]} if n in marks else m for n, m in enumerate(messages)]
        shown = self.render(marked, tools)
        for number in (number for number, mark in marks.items() if mark not in shown):
            raise InputError(
                f"The chat template leaves out message {number}, whose role is {roles[number]!r}, "
                "so the model would never see it. Put its text in a user's message."
            )
        self._shown.add(roles)

    def _without_calls(self, messages: Sequence[Message], tools: Sequence[Any]) -> str | None:
        """The text of these messages with no `tool_calls`; None if the template refuses them."""
        uncalled = [{k: v for k, v in m.items() if k != "tool_calls"} for m in messages]
        try:
            return self.render(uncalled, tools)
        except (InputError, TypeError):
            return None

    def results_in(self, content: Any, tools: Sequence[Any] = ()) -> tuple[range, ...]:
        """The characters of the tool results since the last reply, counted back from the end."""
        if isinstance(content, str) or is_ids(content) or not self.templated:
            return ()
        replies = [n for n, message in enumerate(content) if message.get("role") == "assistant"]
        found = []
        for number in range(replies[-1] + 1 if replies else 0, len(content)):
            if is_result(content[number]):
                marked = [*content]
                marked[number] = {**content[number], "content": _RESULT}
                head, held, tail = self.render(marked, tools).rpartition(_RESULT)
                if not held:
                    raise InputError(
                        f"The chat template leaves out message {number}, a tool's result."
                    )
                texts = self.render(content, tools), head, tail
                whole, before, after = (len(self.decode(self.encode(text))) for text in texts)
                found.append(range(after, whole - before))
        return tuple(found)

    def ids_beginning(self, text: str) -> list[int]:
        """The ids of the tokens whose text begins so."""
        return [token for token, own in enumerate(self._vocabulary) if own.startswith(text)]

    @cached_property
    def _vocabulary(self) -> list[str]:
        """Each token's text as it reads in mid-sequence, where its first space is kept."""
        anchor = self.encode("0")
        start = len(self.decode(anchor))
        return [self.decode([*anchor, token])[start:] for token in range(len(self.tokenizer))]

    @cached_property
    def thinks(self) -> bool:
        """Whether the template, with its options, has the model reason in a marked block."""
        return self.invites_reasoning([{"role": "user", "content": "."}])

    def invites_reasoning(self, messages: Sequence[Message]) -> bool:
        """Whether the template lets the model reason in a marked block after these messages."""
        if not self.templated:
            return False
        try:
            prompt = self.render(messages)
        except InputError:
            return False
        return leaves_room_to_reason(prompt, self.markup, self._declared)

    @property
    def markup(self) -> str:
        """The text of its chat template and its added tokens, where any marker of its own is."""
        return str(self.tokenizer.chat_template) + "".join(self.tokenizer.get_added_vocab())

    def between_turns(self, messages: Sequence[Message]) -> list[int]:
        """The ids that close the model's turn, give it `messages` and open its next turn."""
        _check_messages(messages)
        if not self.templated:
            return self.continuation("".join(f"\n\n{m['content']}" for m in messages) + "\n\n")
        text = self.render(chat := [*ANY_TURN, *messages])
        self._check_shown(chat, (), text)
        return self.continuation(text.rpartition(_REPLY)[2])

    def continuation(self, text: str) -> list[int]:
        """Ids for text in mid-sequence, without the space that some tokenizers put at a start."""
        anchor = self.encode("0")
        ids = self.encode("0" + text)
        kept = ids[: len(anchor)] == anchor and self.tokenizer.unk_token_id not in anchor
        return ids[len(anchor) :] if kept else self.encode(text)

    def cued(self, cue: str, answers: Sequence[str]) -> tuple[list[int], list[list[int]]]:
        """Ids for a cue and for each answer as it is tokenized there, a joined space included."""
        whole = [self.continuation(cue + answer) for answer in answers]
        columns = zip(self.continuation(cue), *whole, strict=False)
        shared = len(list(takewhile(lambda ids: len(set(ids)) == 1, columns)))
        if len(set(map(tuple, whole))) < len(whole):
            raise InputError(f"The answers {answers} are not all different in tokens.")
        if not shared or any(len(ids) == shared for ids in whole):
            raise InputError(f"The cue {cue!r} and each of the answers {answers} need a token.")
        return whole[0][:shared], [ids[shared:] for ids in whole]

    def render(
        self, messages: Sequence[Message], tools: Sequence[Any] = (), opening: bool = True
    ) -> str:
        options = dict(self.template_options)
        if clock := options.pop("strftime_now", None):
            template = self.tokenizer.get_chat_template(tools=list(tools) or None)
            options["chat_template"] = _dated(template, clock)
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                add_generation_prompt=opening,
                tokenize=False,
                **options,
            )
        except TemplateError as error:
            raise InputError(f"The chat template refuses these messages: {error}") from error


def _variables(template: str | Mapping[str, str]) -> set[str]:
    """The names that a chat template, or any of several, uses other than as attributes."""
    source = template if isinstance(template, str) else "".join(template.values())
    tokens = [(kind, text) for _, kind, text in Environment().lex(source) if kind != "whitespace"]
    return {
        text for (_, before), (kind, text) in pairwise(tokens) if kind == "name" and before != "."
    }


def _dated(template: str, clock: Callable[[str], str]) -> str:
    """The template with its date written in. transformers would turn a function into text."""
    return _TODAY.sub(lambda call: json.dumps(clock(call[2])), template)


def _check_messages(messages: Sequence[Message]) -> None:
    """Templates pass over an unknown role or a misnamed field in silence."""
    for number, message in enumerate(messages):
        if message.get("role") not in ROLES:
            raise unknown(f"role in message {number}:", message.get("role"), ROLES)
        if message.get("content") is None and not message.get("tool_calls"):
            raise InputError(f"Message {number} has no `content`, only {list(message)}.")


class TokenTexts:
    """The text of each of a growing list of ids, decoded only when it is asked for."""

    def __init__(self, codec: Codec, ids: list[int], tokens: Sequence[str] = ()) -> None:
        self.codec, self.ids = codec, ids
        self._tokens = list(tokens)
        self._complete = len(tokens)
        self._context = max((i for i in range(len(tokens)) if not i or tokens[i - 1]), default=0)

    def tokens(self, final: bool = False) -> list[str]:
        """A token that ends inside a character has no text, unless it is the `final` one."""
        for end in range(len(self._tokens) + 1, len(self.ids) + 1):
            self._tokens.append("")
            self._settle(end, wait=end - self._complete < _LONGEST_CHARACTER_RUN)
        if final and self._complete < len(self.ids):
            self._settle(len(self.ids), wait=False)
        return self._tokens

    def _settle(self, end: int, wait: bool) -> None:
        text = self.codec.decode_few(tuple(self.ids[self._context : end]))
        if wait and text.endswith("\ufffd"):
            return
        before = self.codec.decode_few(tuple(self.ids[self._context : self._complete]))
        self._tokens[end - 1] = text[len(before) :]
        self._context, self._complete = self._complete, end
