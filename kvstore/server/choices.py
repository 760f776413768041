"""From an answer's tokens to its text, reasoning, tool calls and log-probabilities."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream

from kvstore.server.grammars import CALL, END_CALL, END_THINK, THINK, Guide
from kvstore.server.worker import Job

_CONTEXT_TOKENS = 8  # of a prompt, that decide whether its continuation starts with a space
_CALL_FIELD = {"repeats": True, "close": END_CALL}
JSON_CALLS = {**_CALL_FIELD, "open_pattern": rf"\s*{CALL}", "content": "json", "transform": {"function": "{content}"}}
XML_CALLS = {
    **_CALL_FIELD,
    "open_pattern": rf"\s*{CALL}\s*<function=(?P<tool>.+?)>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<parameter=(?P<key>.+?)>\n?(?P<value>.*?)\n?</parameter>"},
    "transform": {"function": {"name": "{tool}", "arguments": "{content}"}},
}
THOUGHTS = {"open": THINK, "close_pattern": rf"\s*{END_THINK}"}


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


class StopFinder:
    """Lets a text through up to its first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: list[str]) -> None:
        self._stops, self.held, self.found = stops, "", False

    def feed(self, text: str) -> str:
        text = self.held + text
        if matches := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.held, self.found = "", True
            return text[: min(matches)[1]]
        cut = next(
            (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)), len(text)
        )
        self.held = text[cut:]
        return text[:cut]


@dataclass(eq=False)
class ChoiceReader:
    """Reads the tokens of one job."""

    index: int
    job: Job
    tokenizer: Any
    stops: StopFinder
    hidden_ids: frozenset[int] = frozenset()  # special tokens that mean nothing to the parser
    guide: Guide | None = None
    one_call: bool = False
    continues: bool = False  # the prompt's text, as a completion does
    echo: str | None = None  # the prompt's text, until it has been sent

    def __post_init__(self) -> None:
        self.tokens = self.cached_tokens = self.reasoning_tokens = self._calls = 0
        self._stream = DecodeStream(self.job.ids[-_CONTEXT_TOKENS:] if self.continues else [], skip_special_tokens=True)
        self._unsent: list[int] = []  # tokens that have given nothing yet
        self._streamed = 0  # how many of those `_stream` has seen
        self._parser: Any = None
        self._region = "content"
        self._trims = False  # whitespace that follows a tag is layout

    def parse_with(self, parser: Any) -> None:
        """Give it transformers' `ResponseParser`, where an answer may hold more than text."""
        self._parser = parser
        for event in parser.initial_events:  # a prompt may open the reasoning
            if event["type"] != "region_chunk":
                self._take(Delta(self.index), event)

    def read(self, tokens: Any, finished: bool) -> Delta:
        """`tokens` is from a `JobReport`."""
        delta, ended = Delta(self.index), False
        self.cached_tokens = max(self.cached_tokens, getattr(tokens, "cached_tokens", 0))
        scored = "top_logprobs" in self.job.options
        if self.echo is not None:
            delta.content, self.echo = self.echo, None
            if scored:
                tops = tokens.prompt_top_logprobs or [{}] * len(tokens.prompt_logprobs)
                delta.scores += map(ScoredToken, self.job.ids, [None, *tokens.prompt_logprobs], [{}, *tops])
        for at, token in enumerate(tokens):
            self.tokens += 1
            if ended := token in (self.job.options["eos_token_id"] or ()):
                break
            if scored:
                delta.scores.append(ScoredToken(token, tokens.logprobs[at], (tokens.top_logprobs[at:] or [{}])[0]))
            if token not in self.hidden_ids:
                self._unsent.append(token)
                self._parse(delta, token)
            if ended := self.stops.found or (self.one_call and self._calls > 0):
                break
        if finished or ended:
            if not self.stops.found:
                self._parse(delta, None)
            delta.content += self.stops.held
            whole = ended or (self.guide is not None and self.guide.complete)
            delta.finish = "length" if not whole else "tool_calls" if self._calls else "stop"
        return delta

    def _parse(self, delta: Delta, token: int | None) -> None:
        """None ends the answer."""
        if self._parser is not None:
            try:
                for event in self._parser.finalize()[1] if token is None else self._parser.feed([token]):
                    self._take(delta, event)
                self.reasoning_tokens += token is not None and self._region not in ("content", "tool_calls")
                return
            except (ValueError, KeyError, TypeError):  # a call that is malformed or cut short stays text
                self._parser = None
        if token is None:  # a character that is cut short
            text = self.tokenizer.decode(self._unsent, skip_special_tokens=True)
        else:
            fresh = self._unsent[self._streamed :]
            text = self._stream.step(self.tokenizer.backend_tokenizer, fresh) or ""
            self._streamed = 0 if text else len(self._unsent)
        if text:
            self._unsent.clear()
            delta.content += self.stops.feed(text)

    def _take(self, delta: Delta, event: dict[str, Any]) -> None:
        name = event["field"]
        if event["type"] != "region_chunk":
            self._region = name if event["type"] == "region_open" else "content"
            self._trims |= name != "content"
        if name == "tool_calls":
            if event["type"] == "region_close":
                for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                    tool, arguments = call["function"]["name"], call["function"].get("arguments", {})
                    if not isinstance(tool, str):
                        raise TypeError("a tool's name is a string")
                    if not (self.one_call and self._calls):
                        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
                        delta.calls.append(CallMade(f"call_{secrets.token_hex(12)}", tool, text))
                        self._calls += 1
                self._unsent.clear()
        elif text := event.get("text", "").lstrip() if self._trims else event.get("text", ""):
            self._trims = False
            self._unsent.clear()
            if name != "content":
                delta.reasoning += text
            elif not self.stops.found:
                delta.content += self.stops.feed(text)
