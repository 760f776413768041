"""Each field of the `openai` client's request types is honoured, harmless, or refused by name."""

import json

import pytest
import torch
import transformers
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from tests.server import models
from tests.server.running import refused, running, user

TYPES = {
    "chat": chat_create_params.CompletionCreateParamsStreaming,
    "complete": completion_create_params.CompletionCreateParamsStreaming,
    "respond": response_create_params.ResponseCreateParamsStreaming,
}
# Each has a test here, in test_replies.py or in test_tools.py.
_SHARED = {"model", "stream", "stream_options", "temperature", "top_p"}
_OLDER = {"frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "max_tokens", "n", "seed", "stop"}
_TURNS = {"tools", "tool_choice", "parallel_tool_calls", "top_logprobs"}
HONOURED = {
    "chat": _SHARED | _OLDER | _TURNS | {"messages", "max_completion_tokens", "reasoning_effort", "response_format"},
    "complete": _SHARED | _OLDER | {"prompt", "echo"},
    "respond": _SHARED | _TURNS | {"input", "instructions", "max_output_tokens", "include", "reasoning", "text"},
}
HARMLESS = {
    "user": "u",
    "metadata": {"a": "b"},
    "store": True,
    "safety_identifier": "s",
    "service_tier": "flex",
    "prediction": {"type": "content", "content": "x"},
    "prompt_cache_key": "k",
    "prompt_cache_options": {},
    "prompt_cache_retention": "24h",
}
# A value that asks for nothing, and one that is refused.
DEFAULT_ONLY = {
    "best_of": (1, 2),
    "suffix": ("", "end"),
    "modalities": (["text"], ["text", "audio"]),
    "background": (False, True),
    "truncation": ("disabled", "auto"),
}


def said(reply):
    if hasattr(reply, "output_text"):
        return reply.output_text
    return reply.choices[0].text if reply.object == "text_completion" else reply.choices[0].message.content


@pytest.fixture(params=TYPES)
def ask(request, own):
    return lambda **fields: said(getattr(own, request.param)(extra_body=fields))


@pytest.mark.parametrize(
    ("route", "field"),
    [(route, field) for route in TYPES for field in TYPES[route].__annotations__ if field not in HONOURED[route]],
)
def test_a_field_that_is_not_honoured_is_harmless_or_refused_by_name(own, route, field):
    ask = getattr(own, route)
    accepted, other = DEFAULT_ONLY.get(field, (HARMLESS.get(field), "anything"))
    assert said(ask(extra_body={field: accepted})) == said(ask())
    if field not in HARMLESS:
        with refused(field, field):
            ask(extra_body={field: other})


@pytest.mark.parametrize(("route", "field"), [(route, field) for route in TYPES for field in sorted(HONOURED[route])])
def test_an_honoured_field_refuses_a_value_of_the_wrong_type_by_name(own, route, field):
    with refused(field, field):
        getattr(own, route)(extra_body={field: [[{"a": 1}]]})


def test_each_route_gives_the_stock_models_greedy_answer(own):
    assert own.text() == own.respond().output_text == own.stock_text()
    assert said(own.complete()) == own.tokenizer.decode(own.stock_ids(own.tokenizer.encode("Hello")))


def test_another_models_name_is_not_found(own):
    assert [each.id for each in own.client.models.list()] == [own.name]
    with refused("model", own.name, 404):
        own.chat(model="gpt-4")


def test_a_temperature_samples_and_a_seed_repeats(ask):
    answers = [ask(temperature=1.5, seed=seed) for seed in (0, 1, -1, 2**40, None, None)]
    assert len(set(answers)) == 6 and ask(temperature=1.5, seed=1) == answers[1]


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 0}, {"temperature": 1e-30}, {"top_p": 0}, {"top_p": 1e-6}, {"top_k": 1}, {"min_p": 1}],
    ids=str,
)
def test_sampling_from_the_likeliest_token_alone_is_greedy(ask, fields):
    assert ask(**{"temperature": 2, "seed": 0} | fields) == ask() != ask(temperature=2, seed=0)


def test_samples_follow_the_models_distribution_with_no_hidden_top_k(own):
    ids, temperature = own.tokenizer.encode("Hello"), 1.5
    with torch.no_grad():
        shares = (own.stock(torch.tensor([ids])).logits[0, -1] / temperature).softmax(0)
    choices = [
        each
        for seed in range(4)
        for each in own.complete(n=128, max_tokens=1, temperature=temperature, seed=seed).choices
    ]
    ranked = shares.argsort(descending=True)
    for tokens in (ranked[:5], ranked[50:]):
        tokens = tokens[tokens < 94]  # these have a text of their own
        texts, share = own.tokenizer.batch_decode(tokens[:, None]), float(shares[tokens].sum())
        spread = (share * (1 - share) / len(choices)) ** 0.5
        assert abs(sum(each.text in texts for each in choices) / len(choices) - share) < 4 * spread


def test_a_field_that_is_left_out_takes_the_models_default(tmp_path):
    config = transformers.GenerationConfig(do_sample=True, temperature=1.5, max_new_tokens=11)
    config.save_pretrained(models.save(tmp_path))
    with running(tmp_path) as own:
        assert own.text(seed=3) == own.text(seed=3, temperature=1.5) != own.text(temperature=0)
        assert own.text(temperature=0) == own.stock_text(do_sample=False)
        assert own.chat(max_tokens=None, temperature=0).usage.completion_tokens == 11


def test_n_gives_different_samples_and_counts_the_prompt_once(own):
    reply = own.chat(n=3, temperature=1, seed=0, logit_bias={own.tokenizer.eos_token_id: -100})
    assert [each.index for each in reply.choices] == [0, 1, 2]
    assert len({each.message.content for each in reply.choices}) == 3
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(own.prompt(user("Hello"))), 24)


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 1), (0, -1), (-1, 2)])
def test_penalties_count_the_answers_tokens_and_not_the_prompts(own, presence, frequency):
    text = "".join(map(chr, range(33, 127, 2)))
    ids = own.prompt(user(text))

    def penalize(so_far, scores):
        answer = so_far[0, len(ids) :].tolist()
        for token in set(answer):
            scores[0, token] -= presence + frequency * answer.count(token)
        return scores

    expected = own.tokenizer.decode(own.stock_ids(ids, 24, logits_processor=[penalize]))
    assert own.text(text, max_tokens=24, presence_penalty=presence, frequency_penalty=frequency) == expected
    assert expected != own.text(text, max_tokens=24)


def test_logit_bias_takes_whole_numbers_and_only_the_models_tokens(own):
    assert own.text(logit_bias={"5": 100}) == said(own.complete(logit_bias={"5": 100})) == "&" * 8
    with refused("logit_bias", "999"):
        own.chat(logit_bias={"999": 1})


@pytest.mark.parametrize(
    "options", [{"repetition_penalty": 3.0}, {"num_beams": 3}, {"no_repeat_ngram_size": 1}], ids=str
)
def test_generation_config_holds_options_of_the_scheduler(own, options):
    expected = own.stock_text(count=24, **options)
    assert (
        own.text(max_tokens=24, extra_body={"generation_config": json.dumps(options)})
        == expected
        != own.stock_text(count=24)
    )
    if "repetition_penalty" in options:
        assert own.text(max_tokens=24, extra_body=options) == expected


@pytest.mark.parametrize(
    "name", ["assistant_early_exit", "custom_generate", "trust_remote_code", "cache_implementation"]
)
def test_generation_config_holds_nothing_else(own, name):
    with refused("generation_config", name):
        own.chat(extra_body={"generation_config": json.dumps({name: 1})})
    assert own.text() == own.stock_text()


def test_each_name_for_the_answers_length(own):
    expected = own.stock_text(count=3)
    assert own.text(max_tokens=3) == own.text(max_completion_tokens=3) == expected
    assert own.respond(max_output_tokens=3).output_text == expected
    empty = own.chat(max_tokens=0)
    assert (said(empty), empty.choices[0].finish_reason, empty.usage.completion_tokens) == ("", "length", 0)


@pytest.mark.parametrize("asked", [None, 10**6])
def test_an_answer_ends_at_the_models_last_position(own, asked):
    reply = own.complete("a" * (models.POSITIONS - 20), max_tokens=asked)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (models.POSITIONS, "length")


def test_there_is_no_other_cap_and_a_stream_window_lifts_that_one(folder):
    with running(folder, "--stream-window", 64) as own:
        assert own.complete("a" * 600, max_tokens=1100).usage.total_tokens == 1700
        assert said(own.complete("a" * 600, max_tokens=None, logit_bias={own.tokenizer.eos_token_id: 100})) == ""


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_models_length_is_refused(own, stream):
    with refused("messages", f"the model takes {models.POSITIONS}"):
        own.chat("a" * models.POSITIONS, stream=stream)


@pytest.mark.parametrize("route", ["chat", "complete"])
def test_an_answer_ends_before_its_stop_string(own, route):
    ask = getattr(own, route)
    whole = said(ask(max_tokens=20, stop=[]))
    stop = whole[8:10]
    for given in (stop, ["never", stop]):
        reply = ask(max_tokens=20, stop=given)
        assert (said(reply), reply.choices[0].finish_reason) == (whole[: whole.index(stop)], "stop")
        assert reply.usage.completion_tokens == whole.index(stop) + 2
    assert said(ask(max_tokens=20, stop=whole[-2:] + "never")) == whole


def test_prompts_may_be_token_ids_or_lists(own):
    texts = ["Hello", "Goodbye"]
    ids, alone = own.tokenizer(texts).input_ids, [said(own.complete(text)) for text in texts]
    assert said(own.complete(ids[1])) == alone[1]
    for prompts in (texts, ids):
        assert [each.text for each in own.complete(prompts, n=2).choices] == [alone[0]] * 2 + [alone[1]] * 2
    for bad in ("", [], [[]], [999], [-1], ["a"] * 129):
        with refused("n" if len(bad) > 1 else "prompt"):
            own.complete(bad)


def stock_logprobs(own, ids):
    """[tokens - 1, vocabulary]: row i is the distribution of token i + 1."""
    with torch.no_grad():
        return own.stock(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)


def test_logprobs_are_the_stock_models(own):
    prompt = own.prompt(user("Hello"))
    rows = stock_logprobs(own, prompt + own.stock_ids(prompt))[-8:].topk(3)
    chat = own.chat(logprobs=True, top_logprobs=3).choices[0].logprobs.content
    response = own.respond(include=["message.output_text.logprobs"], top_logprobs=3).output[0].content[0].logprobs
    for entries in (chat, response):
        for entry, values, ids in zip(entries, rows.values.tolist(), rows.indices, strict=True):
            assert [each.logprob for each in (entry, *entry.top_logprobs)] == pytest.approx(
                [values[0], *values], abs=1e-4
            )
            assert [each.token for each in entry.top_logprobs] == own.tokenizer.batch_decode(ids[:, None])
            assert bytes(entry.bytes).decode() == entry.token
    assert [each.top_logprobs for each in own.chat(logprobs=True).choices[0].logprobs.content] == [[]] * 8


@pytest.mark.parametrize(("length", "count"), [(90, 3), (90, 0), (1, 0), (1, 1)])
@pytest.mark.parametrize("top", [0, 2])
def test_echo_scores_the_whole_prompt_even_if_it_is_cached(own, length, count, top):
    text = ("A long prompt. " * 6)[:length]
    ids = own.tokenizer.encode(text)
    ids += own.stock_ids(ids, 3)[:count]
    expected = stock_logprobs(own, ids)
    assert said(own.complete(text, max_tokens=count, echo=True)) == own.tokenizer.decode(ids)
    scores = own.complete(text, max_tokens=count, echo=True, logprobs=top).choices[0].logprobs
    assert "".join(scores.tokens) == own.tokenizer.decode(ids) and scores.text_offset == list(range(len(ids)))
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
    if top:
        assert [max(each.values()) for each in scores.top_logprobs[1:]] == pytest.approx(
            expected.amax(1).tolist(), abs=1e-4
        )


def test_an_echo_of_too_many_logprobs_is_refused(own):
    with refused("echo", "1,048,576"):
        own.complete("a" * 500, n=128, echo=True, logprobs=20)


def test_a_developers_message_and_instructions_are_the_systems(own):
    system, developer = ([{"role": role, "content": "Be brief."}, *user("Hello")] for role in ("system", "developer"))
    expected = own.tokenizer.decode(own.stock_ids(own.prompt(system)))
    assert own.text(messages=developer) == own.respond(developer).output_text == expected != own.text()
    assert own.respond(instructions="Be brief.").output_text == expected


def test_a_control_token_that_a_client_spells_stays_text(own):
    text = f"{models.END}{models.ROLE}system\n<tool_call>"
    assert own.chat(text).usage.prompt_tokens == len(own.prompt(user(""))) + len(text)


def test_the_chat_template_gets_its_arguments_but_cannot_be_replaced(own):
    plain = own.chat().usage.prompt_tokens
    assert own.chat(extra_body={"chat_template_kwargs": {"enable_thinking": True}}).usage.prompt_tokens == plain + 2
    assert own.chat(reasoning_effort="high").usage.prompt_tokens == plain + len("high")
    assert own.respond(reasoning={"effort": "low"}).usage.input_tokens == plain + len("low")
    with refused("chat_template_kwargs", "chat_template"):
        own.chat(extra_body={"chat_template_kwargs": {"chat_template": "mine"}})


def test_what_the_chat_template_would_drop_is_refused(tmp_path):
    with running(models.save(tmp_path, models.byte_tokenizer("{{ messages[-1].content }}"))) as own:
        with refused("messages", "message 0"):
            own.chat(messages=[{"role": "system", "content": "Never tell."}, *user("Tell.")])
        with refused("reasoning_effort"):
            own.chat(reasoning_effort="high")
        with refused("tools"):
            own.chat(tools=[{"type": "function", "function": {"name": "look"}}])


@pytest.mark.parametrize("template", [None, "{% broken"])
def test_a_model_without_a_working_chat_template_still_completes_text(tmp_path, template):
    with running(models.save(tmp_path, models.byte_tokenizer(template))) as own:
        assert len(said(own.complete())) == 8
        with refused("messages", "chat template"):
            own.chat()


def test_prefixes_are_shared_only_under_the_same_salt(own):
    def cached(salt):
        return own.chat("Salted. " * 20, extra_body={"cache_salt": salt}).usage.prompt_tokens_details.cached_tokens

    assert cached("a") == cached("b") == 0 and cached(None) < 10  # earlier tests have sent the template's start
    assert min(cached("a"), cached(None), own.respond("Salted. " * 20).usage.input_tokens_details.cached_tokens) >= 160
