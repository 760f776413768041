"""A real model calls a tool and uses its result."""

import json

import huggingface_hub
import pytest

from tests.server.running import running, user

MODEL = "ibm-granite/granite-4.0-350m"
QUESTION, RESULT = "What is the weather in Paris?", '{"temperature_celsius": 23, "sky": "clear"}'
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture(scope="module")
def granite():
    try:
        huggingface_hub.hf_hub_download(MODEL, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded here: {error}")
    with running(MODEL, "--dtype", "float32", "--max-tokens", 2048) as own:
        yield own


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_goes_through_a_tool_call_and_its_result(granite, stream):
    def ask(messages):
        options = {"model": MODEL, "messages": messages, "tools": TOOLS, "max_tokens": 40, "temperature": 0}
        if not stream:
            return granite.client.chat.completions.create(**options)
        with granite.client.chat.completions.stream(**options, stream_options={"include_usage": True}) as events:
            return events.get_final_completion()

    first = ask(user(QUESTION))
    message, (call,) = first.choices[0].message, first.choices[0].message.tool_calls
    assert (first.choices[0].finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"} and not message.content
    second = ask([*user(QUESTION), message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}])
    assert second.choices[0].finish_reason == "stop" and "23" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_a_response_goes_through_a_strict_tool_call_and_its_result(granite):
    options = {"tools": [{"type": "function", "strict": True, **FUNCTION}], "max_output_tokens": 40}
    (call,) = granite.respond(QUESTION, **options).output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    assert "23" in granite.respond([*user(QUESTION), call, result], **options).output_text


def test_an_answer_follows_a_schema(granite):
    wanted = {
        "type": "json_schema",
        "json_schema": {"name": "capital", "schema": PARAMETERS | {"additionalProperties": False}},
    }
    assert json.loads(granite.text("What is the capital of France?", response_format=wanted, max_tokens=20)) == {
        "city": "Paris"
    }
