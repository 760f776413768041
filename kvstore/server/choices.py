"""From an answer's tokens to its text, reasoning, tool calls and log-probabilities."""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvstore.engine.tokens import Tokens
from kvstore.server.bodies import ToolCall
from kvstore.server.grammars import CALL, END_CALL, END_THINK, THINK, Guide
from kvstore.server.text import StopFinder, TextStream
from kvstore.server.worker import Job

_NOT_REASONING = ("content", "tool_calls")  # templates have several names for it
# Fields of transformers' response templates, for the tags that a chat template uses.
_CALL_FIELD = {"repeats": True, "close": END_CALL}
JSON_CALLS = {**_CALL_FIELD, "open_pattern": rf"\s*{CALL}", "content": "json", "transform": {"function": "{content}"}}
XML_CALLS = {
    **_CALL_FIELD,
    "open_pattern": rf"\s*{CALL}\s*<function=(?P<tool>.+?)>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<parameter=(?P<key>.+?)>\n?(?P<value>.*?)\n?</parameter>"},
    "transform": {"function": {"name": "{tool}", "arguments": "{content}"}},
}
PAIRED_CALLS = {
    **XML_CALLS,
    "open_pattern": rf"\s*{CALL}\s*(?P<tool>[^\s<]+)",
    "content_args": {"tag_pattern": r"<arg_key>(?P<key>.+?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"},
}
# What a chat template that uses the tags writes between them, and the field that reads it.
CALL_FORMATS = {"<function=": XML_CALLS, "<arg_key>": PAIRED_CALLS, r'arguments\\?"': JSON_CALLS}
THOUGHTS = {"open_pattern": rf"\A\s*{THINK}", "close_pattern": rf"\s*{END_THINK}"}


class ScoredToken(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first token
    top: dict[int, float]


class CallMade(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON


@dataclass
class Delta:
    """What is new in one choice."""

    index: int
    reasoning: str = ""
    content: str = ""
    calls: list[CallMade] = field(default_factory=list)
    scores: list[ScoredToken] = field(default_factory=list)
    finish: str | None = None

    def join(self, later: "Delta") -> None:
        self.reasoning += later.reasoning
        self.content += later.content
        self.calls += later.calls
        self.scores += later.scores
        self.finish = later.finish


@dataclass(eq=False)
class ChoiceReader:
    """Reads the tokens of one job."""

    index: int
    job: Job
    text: TextStream
    stops: StopFinder
    echo: str | None = None  # the prompt's text, until it has been sent
    guide: Guide | None = None
    one_call: bool = False  # whether the answer ends with its first tool call

    def __post_init__(self) -> None:
        self.tokens = self.cached_tokens = self.reasoning_tokens = self._calls = 0
        self._parser: Any = None
        self._unparsed: list[int] = []  # tokens of which the parser has given nothing yet
        self._region = "content"
        self._after_tag = False  # whitespace there is layout

    def parse_with(self, parser: Any, hidden_ids: frozenset[int]) -> None:
        """Give it transformers' `ResponseParser`, and the special tokens that mean nothing to that."""
        self._parser, self._hidden_ids = parser, hidden_ids
        for event in parser.initial_events:  # a prompt may open the reasoning
            if event["type"] != "region_chunk":
                self._take(Delta(self.index), event | {"value": []})

    def read(self, tokens: Tokens, finished: bool) -> Delta:
        delta, ended, scored = Delta(self.index), False, "top_logprobs" in self.job.options
        self.cached_tokens = max(self.cached_tokens, tokens.cached_tokens)
        if self.echo is not None:
            delta.content, self.echo = self.echo, None
            if scored:
                logprobs = [None, *tokens.prompt_logprobs[1:]]
                delta.scores += map(ScoredToken, self.job.ids, logprobs, tokens.prompt_top_logprobs)
        for at, token in enumerate(tokens):
            self.tokens += 1
            if ended := token in (self.job.options["eos_token_id"] or ()):
                break
            if scored:
                delta.scores.append(ScoredToken(token, tokens.logprobs[at], tokens.top_logprobs[at]))
            self._write(delta, token)
            if ended := self.stops.found or (self.one_call and self._calls > 0):
                break
        if finished or ended:
            self._finish(delta, ended or (self.guide is not None and self.guide.complete))
        return delta

    def _write(self, delta: Delta, token: int) -> None:
        if self._parser is None:
            delta.content += self.stops.feed(self.text.feed(token))
        elif token not in self._hidden_ids:
            self._unparsed.append(token)
            self._parse(delta, lambda: self._parser.feed([token]))
            self.reasoning_tokens += self._region not in _NOT_REASONING

    def _finish(self, delta: Delta, whole: bool) -> None:
        if self._region == "tool_calls" and not whole:  # the parser would make a call of the arguments so far
            self._stop_parsing(delta)
        if self._parser is not None:
            self._parse(delta, lambda: self._parser.finalize()[1])
        delta.content += self.stops.feed(self.text.flush()) + self.stops.held
        delta.finish = "length" if not (whole or self.stops.found) else "tool_calls" if self._calls else "stop"

    def _parse(self, delta: Delta, events: Callable[[], list[dict[str, Any]]]) -> None:
        try:
            for event in events():
                self._take(delta, event)
        except Exception:  # a malformed call fails in the parser or in `_take`, with an error of any type
            self._stop_parsing(delta)

    def _stop_parsing(self, delta: Delta) -> None:
        """What the parser holds, and all that follows, is text."""
        self._parser, self._region = None, "content"
        for token in self._unparsed:
            self._write(delta, token)

    def _take(self, delta: Delta, event: dict[str, Any]) -> None:
        name, text = event["field"], event.get("text", "")
        if event["type"] != "region_chunk":
            self._region = name if event["type"] == "region_open" else "content"
            self._after_tag |= name != "content"
        if name == "tool_calls":
            if event["type"] == "region_close":
                values = event["value"] if isinstance(event["value"], list) else [event["value"]]
                calls = list(map(_call_made, values))[: 1 - self._calls if self.one_call else None]
                delta.calls += calls
                self._calls += len(calls)
                self._unparsed.clear()
        elif text := text.lstrip() if self._after_tag else text:
            self._after_tag = False
            self._unparsed.clear()
            if name == "content":
                delta.content += self.stops.feed(text)
            else:
                delta.reasoning += text
        elif name != "content":
            self._unparsed.clear()


def _call_made(parsed: dict[str, Any]) -> CallMade:
    call = ToolCall.model_validate({"arguments": {}} | parsed["function"])
    return CallMade(f"call_{secrets.token_hex(12)}", call.name, json.dumps(call.arguments, ensure_ascii=False))
