"""The modes again, on real weights in float32."""

import copy

import pytest
import torch
import transformers

import kvstore
from kvstore.hf import PagedCache, generate_batch
from tests.hf.models import pretrained

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The three primary colours of light are red, green and blue. Mixing red and green gives", "Once upon a time"]


@pytest.fixture(scope="module", params=["distilbert/distilgpt2", pytest.param(CHAT_MODEL, marks=pytest.mark.slow)])
def real(request):
    return load(request.param)


def load(name):
    reference = pretrained(name, attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return reference, kvstore.patch(copy.deepcopy(reference)), tokenizer


def same_tokens(reference, model, inputs, count=8, **options):
    def generate(each):
        torch.manual_seed(0)
        return each.generate(**inputs, max_new_tokens=count, min_new_tokens=count, **options).tolist()

    return generate(model) == generate(reference)


def test_64_greedy_tokens_of_a_chat_model():
    reference, model, tokenizer = load(CHAT_MODEL)
    assert same_tokens(reference, model, tokenizer(TEXTS[:1], return_tensors="pt"), 64)


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}, {"prefill_chunk_size": 7}],
    ids=["greedy", "sampling", "beams", "chunked"],
)
def test_a_padded_batch(real, options):
    reference, model, tokenizer = real
    assert same_tokens(reference, model, tokenizer(TEXTS, return_tensors="pt", padding=True), **options)


def test_speculation_reuse_batching_and_pipelines(real):
    reference, model, tokenizer = real
    prompts = tokenizer(TEXTS).input_ids
    ids = torch.tensor(prompts[:1])
    expected = [reference.generate(torch.tensor([own]), max_new_tokens=8)[0, len(own) :].tolist() for own in prompts]
    cache = PagedCache(model).prefill(model, prompts[0][:10] + prompts[1])
    for options in ({"prompt_lookup_num_tokens": 3}, {"assistant_model": reference}, {"past_key_values": cache}):
        assert model.generate(ids, max_new_tokens=8, **options)[0, ids.shape[1] :].tolist() == expected[0]
    assert generate_batch(model, prompts, 8) == expected
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    answer = pipeline(TEXTS[0], max_new_tokens=8, do_sample=False, return_full_text=False)
    assert answer[0]["generated_text"] == tokenizer.decode(expected[0])


@pytest.mark.slow
def test_t5_translates():
    reference = pretrained("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM)
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    inputs = tokenizer([f"translate English to German: {text}" for text in TEXTS], return_tensors="pt", padding=True)
    assert same_tokens(reference, kvstore.patch(copy.deepcopy(reference)), inputs, 16, num_beams=2)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"num_beams": 2, "return_dict_in_generate": True}])
def test_whisper_detects_a_language_and_decodes(options):
    reference = pretrained("openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq)
    features = torch.randn(2, 80, 3000) * 0.3
    found, expected = (
        each.generate(features, max_new_tokens=12, **options)
        for each in (kvstore.patch(copy.deepcopy(reference)), reference)
    )
    assert torch.equal(*((found.sequences, expected.sequences) if options else (found, expected)))
