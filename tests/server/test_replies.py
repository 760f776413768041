"""What goes over the wire: streams, usage, errors, metrics, and text that is made of bytes."""

import json
import random

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from kvstore.server.text import StopFinder, TextStream
from tests.server import models
from tests.server.running import running, saying, user

SAMPLED = {"n": 2, "temperature": 1, "seed": 5, "max_tokens": 30, "stop": ["ab", "Z"]}


def test_a_streamed_chat_adds_up_to_the_whole_one(own):
    whole = own.chat(logprobs=True, **SAMPLED)
    *chunks, last = own.chat(logprobs=True, stream=True, stream_options={"include_usage": True}, **SAMPLED)
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        parts = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert parts[0].delta.role == "assistant" and len(parts) > 2
        assert "".join(each.delta.content or "" for each in parts) == choice.message.content
        assert [each.finish_reason for each in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        tokens = [entry.bytes for each in parts[1:] for entry in each.logprobs.content]
        assert tokens == [entry.bytes for entry in choice.logprobs.content]


def test_a_streamed_completion_adds_up_to_the_whole_one(own):
    options = {"echo": True, "logprobs": 1, **SAMPLED}
    chunks = list(own.complete(stream=True, **options))
    for choice in own.complete(**options).choices:
        parts = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert "".join(each.text for each in parts) == choice.text
        assert [at for each in parts for at in each.logprobs.text_offset] == choice.logprobs.text_offset


def test_a_streamed_response_tells_of_each_stage(own):
    events = list(own.respond(stream=True, max_output_tokens=2))
    assert [each.type.removeprefix("response.") for each in events] == [
        "created", "in_progress", "output_item.added", "content_part.added", "output_text.delta", "output_text.delta",
        "output_text.done", "content_part.done", "output_item.done", "incomplete",
    ]  # fmt: skip
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert events[4].delta + events[5].delta == events[-1].response.output_text == own.stock_text(count=2)
    assert events[-1].response.incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize(
    ("path", "body"), [("chat/completions", {"messages": user("a")}), ("completions", {"prompt": "a"})]
)
def test_a_stream_ends_in_done(own, path, body):
    reply = own.http.post(f"/v1/{path}", json=body | {"max_tokens": 2, "stream": True})
    assert reply.headers["content-type"].startswith("text/event-stream") and reply.text.endswith("\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize("text", ["", " Zoë\u2019s 🐈\n\n", "1 < 2 <tool", "a <think> b"])
def test_text_arrives_as_the_model_wrote_it(own, text):
    with saying(own, text + models.END):
        reply, response = own.chat(max_tokens=99), own.respond(max_output_tokens=99)
        streamed = [chunk.choices[0].delta.content or "" for chunk in own.chat(max_tokens=99, stream=True)]
        assert own.complete(max_tokens=99).choices[0].text == text
    assert reply.choices[0].message.content == response.output_text == "".join(streamed) == text
    assert (reply.choices[0].finish_reason, response.status) == ("stop", "completed")


def test_a_continuation_keeps_its_first_space_and_a_chats_answer_does_not(tmp_path):
    with running(models.save(tmp_path, models.sentencepiece_tokenizer())) as own, saying(own, "b a é"):
        assert (own.complete("a").choices[0].text, own.text("a")) == (" b a é", "b a é")
        assert own.complete("a \ufffd").choices[0].text == " b a é"
        assert own.complete("a", logprobs=0).choices[0].logprobs.tokens == [" b", " a", " ", "\\xc3", "\\xa9"]


def test_a_tokenizer_of_whole_words_has_logprobs(tmp_path):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{id}": id for id in range(97)}, unk_token="w1"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    with running(models.save(tmp_path, transformers.PreTrainedTokenizerFast(tokenizer_object=core))) as own:
        choice = own.complete("w5 w6", logprobs=0).choices[0]
        assert choice.text.split() == choice.logprobs.tokens == [f"w{id}" for id in own.stock_ids([5, 6])]


@pytest.mark.parametrize("make", [models.byte_tokenizer, models.sentencepiece_tokenizer])
def test_bytes_that_are_not_utf8_never_stop_a_stream(make):
    tokenizer, chance = make(), random.Random(0)
    for _ in range(200):
        stream = TextStream(tokenizer, tokenizer.encode("a"), continues=False)
        ids = [chance.randrange(256) for _ in range(6)] + tokenizer.encode("a b")
        assert ("".join(map(stream.feed, ids)) + stream.flush()).endswith("a b")


@given(st.lists(st.text("ab", max_size=3), max_size=6), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_how_a_text_is_cut_into_pieces_does_not_move_its_stop(pieces, stops):
    text, finder = "".join(pieces), StopFinder(stops)
    ends = (
        (end, stop)
        for end in range(len(text) + 1)
        for stop in sorted(stops, key=len)[::-1]
        if text[:end].endswith(stop)
    )
    end, stop = next(ends, (len(text), ""))
    assert "".join(map(finder.feed, pieces)) + finder.held == text[: end - len(stop)]
    assert finder.found == bool(stop)


MALFORMED = [b"", b"{", b"[]", b"null", b"{}", b"\xff", b"[" * 10_000, b'{"prompt": "\\ud800"}', b'{"top_p": NaN}']


@pytest.mark.parametrize("path", ["chat/completions", "completions", "responses"])
def test_a_malformed_body_gets_400_and_a_message(own, path):
    for body in MALFORMED:
        reply = own.http.post(f"/v1/{path}", content=body, headers={"Content-Type": "application/json"})
        assert reply.status_code == 400 and reply.json()["error"]["message"], body[:30]


def mutated(value, chance):
    """`value` with one part replaced by something odd."""
    if isinstance(value, (dict, list)) and value and chance.random() < 0.85:
        value = value.copy()
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutated(value[key], chance)
        return value
    return chance.choice([None, True, -1, 0, 3, 2**80, 1e-320, 1e308, "", "x", "\0", [], [None], {}, {"type": []}])


def test_no_odd_value_anywhere_in_a_body_gets_status_500(own):
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    tool, call = {"name": "f", "parameters": schema, "strict": True}, {"name": "f", "arguments": "{}"}
    shared = {"temperature": 1, "top_p": 0.5, "top_k": 3, "min_p": 0.1, "seed": 1, "stop": ["a"], "cache_salt": "s"}
    shared |= {
        "logit_bias": {"1": 1},
        "generation_config": {"min_new_tokens": 1, "eos_token_id": [3], "typical_p": 0.5},
    }
    turns = [*user([{"type": "text", "text": "a"}]), {"role": "assistant", "tool_calls": [{"function": call}]}]
    bodies = {
        "completions": {"prompt": [[1, 2]], "n": 1, "echo": True, "logprobs": 1},
        "chat/completions": {
            "messages": [*turns, {"role": "tool", "content": "b", "tool_call_id": "c"}],
            "tools": [{"type": "function", "function": tool}],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
            "chat_template_kwargs": {"enable_thinking": True},
        },
        "responses": {
            "input": [*user("a"), {"type": "function_call", **call}, {"type": "function_call_output", "output": "b"}],
            "tools": [{"type": "function", **tool}],
            "text": {"format": {"type": "json_schema", "schema": schema}},
        },
    }
    chance = random.Random(0)
    for path, body in bodies.items():
        statuses = set()
        for _ in range(200):
            name = chance.choice([*body, *body, *shared])
            odd = body | shared | {"max_output_tokens" if path == "responses" else "max_tokens": 2}
            odd[name] = mutated(odd[name], chance)
            reply = own.http.post(f"/v1/{path}", json=odd)
            assert reply.status_code in (200, 400), json.dumps(odd)
            statuses.add(reply.status_code)
        assert statuses == {200, 400}


@pytest.mark.parametrize("path", ["/reset", "/load_model", "/v1/audio/transcriptions", "/docs", "/openapi.json"])
def test_there_is_no_other_route(own, path):
    for reply in (own.http.get(path), own.http.post(path)):
        assert reply.status_code == 404 and path in reply.json()["error"]["message"]


def test_metrics_count_requests_and_tokens(folder):
    with running(folder) as own:
        own.complete("Hello"), own.http.post("/v1/completions", json={})
        assert [own.metric("requests_total", status=status) for status in ("200", "400")] == [1, 1]
        assert [own.metric("tokens_total", kind=kind) for kind in ("prompt", "answer")] == [5, 8]
        assert (own.metric("first_token_seconds_count"), own.metric("open_choices")) == (1, 0)
