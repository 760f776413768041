"""The wire formats of the three generating routes, whole and streamed."""

import itertools
import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from kvstore.server.bodies import Body, ResponseBody
from kvstore.server.choices import CallMade, ChoiceReader, Delta, ScoredToken
from kvstore.server.errors import ApiError
from kvstore.server.service import ServedModel

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def _event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


class Reply:
    """A stream is `start`, `update` for each delta, and `end` or `fail`. A whole reply is `whole`."""

    id_prefix, whole_object, chunk_object = "", "", ""

    def __init__(self, served: ServedModel, body: Body, readers: list[ChoiceReader]) -> None:
        self._served, self._body, self._readers = served, body, readers
        self._head = {"id": self.id_prefix + secrets.token_hex(12), "model": served.name}
        self._created, self._scored = int(time.time()), body.top_count() is not None

    def counts(self) -> tuple[int, int, int, int]:
        """Tokens of the prompts, the cached ones of those, tokens of the answers, and their reasoning."""
        firsts, every = self._readers[:: self._body.n], self._readers
        prompt, cached = sum(len(each.job.ids) for each in firsts), sum(each.cached_tokens for each in firsts)
        return prompt, cached, sum(each.tokens for each in every), sum(each.reasoning_tokens for each in every)

    def _usage(self) -> Json:
        prompt, cached, answer, reasoning = self.counts()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }

    def _token(self, token: int, logprob: float | None) -> Json:
        spelled, finite = self._served.vocabulary.spell(token), logprob and max(_LEAST_LOGPROB, logprob)
        return {"token": spelled.decode(errors="backslashreplace"), "bytes": list(spelled), "logprob": finite}

    def _tokens(self, scores: list[ScoredToken]) -> list[Json]:
        return [
            self._token(token, logprob) | {"top_logprobs": list(itertools.starmap(self._token, top.items()))}
            for token, logprob, top in scores
        ]

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        raise NotImplementedError

    def _envelope(self, deltas: list[Delta], streamed: bool) -> Json:
        choices = [
            {"index": each.index, "finish_reason": each.finish} | self._choice(each, streamed) for each in deltas
        ]
        kind = self.chunk_object if streamed else self.whole_object
        return self._head | {"object": kind, "created": self._created, "choices": choices}

    def whole(self, deltas: list[Delta]) -> Json:
        return self._envelope(deltas, False) | {"usage": self._usage()}

    def start(self) -> Iterator[str]:
        yield from ()

    def update(self, delta: Delta) -> Iterator[str]:
        yield _event(self._envelope([delta], True))

    def end(self) -> Iterator[str]:
        if self._body.stream_options.include_usage:
            yield _event(self._envelope([], True) | {"usage": self._usage()})
        yield "data: [DONE]\n\n"

    def fail(self, error: ApiError) -> Iterator[str]:
        yield _event({"error": error.details()})
        yield "data: [DONE]\n\n"


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, served: ServedModel, body: Body, readers: list[ChoiceReader]) -> None:
        super().__init__(served, body, readers)
        self._offsets = [0] * len(readers)  # characters that each choice's tokens have spelled

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        if not self._scored:
            return {"text": delta.content, "logprobs": None}
        tokens = self._tokens(delta.scores)
        characters = (sum(byte & 0xC0 != 0x80 for byte in each["bytes"]) for each in tokens)  # their first bytes
        *offsets, self._offsets[delta.index] = itertools.accumulate(characters, initial=self._offsets[delta.index])
        tops = [{other["token"]: other["logprob"] for other in (*each["top_logprobs"], each)} for each in tokens]
        logprobs = {
            "tokens": [each["token"] for each in tokens],
            "token_logprobs": [each["logprob"] for each in tokens],
            "top_logprobs": [None if None in top.values() else top for top in tops],
            "text_offset": offsets,
        }
        return {"text": delta.content, "logprobs": logprobs}


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, served: ServedModel, body: Body, readers: list[ChoiceReader]) -> None:
        super().__init__(served, body, readers)
        self._call_numbers = [itertools.count() for _ in readers]

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            | ({"index": next(self._call_numbers[delta.index])} if streamed else {})
            for call in delta.calls
        ]
        parts = {"content": delta.content, "reasoning_content": delta.reasoning, "tool_calls": calls}
        message = {name: part for name, part in parts.items() if part}
        logprobs = {"content": self._tokens(delta.scores)} if self._scored else None
        if streamed:
            return {"delta": message, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": None if calls else ""} | message, "logprobs": logprobs}

    def start(self) -> Iterator[str]:
        for reader in self._readers:
            choice = {"index": reader.index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
            yield _event(self._envelope([], True) | {"choices": [choice]})


class ResponseReply(Reply):
    """Its output is a list of items, and a stream tells how each begins, grows and ends."""

    id_prefix = "resp_"

    def __init__(self, served: ServedModel, body: Body, readers: list[ChoiceReader]) -> None:
        super().__init__(served, body, readers)
        self._items: list[Json] = []
        self._scores: list[ScoredToken] = []  # of tokens that have given no text yet
        self._numbers, self._status = itertools.count(), "in_progress"

    def _response(self, **more: Any) -> Json:
        body, (prompt, cached, answer, reasoning) = self._body, self.counts()
        assert isinstance(body, ResponseBody)
        usage = {
            "input_tokens": prompt,
            "output_tokens": answer,
            "total_tokens": prompt + answer,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": prompt - cached},
            "output_tokens_details": {"reasoning_tokens": reasoning},
        }
        asked = body.model_dump(include={"instructions", "temperature", "top_p", "parallel_tool_calls", "tools"})
        return self._head | asked | more | {
            "object": "response",
            "created_at": self._created,
            "status": self._status,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "max_output_tokens": body.max_tokens,
            "tool_choice": body.tool_choice.model_dump() if body.tool_choice.name else body.tool_choice.type,
            "output": self._items,
            "usage": None if self._status == "in_progress" else usage,
        }  # fmt: skip

    def _tell(self, kind: str, **fields: Any) -> str:
        data = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{kind}\n{_event(data)}"

    def _tell_of_item(self, kind: str, **fields: Any) -> str:
        item = self._items[-1]
        place = {"item_id": item["id"]} | ({"content_index": 0} if "content" in item else {})
        return self._tell(kind, output_index=len(self._items) - 1, **({} if "item" in fields else place), **fields)

    def _open(self, item: Json) -> Iterator[str]:
        yield from self._close("completed")
        self._items.append(item | {"id": f"{item['type']}_{secrets.token_hex(12)}", "status": "in_progress"})
        yield self._tell_of_item("output_item.added", item=self._items[-1])

    def _close(self, status: str) -> Iterator[str]:
        if self._items and (item := self._items[-1])["status"] == "in_progress":
            item["status"] = status
            for part in item.get("content", ()):
                yield self._tell_of_item(f"{part['type']}.done", text=part["text"], logprobs=part.get("logprobs", []))
                yield self._tell_of_item("content_part.done", part=part)
            yield self._tell_of_item("output_item.done", item=item)

    def _write(self, item: Json, part: Json, text: str, logprobs: list[Json]) -> Iterator[str]:
        if not self._items or self._items[-1]["type"] != item["type"]:
            yield from self._open(item | {"content": []})
            self._items[-1]["content"].append(part | {"text": ""})
            yield self._tell_of_item("content_part.added", part=self._items[-1]["content"][0])
        (part,) = self._items[-1]["content"]
        part["text"] += text
        part.get("logprobs", []).extend(logprobs)
        yield self._tell_of_item(f"{part['type']}.delta", delta=text, logprobs=logprobs)

    def _call(self, call: CallMade) -> Iterator[str]:
        yield from self._open({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""})
        self._items[-1]["arguments"] = call.arguments
        yield self._tell_of_item("function_call_arguments.delta", delta=call.arguments)
        yield self._tell_of_item("function_call_arguments.done", name=call.name, arguments=call.arguments)
        yield from self._close("completed")

    def start(self) -> Iterator[str]:
        yield self._tell("created", response=self._response())
        yield self._tell("in_progress", response=self._response())

    def update(self, delta: Delta) -> Iterator[str]:
        self._scores += delta.scores
        if delta.reasoning:
            yield from self._write(
                {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, delta.reasoning, []
            )
        if delta.content or (delta.finish and not (self._items or delta.calls)):
            part, scores = {"type": "output_text", "annotations": [], "logprobs": []}, self._tokens(self._scores)
            yield from self._write({"type": "message", "role": "assistant"}, part, delta.content, scores)
            self._scores = []
        for call in delta.calls:
            yield from self._call(call)
        if delta.finish:
            self._status = "incomplete" if delta.finish == "length" else "completed"
            yield from self._close(self._status)

    def end(self) -> Iterator[str]:
        yield self._tell(self._status, response=self._response())

    def fail(self, error: ApiError) -> Iterator[str]:
        self._status = "failed"
        yield self._tell("failed", response=self._response(error={"code": "server_error", "message": str(error)}))

    def whole(self, deltas: list[Delta]) -> Json:
        list(self.update(deltas[0]))
        return self._response()
