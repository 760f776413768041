"""`kvstore generate` and `kvstore info`, on a tiny chat model in a folder."""

import codecs
import re
import shutil
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

import kvstore
from kvstore.cli import main
from kvstore.cli.prompt_file import read_prompt
from tests.hf.models import VOCABULARY, build

TEXT = "Zoë\u2019s café\nopens at nine.\n"
DOCUMENT = "The quick brown fox jumps over the lazy dog. " * 12


def save_model(folder, family="llama"):
    characters = ["<pad>", "\n", *map(chr, range(32, 127))]
    assert len(characters) == VOCABULARY
    core = tokenizers.Tokenizer(tokenizers.models.BPE({text: id for id, text in enumerate(characters)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    tokenizer.chat_template = "User: {{ messages[0].content }} Model:"
    tokenizer.save_pretrained(folder)
    build(family, max_position_embeddings=700).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def generate(folder, capsys):
    def call(*arguments, status=0, model=folder):
        capsys.readouterr()
        code = main(
            ["generate", "--model", str(model), "--max-new-tokens", "12", "--device", "cpu", *map(str, arguments)]
        )
        out, err = capsys.readouterr()
        assert code == status, err
        return out, err

    return call


def stock_answer(folder, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer(text).input_ids])
    answer = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(ids, max_new_tokens=12)
    return tokenizer.decode(answer[0, ids.shape[1] :], skip_special_tokens=True) + "\n"


def cache_bytes(err):
    return int(re.search(r"cache: ([\d,]+) bytes", err)[1].replace(",", ""))


def test_info_runs_as_a_module():
    out = subprocess.run([sys.executable, "-m", "kvstore", "info"], check=True, capture_output=True, text=True).stdout
    assert [line.split(":")[0] for line in out.splitlines()] == list(kvstore.info())


def test_generate_prints_the_stock_answer_and_then_its_figures(generate, folder):
    out, err = generate("--prompt", "Hello")
    assert out == stock_answer(folder, "User: Hello Model:")
    speeds = r"prompt: 18 tokens, [\d.]+ tokens/s\ndecode: 12 tokens, [\d.]+ tokens/s\n"
    assert re.search(speeds + rf"cache: [\d,]+ bytes in f32\nback end: {kvstore.info()['cpu_isa']}", err)
    assert generate("--prompt", "H", "--raw")[0] == stock_answer(folder, "H")


def test_sampling_follows_its_seed(generate):
    first, again, other = (generate("--prompt", "Hi", "--temperature", 1, "--seed", seed)[0] for seed in (1, 1, 2))
    assert first == again != other


def test_kv_dtype_takes_a_pair(generate):
    err = generate("--prompt", DOCUMENT, "--kv-dtype", "bf16,F16")[1]
    assert "in bf16/f16" in err
    assert cache_bytes(err) == cache_bytes(generate("--prompt", DOCUMENT)[1]) // 2


def test_recall_is_reported_for_each_layer(generate, tmp_path):
    deep = save_model(tmp_path)
    build("llama", num_hidden_layers=4).save_pretrained(deep)
    err = generate("--prompt", DOCUMENT * 2, "--sparse-budget", 384, "--report-recall", model=deep)[1]
    recalls = [float(mean) for mean in re.findall(r"(?m)^ +\d +([\d.]+) +[\d.]+$", err)]
    assert recalls[:2] == [1.0, 1.0] and len(recalls) == 4
    assert all(384 / 1100 < recall < 1 for recall in recalls[2:])
    assert float(re.search(r"(?m)^recall: ([\d.]+)", err)[1]) == pytest.approx(sum(recalls[2:]) / 2, abs=1e-3)
    assert "of the keys read" in err and "raised" not in err


@pytest.mark.parametrize(
    ("budget", "words"), [(8, "raised to 352 keys"), (0.25, "raised to 352 keys until 1,408 tokens")]
)
def test_a_budget_that_is_raised_is_reported(generate, budget, words):
    assert words in generate("--prompt", "Who?", "--sparse-budget", budget)[1]


def test_prefill_mass_reads_the_prompt_sparsely_and_the_budget_the_answer(generate, tmp_path):
    deep = save_model(tmp_path)
    build("llama", num_hidden_layers=4, initializer_range=0.02).save_pretrained(deep)

    def shares_read(*flags):
        err = generate("--prompt", DOCUMENT * 3, *flags, model=deep)[1]
        return re.findall(r"(?m)^(prompt|cache): .* of the keys read$", err)

    assert shares_read("--prefill-mass", 0.5) == ["prompt"]
    assert shares_read("--sparse-budget", 384) == ["cache"]
    assert shares_read("--prefill-mass", 0.5, "--sparse-budget", 384, "--report-recall") == ["prompt", "cache"]


def test_a_stream_reads_past_the_models_length(generate):
    short, long = (generate("--prompt", DOCUMENT * count, "--stream-window", 60)[1] for count in (3, 9))
    assert "decode: 12 tokens" in long
    assert cache_bytes(long) < 1.2 * cache_bytes(short)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("raw", [False, True])
def test_a_document_is_read_once_and_questioned_later(generate, tmp_path, family, raw):
    model, path, flags = save_model(tmp_path / "model", family), tmp_path / "document.kv", ["--raw"] * raw
    template = "{}" if raw else "User: {} Model:"
    out, _ = generate("--prompt", DOCUMENT, "--save-cache", path, *flags, model=model)
    assert out == stock_answer(model, template.format(DOCUMENT))
    assert generate("--prompt", DOCUMENT, "--load-cache", path, *flags, model=model)[0] == out
    out, err = generate("--prompt", "Who?", "--load-cache", path, *flags, model=model)
    assert out == stock_answer(model, template.format(DOCUMENT + "\n\nWho?"))
    assert f"prompt: {6 if raw else 13} tokens" in err


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_system_message_a_document_and_a_question(generate, tmp_path, family):
    model, document, saved = save_model(tmp_path / "model", family), tmp_path / "document.txt", tmp_path / "saved.kv"
    document.write_text(DOCUMENT)
    flags = "--system", "Be brief.", "--prompt-file", document, "--prompt", "Who?"
    assert "--system" in generate(*flags, model=model, status=1)[1]  # this template has one message
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}Model:"
    )
    whole = "system: Be brief. user: " + DOCUMENT + "\n\n{} Model:"
    assert generate(*flags, "--save-cache", saved, model=model)[0] == stock_answer(model, whole.format("Who?"))
    out, err = generate("--prompt", "Why?", "--load-cache", saved, model=model)
    assert out == stock_answer(model, whole.format("Why?")) and "prompt: 13 tokens" in err
    other = generate("--system", "Be long.", "--prompt", "Why?", "--load-cache", saved, model=model, status=1)
    assert "another start than this --system" in other[1]
    assert "--raw" in generate(*flags, "--raw", model=model, status=1)[1]


def test_an_answer_ends_at_the_models_last_position(generate):
    err = generate("--prompt", "x" * 695, "--raw")[1]
    assert "last position" in err and "decode: 5 tokens" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", " \n"], "the prompt is empty"),
        (["--prompt", DOCUMENT * 2], "has 1093 tokens, but the model takes 700"),
        (["--prompt-file", "missing.txt"], "missing.txt: No such file"),
        (["--prompt", "caf\udce9"], "not text in this locale"),
        (["--prompt-file", "."], "directory"),
        (["--prompt", "x", "--model", "./missing"], "./missing does not exist"),
        (["--prompt", "x", "--model", "."], "config.json"),
        (["--prompt", "x", "--kv-dtype", "q3"], "q3"),
        (["--prompt", "x", "--sparse-budget", "0"], "budget"),
        (["--prompt", "x", "--prefill-mass", "95"], "prefill_mass is 95"),
        (["--prompt", "x", "--prefill-mass", "0.9", "--stream-window", "60"], "exclude each other"),
        (["--prompt", "x", "--refine"], "add --kv-dtype rot4"),
        (["--prompt", "x", "--kv-dtype", "rot4", "--refine", "2"], "between 0 and 1"),
        (["--prompt", "x", "--kv-dtype", "rot4", "--refine", "--sparse-budget", "512"], "excludes --sparse-budget"),
        (["--prompt", "x", "--offload", "missing"], "--offload"),
        (["--prompt", "x", "--report-recall"], "needs --sparse-budget"),
        (["--prompt", "x", "--stream-window", "700"], "the model takes 700"),
        (["--prompt", "x", "--device", "gpu"], "--device"),
        (["--prompt", "x", "--temperature", "-1"], "--temperature"),
        (["--prompt", "x", "--temperature", "1e-300"], "--temperature"),
        (["--prompt", "x", "--seed", 2**64], "--seed"),
        (["--prompt", "x", "--model", "my model"], "cannot load the model 'my model'"),
        (["--prompt", "x" * 700, "--raw"], "has 700 tokens, but the model takes 700"),
        (["--prompt", "x", "--save-cache", "missing/a.kv"], "--save-cache"),
        (["--prompt", "x", "--load-cache", "missing.kv"], "missing.kv: No such file"),
        (["--prompt", "x", "--load-cache", __file__], "test_cli.py"),
    ],
)
def test_a_mistake_gets_one_line(generate, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    out, err = generate(*arguments, status=1)
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith("kvstore: error: ") and message in err


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("model.safetensors", None, "cannot load the weights"),
        ("model.safetensors", lambda data: data[:64], "cannot load the weights"),
        ("config.json", lambda data: re.sub(rb'(?<="num_hidden_layers": )\d+', b"9", data), "are missing, such as"),
        ("config.json", lambda data: re.sub(rb'(?<="hidden_size": )\d+', b'"wide"', data), "hidden_size"),
        ("tokenizer.json", None, "cannot load the tokenizer"),
        ("tokenizer.json", lambda _: b"{}", "cannot load the tokenizer"),
        ("tokenizer.json", lambda data: data[:64], "cannot load the tokenizer"),
        ("chat_template.jinja", lambda _: b"{{ raise_exception('no system message') }}", "no system message"),
        ("chat_template.jinja", lambda _: b"Model:", "no place for the prompt"),
    ],
)
def test_a_damaged_model_gets_one_line(generate, folder, tmp_path, name, edit, message):
    path = shutil.copytree(folder, tmp_path / "model") / name
    if edit is None:
        path.unlink()
    else:
        path.write_bytes(edit(path.read_bytes()))
    out, err = generate("--prompt", "x", model=path.parent, status=1)
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.parametrize("data", [b"", codecs.BOM_UTF8 + b"\r\n", codecs.BOM_UTF16_LE])
def test_a_prompt_file_without_text_is_called_empty(generate, tmp_path, data):
    (path := tmp_path / "prompt.txt").write_bytes(data)
    assert generate("--prompt-file", path, status=1)[1] == f"kvstore: error: {path} is empty\n"


def test_ctrl_c_ends_without_a_traceback(generate, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(transformers.TextStreamer, "end", interrupt)
    assert generate("--prompt", "x", status=130)[1].endswith("kvstore: interrupted\n")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_a_prompt_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "prompt.txt").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_prompt(str(path)) == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text", ["Hi", "| `a` | `b` |\n" * 9, "\x1b[31m$$$\x1b[0m", "# coding: latin-1\nZoë", "Zoë: 你好\n世界"]
)
def test_a_prompt_file_need_not_look_like_prose(tmp_path, text, encoding):
    (path := tmp_path / "prompt.txt").write_bytes(text.encode(encoding))
    assert read_prompt(str(path)) == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (("ok\r\n" + TEXT).encode("cp1252"), "byte 0xeb on line 2.*--encoding"),
        ("Привет, мир!".encode("cp1251"), "byte 0xcf on line 1.*--encoding"),
        ("你好世界".encode("gbk"), "--encoding"),
        (codecs.BOM_UTF16_LE + b"a\0b", "--encoding"),
        (b"%PDF-1.7 ...", "a PDF"),
        (b"abcdefgh\0ijklmnop", "NUL"),
    ],
)
def test_a_prompt_file_that_is_not_unicode_text_is_named(tmp_path, data, message):
    (path := tmp_path / "prompt.txt").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_prompt(str(path))


def test_a_named_encoding_is_used(generate, tmp_path):
    (path := tmp_path / "prompt.txt").write_bytes(TEXT.encode("cp1252"))
    assert read_prompt(str(path), "cp1252") == TEXT
    assert generate("--prompt-file", path, "--encoding", "cp1252")[0] == generate("--prompt", TEXT)[0]


def test_a_saved_document_is_not_read_twice_under_another_start(generate, tmp_path):
    generate("--prompt", DOCUMENT[:200], "--raw", "--save-cache", tmp_path / "saved")
    _, err = generate("--prompt", DOCUMENT[:200] + "Who?", "--load-cache", tmp_path / "saved", status=1)
    assert "--raw" in err and "the date" in err
    assert "after 200 loaded" in generate("--prompt", "Who?", "--load-cache", tmp_path / "saved")[1]


def test_a_model_that_also_takes_images_answers_a_text(generate, tmp_path):
    text = build("mistral").config.to_dict() | {"sliding_window": None}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision, image_token_index=0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(save_model(tmp_path))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids = torch.tensor([tokenizer("User: Hello Model:").input_ids])
    expected = tokenizer.decode(model.generate(ids, max_new_tokens=12)[0, ids.shape[1] :], skip_special_tokens=True)
    assert generate("--prompt", "Hello", model=tmp_path)[0] == expected + "\n"
