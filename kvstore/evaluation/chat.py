"""A user's turn in a model's chat template."""

from dataclasses import dataclass
from typing import Any

_CONTENT = "\x00prompt\x00"  # marks the place of the user's text


@dataclass(frozen=True)
class ChatTurn:
    """The text before a user's message, and that between it and the answer. Both are empty without a template."""

    tokenizer: Any
    templated: bool = False
    head: str = ""
    tail: str = ""

    @classmethod
    def of(cls, tokenizer: Any, raw: bool = False, system: str | None = None) -> "ChatTurn":
        if raw or tokenizer.chat_template is None:
            return cls(tokenizer)
        messages = [] if system is None else [{"role": "system", "content": system}]
        messages.append({"role": "user", "content": _CONTENT})
        template = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        head, found, tail = template.partition(_CONTENT)
        if not found:
            raise ValueError("it has no place for the prompt")
        return cls(tokenizer, True, head, tail)

    def begin(self, text: str) -> list[int]:
        """The ids of a prompt up to the end of `text`, with the turn still open."""
        return list(self.tokenizer(self.head + text, add_special_tokens=not self.templated, verbose=False).input_ids)

    def encode(self, text: str) -> list[int]:
        """The ids of `text` in the middle of a prompt."""
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
