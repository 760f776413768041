"""Models of each kind, and the requests that go through `generate`: images, and what else the scheduler refuses."""

import base64
import io
import json
import select
import socket

import PIL.Image
import pytest
import torch
import transformers
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from kvstore.cli import server as loading
from kvstore.hf import PagedCache, patch
from kvstore.server import templates
from tests.hf.models import build, build_vision, tokens
from tests.server import models
from tests.server.running import refused, running, user, wait_until


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("gpt2", ""),
        ("gemma2", ""),
        ("qwen3_next", ""),
        ("deepseek_v3", ""),
        ("llama4_text", ""),
        ("llama", "--kv-dtype rot4 --exact-tokens 256"),
        ("llama", "--sparse-budget 512 --prefix-cache-gb 0"),
        ("llama", "--offload {folder}"),
    ],
)
def test_the_answer_is_the_stock_models(tmp_path, family, flags):
    with running(models.save(tmp_path, family=family), *flags.format(folder=tmp_path).split()) as own:
        assert [own.text("Hello. " * 9), own.text("Hello. " * 10)] == [own.stock_text("Hello. " * n) for n in (9, 10)]


def test_quantized_weights_give_the_quantized_stock_models_answer(folder):
    with running(folder, "--quantize", "int8") as own:
        exact = own.stock_text(count=100)
        quantize_(own.stock, Int8WeightOnlyConfig())
        assert own.text(max_tokens=100) == own.stock_text(count=100) != exact


def test_the_default_cache_takes_what_the_weights_and_prefixes_leave(tmp_path):
    model, free, prefixes = build("llama"), 2**24, 2**22
    count = loading.default_max_tokens(model, {}, model.get_memory_footprint() + free, prefixes)
    token_bytes = PagedCache(patch(model)).prefill(model, tokens(64)).stats().used_bytes // 64
    assert count * token_bytes == 0.75 * free - prefixes
    refined = {"kv_dtype": "rot4", "refine": True}
    stats = PagedCache(patch(model, **refined)).prefill(model, tokens(32)).stats()
    blocks = (0.75 * free - prefixes) // (stats.used_bytes + 32 * token_bytes)
    assert loading.default_max_tokens(model, refined, model.get_memory_footprint() + free, prefixes) == 32 * blocks
    on_disk = loading.default_max_tokens(model, refined | {"offload": tmp_path}, model.get_memory_footprint() + free, 0)
    assert on_disk == 0.75 * free // stats.used_bytes * 32
    with pytest.raises(MemoryError, match="--max-tokens"):
        loading.default_max_tokens(model, {}, model.get_memory_footprint(), prefixes)


def test_an_answer_that_may_reach_rescaled_positions_is_the_stock_models(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 100.0}
    settings = {"rope_parameters": rope, "original_max_position_embeddings": 64}
    with running(models.save(tmp_path, family="phi3", **settings)) as own:
        assert [own.text("a"), own.text("ab" * 40)] == [own.stock_text("a"), own.stock_text("ab" * 40)]


def test_a_model_that_takes_images_serves_text_without_their_libraries(tmp_path, monkeypatch):
    def lack(*_, **__):
        raise ImportError("torchvision")

    build_vision("qwen3_5").save_pretrained(tmp_path), models.byte_tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", lack)
    with running(tmp_path) as own:
        assert own.complete("Hello").choices[0].text == own.tokenizer.decode(
            own.stock_ids(own.tokenizer.encode("Hello"))
        )
        with refused("messages", "lacks the libraries"):
            own.chat(looking(data_url("red")))


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    with running(models.save_vision(tmp_path_factory.mktemp("vision")), "--max-body-bytes", 2000) as own:
        yield own


def data_url(colour, size=(8, 8), kind="PNG"):
    PIL.Image.new("RGB", size, colour).save(file := io.BytesIO(), kind)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def looking(url):
    return [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": url}}]


def stock_sees(own, colour):
    parts = [{"type": "text", "text": "What?"}, {"type": "image", "image": PIL.Image.new("RGB", (8, 8), colour)}]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = transformers.AutoProcessor.from_pretrained(own.name).apply_chat_template(user(parts), **options)
    with torch.no_grad():
        return own.tokenizer.decode(own.stock.generate(**inputs, max_new_tokens=8)[0, -8:])


def test_each_image_gets_the_stock_models_answer(seeing):
    expected = {colour: stock_sees(seeing, colour) for colour in ("red", "cyan")}
    assert expected["red"] != expected["cyan"]
    for colour, text in expected.items():
        url = data_url(colour)
        assert seeing.text(looking(url)) == text
        parts = [{"type": "input_text", "text": "What?"}, {"type": "input_image", "image_url": url, "detail": "auto"}]
        assert seeing.respond(user(parts)).output_text == text


def test_fields_hold_for_a_prompt_with_an_image(seeing):
    parts = looking(data_url("red"))
    assert seeing.text(parts, logit_bias={"5": 100}) == "&" * 8
    assert seeing.text(parts, logit_bias={"5": 100}, frequency_penalty=2, max_tokens=80).count("&") < 60
    samples = [seeing.text(parts, temperature=1, seed=seed) for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["red", "cyan"]}}}
    assert json.loads(seeing.text(parts, response_format=wanted)) in ("red", "cyan")
    with refused("logprobs"):
        seeing.chat(parts, logprobs=True)


def test_text_goes_on_during_an_answer_about_an_image_which_ends_when_its_client_leaves(seeing):
    alone = seeing.text()
    with seeing.chat(looking(data_url("red")), max_tokens=None, stream=True) as stream:
        next(stream), next(stream)
        assert seeing.text() == alone and seeing.metric("open_choices") == 1
    wait_until(lambda: seeing.metric("open_choices") == 0)
    assert seeing.text(looking(data_url("red"))) == stock_sees(seeing, "red")


def test_no_file_is_opened_and_no_url_is_fetched(seeing, tmp_path):
    PIL.Image.new("RGB", (8, 8)).save(path := tmp_path / "own.png")
    with socket.create_server(("127.0.0.1", 0)) as mock:
        for url in (str(path), path.as_uri(), f"http://127.0.0.1:{mock.getsockname()[1]}/own.png"):
            with refused("messages", "data: URL"):
                seeing.chat(looking(url))
            assert seeing.text(extra_body={"chat_template_kwargs": {"images": [url]}}) == seeing.text()
        assert select.select([mock], [], [], 0)[0] == []


def test_a_bad_image_is_refused(seeing, monkeypatch):
    monkeypatch.setattr(templates, "MOST_PIXELS", 100)
    for url in (
        "data:image/png;base64,a",
        data_url("red")[:-40],
        data_url("red", kind="TIFF"),
        data_url("red", (11, 10)),
    ):
        with refused("messages", "an image cannot be read"):
            seeing.chat(looking(url))


def test_images_do_not_count_toward_a_bodys_limit_and_text_does(seeing):
    assert len(url := data_url("red", (1000, 1000))) > 2000
    assert seeing.text(looking(url)) == stock_sees(seeing, "red")
    with refused(None, "2,000 bytes", 413):
        seeing.chat("a" * 2000)
