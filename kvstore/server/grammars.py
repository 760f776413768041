"""JSON schemas and forced tool calls, as llguidance grammars over a request's tokens."""

import copy
import functools
import json
from typing import Any

import llguidance
import torch
from tokenizers import decoders

from kvstore.server.bodies import Tool
from kvstore.server.errors import ApiError

CALL, END_CALL, THINK, END_THINK = "<tool_call>", "</tool_call>", "<think>", "</think>"
# Under unbounded whitespace a small model may never write anything else.
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r"[ \n\t]{1,40}", "coerce_one_of": True}}


class Guide:
    """Holds one answer to a grammar: it is the logits processor, and `is_complete` the stopping criterion."""

    def __init__(self, matcher: llguidance.LLMatcher, prompt_tokens: int) -> None:
        self._matcher, self._seen, self.complete = matcher.deep_copy(), prompt_tokens, False

    def _catch_up(self, ids: torch.Tensor) -> None:
        self._matcher.consume_tokens(ids[0, self._seen :].tolist())
        self._seen = ids.shape[1]

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._catch_up(ids)
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        scores = scores.masked_fill(allowed[: scores.shape[1]].to(scores.device) == 0, -torch.inf)
        if self._matcher.is_error() or scores.max() == -torch.inf:
            raise ApiError(
                "the schema is too complex to follow, or the other options forbid every token that it allows"
            )
        return scores

    def is_complete(self, ids: torch.Tensor, _scores: Any, **_: Any) -> torch.Tensor:
        self._catch_up(ids)
        self.complete = self._matcher.is_stopped() and not self._matcher.is_error()
        return torch.tensor([self.complete], device=ids.device)


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | _JSON_OPTIONS)}"


class Vocabulary:
    """A model's tokens as bytes, and grammars over them."""

    def __init__(self, tokenizer: Any, size: int, end_ids: list[int]) -> None:
        self._backend, self.size, self.end_ids = tokenizer.backend_tokenizer, size, end_ids

    @functools.cached_property
    def _tokens(self) -> llguidance.LLTokenizer:
        backend = copy.copy(self._backend)
        backend.no_padding(), backend.no_truncation()
        if "ByteLevel" not in repr(backend.decoder):  # llguidance knows SentencePiece's spelling in this form alone
            backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        backend.add_special_tokens([spare := "<|no end|>"])  # it would take token 0 for the end that a model lacks
        ends = [each for each in self.end_ids if each < backend.get_vocab_size()] or [backend.token_to_id(spare)]
        return llguidance.LLTokenizer(backend.to_str(), max(self.size, backend.get_vocab_size()), ends)

    def spell(self, token: int) -> bytes:
        return self._tokens.decode_bytes([token])

    def _tag(self, tag: str) -> str:
        token = self._backend.token_to_id(tag)
        return f"<[{token}]>" if token is not None and self._tokens.is_special_token(token) else json.dumps(tag)

    def _text_until(self, rule: str, tag: str) -> str:
        return f"{rule}{'[lazy]' * self._tag(tag).startswith(chr(34))}: TEXT {self._tag(tag)}"

    def matcher(
        self, schema: dict[str, Any] | None, tools: list[Tool], forced: bool, thinking: bool | None, param: str
    ) -> llguidance.LLMatcher:
        """An answer is calls of `tools`; unless those are `forced`, it may be JSON of the `schema`, or else any text.

        Before that comes reasoning: `thinking` is whether the prompt has opened it, or None if the model has none.
        """
        calls = f"calls: {self._tag(CALL)} call (GAP? {self._tag(CALL)} call)*"
        answer = (
            "calls" if forced else "(before_call call)* TEXT" if schema is None else "data" + " | calls" * bool(tools)
        )
        thought = {None: "", True: "thought GAP?", False: f"({self._tag(THINK)} thought GAP?)?"}[thinking]
        rules = [f"start: {thought} ({answer})", r"TEXT: /(?s:.*)/", r"GAP: /[ \n]{1,2}/"]
        rules += [self._text_until("thought", END_THINK), self._text_until("before_call", CALL)]
        if schema is not None:
            rules.append(f"data: {_json(schema)}")
        if tools:
            choices = " | ".join(f"tool{at}" for at in range(len(tools)))
            rules += [calls, f'call: GAP? ({choices}) "}}" GAP? {self._tag(END_CALL)}']
        for at, tool in enumerate(tools):
            head = json.dumps(f'{{"name": {json.dumps(tool.name)}, "arguments": ')
            parameters = (tool.parameters or {"additionalProperties": False}) if forced or tool.strict else {}
            rules += [f"tool{at}: {head} arguments{at}", f"arguments{at}: {_json({'type': 'object'} | parameters)}"]
        matcher = llguidance.LLMatcher(self._tokens, "\n".join(rules), log_level=0)
        if matcher.is_error():
            raise ApiError(f"{param}: the schema cannot be enforced: {matcher.get_error().splitlines()[0]}", param)
        return matcher
