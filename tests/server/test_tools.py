"""Tool calls, reasoning, and answers that must follow a JSON schema."""

import json
import select
import socket
from typing import Literal

import pydantic
import pytest

from tests.server import models
from tests.server.models import END
from tests.server.running import refused, running, saying, user


class Trip(pydantic.BaseModel, extra="forbid", strict=True):
    city: Literal["Paris", "Zürich"]
    days: int = pydantic.Field(ge=1, le=9)


SCHEMA = Trip.model_json_schema()
FUNCTIONS = [{"name": "book", "parameters": SCHEMA}, {"name": "rest"}]
TOOLS = [{"type": "function", "function": each} for each in FUNCTIONS]
FLAT_TOOLS = [{"type": "function", **each} for each in FUNCTIONS]
FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
TRIP = {"city": "Zürich", "days": 3}
BOOK = '<tool_call>\n{"name": "book", "arguments": {"city": "Zürich", "days": 3}}\n</tool_call>'
REST = '<tool_call>\n{"name": "rest", "arguments": {}}\n</tool_call>'
XML_BOOK = (
    "<tool_call>\n<function=book>\n<parameter=city>\nZürich\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
    "</function>\n</tool_call>"
)
PAIRED_BOOK = (
    "<tool_call>book\n<arg_key>city</arg_key>\n<arg_value>Zürich</arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>3</arg_value>\n</tool_call>"
)
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


def parts(own, **options):
    """The reasoning, the text, the calls and the finish reason, which a stream must give too."""
    options = {"model": own.name, "messages": user("Go"), "max_tokens": 400} | options
    choice = own.client.chat.completions.create(**options).choices[0]
    streamed = [chunk.choices[0] for chunk in own.client.chat.completions.create(**options, stream=True)]
    assert [call.index for each in streamed for call in each.delta.tool_calls or []] == list(
        range(len(choice.message.tool_calls or []))
    )

    def joined(messages, finish):
        calls = [call.function for each in messages for call in each.tool_calls or []]
        return (
            "".join(getattr(each, "reasoning_content", "") for each in messages),
            "".join(each.content or "" for each in messages),
            [(call.name, json.loads(call.arguments)) for call in calls],
            finish,
        )

    whole = joined([choice.message], choice.finish_reason)
    assert joined([each.delta for each in streamed], streamed[-1].finish_reason) == whole
    return whole


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (BOOK, ("", "", [("book", TRIP)], "tool_calls")),
        (f"Well.\n{BOOK}\n{REST}\n", ("", "Well.", [("book", TRIP), ("rest", {})], "tool_calls")),
        (f"<think>\nHm.\n</think>\n\n{REST}", ("Hm.", "", [("rest", {})], "tool_calls")),
        ("\n<think>\nHm.\n</think>\n\nNo.", ("Hm.", "No.", [], "stop")),
    ],
)
def test_reasoning_and_calls_come_apart_from_the_text(own, answer, expected):
    with saying(own, answer + END):
        assert parts(own, tools=TOOLS) == expected


def test_reasoning_that_the_prompt_has_opened(own):
    with saying(own, f"Hm.</think>No.{END}"):
        assert parts(own, extra_body=THINKING) == ("Hm.", "No.", [], "stop")
        assert own.chat(extra_body=THINKING).usage.completion_tokens_details.reasoning_tokens == 4


@pytest.mark.parametrize(
    "call",
    ["{oops}", "[]", '{"name": 3}', '{"name": "book", "arguments": 3}', '{"name": "book", "parameters": {"a": 1}}'],
)
def test_a_malformed_call_stays_text(own, call):
    with saying(own, (text := f"Well. <tool_call>{call}</tool_call> Done.") + END):
        assert parts(own, tools=TOOLS) == ("", text, [], "stop")


def test_a_call_stays_text_where_no_tool_may_be_called(own):
    with saying(own, BOOK + END):
        assert parts(own) == parts(own, tools=TOOLS, tool_choice="none") == ("", BOOK, [], "stop")


def test_without_parallel_calls_the_answer_ends_with_the_first(own):
    with saying(own, BOOK + REST + END):
        assert parts(own, tools=TOOLS, parallel_tool_calls=False) == ("", "", [("book", TRIP)], "tool_calls")
        response = own.respond(tools=FLAT_TOOLS, parallel_tool_calls=False, max_output_tokens=400)
        assert [each.name for each in response.output] == ["book"]


@pytest.mark.parametrize(
    ("template", "call"),
    [(models.JSON_TOOLS, BOOK), (models.XML_TOOLS, XML_BOOK), (models.PAIRED_TOOLS, PAIRED_BOOK)],
    ids=["json", "xml", "pairs"],
)
def test_each_form_of_call_is_read_whole_and_one_that_is_cut_short_is_no_call(tmp_path, template, call):
    with running(models.save(tmp_path, models.byte_tokenizer(template))) as own:
        with saying(own, call + END):
            assert parts(own, tools=TOOLS) == ("", "", [("book", TRIP)], "tool_calls")
        code = "  if a < 1:\n    007 "
        with saying(own, call.replace("Zürich", json.dumps(code)[1:-1] if call is BOOK else code) + END):
            assert parts(own, tools=TOOLS)[2] == [("book", TRIP | {"city": code})]
        with saying(own, start := call[: call.index("days")]):
            assert parts(own, tools=TOOLS) == ("", start, [], "length")


def test_the_tokenizers_own_response_template_comes_first(tmp_path):
    tokenizer = models.byte_tokenizer()
    calls = {"open_pattern": r"CALL (?P<tool>\w+) ", "content": "json", "repeats": True}  # the answer's end closes it
    calls["transform"] = {"type": "function", "function": {"name": "{tool}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "((", "close": "))"}, "tool_calls": calls, "content": {}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    with running(models.save(tmp_path, tokenizer)) as own, saying(own, f"((Hm.))So.CALL book {json.dumps(TRIP)}{END}"):
        assert parts(own, tools=TOOLS) == ("Hm.", "So.", [("book", TRIP)], "tool_calls")


def test_a_responses_output_goes_back_in_as_the_same_turn_as_a_chats(own):
    with saying(own, f"<think>Hm.</think>Well.{BOOK}{REST}{END}"):
        message = own.chat(tools=TOOLS, max_tokens=400).choices[0].message
        options = {"model": own.name, "input": "Hello", "tools": FLAT_TOOLS}
        with own.client.responses.stream(**options) as stream:
            output = stream.get_final_response().output
    assert [each.type for each in output] == ["reasoning", "message", "function_call", "function_call"]
    results = [{"type": "function_call_output", "call_id": each.call_id, "output": "Done."} for each in output[2:]]
    response = own.respond([*user("Hello"), *output, *results], tools=FLAT_TOOLS)
    results = [{"role": "tool", "tool_call_id": each.id, "content": "Done."} for each in message.tool_calls]
    calls = [{"function": {"name": "book", "arguments": TRIP}}, {"function": {"name": "rest", "arguments": {}}}]
    turn = {"role": "assistant", "reasoning_content": "Hm.", "content": "Well.", "tool_calls": calls}
    ids = own.prompt([*user("Hello"), turn, *results], tools=TOOLS)
    chat = own.chat(messages=[*user("Hello"), message, *results], tools=TOOLS)
    assert chat.usage.prompt_tokens == response.usage.input_tokens == len(ids)
    assert chat.choices[0].message.content == response.output_text == own.tokenizer.decode(own.stock_ids(ids))


@pytest.fixture
def sampled(own):
    """Options under which the random model writes anything that it may, but does not start to reason."""
    return {"temperature": 1, "seed": 0, "logit_bias": {own.tokenizer.convert_tokens_to_ids("<think>"): -100}}


def test_a_random_model_is_held_to_a_schema(own, sampled):
    options = {"model": own.name, "messages": user("Go"), "response_format": Trip, "n": 8, **sampled}
    choices = own.client.chat.completions.parse(**options).choices
    assert len({each.message.parsed.days for each in choices}) > 1 and {each.finish_reason for each in choices} == {
        "stop"
    }
    assert Trip.model_validate_json(parts(own, response_format=FORMAT, **sampled)[1])
    assert own.client.responses.parse(model=own.name, input="Go", text_format=Trip, extra_body=sampled).output_parsed
    assert own.text(response_format={"type": "json_object"}, max_tokens=1, **sampled) == "{"


def test_a_schema_binds_only_after_the_reasoning(own):
    with saying(own, f"Hm.</think>\n\n{json.dumps(TRIP)}{END}".replace("\\u00fc", "ü")):
        reasoning, text, *_ = parts(own, response_format=FORMAT, extra_body=THINKING)
    assert (reasoning, json.loads(text)) == ("Hm.", TRIP)


def test_a_random_model_is_held_to_the_tool_choice(own, sampled):
    _, text, [(name, arguments)], finish = parts(
        own, tools=TOOLS, tool_choice=TOOLS[0] | {"function": {"name": "book"}}, **sampled
    )
    assert (text, name, finish) == ("", "book", "tool_calls") and Trip.model_validate(arguments)
    sampled["logit_bias"][own.tokenizer.eos_token_id] = 100
    choices = own.chat(tools=TOOLS, tool_choice="required", n=16, max_tokens=400, **sampled).choices
    assert {call.function.name for each in choices for call in each.message.tool_calls} == {"book", "rest"}
    named = {"type": "function", "name": "rest"}
    (call,) = own.respond(tools=FLAT_TOOLS, tool_choice=named, max_output_tokens=400, extra_body=sampled).output
    assert (call.name, call.arguments) == ("rest", "{}")
    with refused("tool_choice"):
        own.chat(tools=TOOLS[:1], tool_choice={"type": "function", "function": {"name": "rest"}})


def test_a_strict_tool_binds_its_arguments_and_leaves_text_free(own, sampled):
    strict = [{"type": "function", "function": FUNCTIONS[0] | {"strict": True}}]
    assert own.text(tools=strict) == own.text(tools=TOOLS[:1])
    sampled["logit_bias"][own.tokenizer.convert_tokens_to_ids("<tool_call>")] = 100
    [(name, arguments)] = parts(own, tools=strict, parallel_tool_calls=False, **sampled)[2]
    assert name == "book" and Trip.model_validate(arguments)


@pytest.mark.parametrize(
    "schema", [{"type": "nothing"}, {"type": "array", "uniqueItems": True}, {"$ref": "#/absent"}], ids=str
)
def test_a_schema_that_cannot_be_enforced_is_refused(own, schema):
    with refused("response_format", "cannot be enforced"):
        own.chat(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})


def test_a_schemas_reference_is_not_fetched(own):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        schema = {"$ref": f"http://127.0.0.1:{mock.getsockname()[1]}/schema.json"}
        with refused("response_format"):
            own.chat(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})
        assert select.select([mock], [], [], 0)[0] == []


def test_options_that_forbid_all_that_a_schema_allows_fail_that_request_alone(own):
    banned = own.tokenizer.encode("{<think>")
    with refused(None, "forbid every token"):
        own.chat(response_format=FORMAT, extra_body={"generation_config": {"suppress_tokens": banned}})
    assert own.http.get("/health").status_code == 200 and own.text() == own.stock_text()
