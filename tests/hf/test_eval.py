"""`kvstore eval`, and the measuring behind it."""

import json
import re
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

import kvstore
from kvstore.cli import main
from kvstore.cli.questions_file import read_questions
from kvstore.evaluation import advice
from kvstore.evaluation.chat import ChatTurn
from kvstore.evaluation.facts import MOST_FACTS, QUESTION, Question, draw_facts
from kvstore.evaluation.measure import measure
from kvstore.evaluation.scores import compare
from kvstore.evaluation.trial import Trial, language_reference, make_trial
from tests.hf.models import build, patched, pretrained, stock, tokens
from tests.hf.test_cli import save_model
from tests.hf.test_compiled_steps import Recorder, use_backend
from tests.hf.test_pretrained import CHAT_MODEL

TEXT = "".join(f"This is sentence {number}. " for number in range(1000))
NOTE = r"\n\nThe secret code of (\w+) is (\d{6})\.\n\n"
FEW_KEYS = {"sink_tokens": 4, "local_tokens": 8, "dense_layers": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"))
    build("llama", num_hidden_layers=4, max_position_embeddings=1500).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def turn(folder):
    return ChatTurn.of(transformers.AutoTokenizer.from_pretrained(folder))


@pytest.fixture
def evaluate(folder, capsys):
    def call(*arguments, status=0, model=folder):
        capsys.readouterr()
        code = main(["eval", "--model", str(model), "--device", "cpu", "--facts", "2", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert code == status, err
        return json.loads(out) if "--json" in arguments else (out, err)

    return call


def test_the_document_is_the_text_with_each_fact_once_and_as_many_distractors(turn):
    trial, decode = make_trial(turn, TEXT, 12_000), turn.tokenizer.decode
    document = decode(trial.document)
    codes = dict(re.findall(NOTE, document))
    assert (trial.tokens, len(trial.questions), len(codes), len(set(codes.values()))) == (12_000, 40, 80, 80)
    assert f"User: {TEXT}".startswith(re.sub(NOTE, "", document) + decode(trial.continuation))
    assert len(re.findall(r"\." + NOTE, document)) == 80  # none cuts a sentence
    for index, (question, depth) in enumerate(zip(trial.questions, trial.depths, strict=True)):
        city, code = re.match(NOTE, document[round(depth * len(document)) :]).groups()
        assert decode(question.prompt) == f"\n\n{QUESTION.format(city)} Model:"
        assert (decode(question.lead), decode(question.code)) == (f"The secret code of {city} is ", code)
        assert index / 40 < depth < (index + 1) / 40


def test_the_seed_decides_the_facts(turn):
    assert make_trial(turn, TEXT, 900) == make_trial(turn, TEXT, 900) != make_trial(turn, TEXT, 900, seed=1)
    assert len({fact.city for fact in draw_facts(0)}) == 2 * MOST_FACTS


@pytest.mark.parametrize(("characters", "limit"), [(len(TEXT), 134), (len(TEXT), 1000), (128, 4000), (1500, 4000)])
def test_a_short_trial_has_fewer_facts_and_fits(turn, characters, limit):
    trial = make_trial(turn, TEXT[:characters], limit)
    document = turn.tokenizer.decode(trial.document)
    assert len(re.findall(NOTE, document)) == 2 * len(trial.questions) < 80
    assert len(re.sub(NOTE, "", document)) >= 2 / 3 * len(document)
    assert trial.tokens == limit if characters > limit else trial.tokens < limit


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2", "jamba"])
def test_scores_are_those_of_the_stock_models_logits(family):
    ids = tokens(340)
    trial = Trial(ids[:40].tolist(), ids[40:].tolist())
    other = build(family, seed=1)
    with torch.no_grad():
        p, q = (model(ids[None]).logits[0, 40:-1].log_softmax(1) for model in (stock(family), other))
    scores = compare(measure(kvstore.patch(other), trial), measure(patched(family), trial))
    loss, exact_loss = (torch.nn.functional.nll_loss(each, ids[41:]) for each in (q, p))
    assert scores.kl_by_token == pytest.approx((p.exp() * (p - q)).sum(1).tolist(), abs=1e-3)
    assert scores.perplexity == pytest.approx(float(loss.exp()), rel=1e-3)
    assert scores.perplexity_rise_percent == pytest.approx(100 * float((loss - exact_loss).expm1()), abs=0.1)
    assert scores.top1_agreement == pytest.approx(float((p.argmax(1) == q.argmax(1)).float().mean()))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"sparse": kvstore.Sparse(48, **FEW_KEYS)}),
        ("llama", {"sparse": kvstore.Sparse(48, selector="important", **FEW_KEYS)}),
        ("llama", {"streaming": kvstore.Streaming(40)}),
        ("gemma3_text", {"sparse": kvstore.Sparse(48, **FEW_KEYS)}),
        ("lfm2", {"sparse": kvstore.Sparse(48, **FEW_KEYS)}),
    ],
)
def test_a_fact_is_found_if_generate_would_give_it(family, options):
    document, prompt = tokens(400).tolist(), tokens(9, seed=1).tolist()
    models = patched(family), patched(family, **options)
    answers = [model.generate(torch.tensor([document + prompt]), max_new_tokens=12)[0, -12:] for model in models]
    trial = Trial(document, [3, 4], [Question(prompt, each[:1].tolist(), each[1:].tolist()) for each in answers])
    exact, ours = (measure(model, trial) for model in models)
    assert (exact.found, ours.found) == ([True, False], [False, True])
    assert (compare(ours, exact).facts_found, compare(ours, exact).facts_lost) == (1, 1)


def test_measurements_of_different_trials_are_not_compared():
    first, second = (measure(patched("llama"), Trial([token], [3, 4])) for token in (5, 6))
    with pytest.raises(ValueError, match="different trials"):
        compare(first, second)


def test_settings_that_lose_nothing_have_no_kl(evaluate):
    record = evaluate("--kv-dtype", "f32", "--json")
    exact, chosen = record["exact"], record["chosen"]
    assert (record["tokens"], record["settings"], len(record["depths"])) == (1500, {"kv_dtype": "f32"}, 2)
    assert chosen["kl_by_token"] == [0] * 256
    assert (chosen["perplexity"], chosen["used_bytes"]) == (exact["perplexity"], exact["used_bytes"])


@pytest.mark.parametrize(
    ("flags", "saved"),
    [
        (["--kv-dtype", "bf16,f16"], ["used_bytes"]),
        (["--kv-dtype", "rot4", "--refine"], ["used_bytes"]),
        (["--stream-window", 60], ["used_bytes"]),
        (["--sparse-budget", 384], ["decode_read_share"]),
        (["--prefill-mass", 0.5], ["prompt_read_share"]),
    ],
)
def test_each_setting_has_a_cost_and_its_own_saving(evaluate, flags, saved):
    record = evaluate(*flags, "--json")
    exact, chosen = record["exact"], record["chosen"]
    assert chosen["kl"] > exact["kl"] == 0
    sizes = "used_bytes", "decode_read_share", "prompt_read_share"
    assert [name for name in sizes if chosen[name] < exact[name]] == saved


def test_the_table_and_the_plot_show_both_caches(evaluate, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT, encoding="utf-16")
    out, _ = evaluate("--text", text, "--tokens", 800, "--kv-dtype", "bf16", "--plot", tmp_path / "plot.svg")
    assert "in float32, 800 tokens\nchosen: --kv-dtype bf16\n" in out
    assert re.search(r"(?m)^cache bytes +[\d,]+ +[\d,]+ +0\.500$", out)
    assert "  exact   --\n  chosen  --\nThe model misses most facts" in out
    assert all(f"{name}: 0 of 2" in (tmp_path / "plot.svg").read_text() for name in ("exact", "chosen"))


def test_without_a_cache_flag_the_document_is_read_once(evaluate, tmp_path):
    out, err = evaluate("--tokens", 200, "--facts", 0, "--raw", "--plot", tmp_path / "plot.png")
    assert err.count("measuring") == 1 and "only the exact cache" in out and "ratio" not in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tokens", 1501], "--tokens is 1501, but the model takes 1500"),
        (["--text", "short.txt", "--tokens", 1000], "--tokens is 1000, but the text fills only"),
        (["--text", "word.txt"], "only 4 tokens of the text"),
        (["--text", "empty.txt"], "empty.txt is empty"),
        (["--text", "missing.txt"], "missing.txt: No such file"),
        (["--encoding", "cp1252"], "needs --text"),
        (["--compare", "--kv-dtype", "rot4"], "leave out the cache flags"),
        (["--compare", "--plot", "a.png"], "excludes --compare"),
        (["--questions", "word.txt"], "needs the --text"),
        (["--questions", "word.txt", "--text", "short.txt"], "word.txt, line 1"),
        (["--quantize", "int8"], "kvstore[quantize]"),
        (["--compile", "--offload", "cpu"], "exclude each other"),
        (["--facts", 65], "at most 64"),
        (["--kv-dtype", "q3"], "q3"),
        (["--prefill-mass", 0], "prefill_mass"),
        (["--stream-window", 1500], "the model takes 1500"),
        (["--device", "gpu"], "--device"),
        (["--plot", "missing/a.png"], "--plot"),
        (["--plot", "a.txt"], ".png"),
        (["--plot", "a.png"], "pip install matplotlib"),
    ],
)
def test_a_mistake_gets_one_line_before_the_weights_are_loaded(evaluate, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name in ("matplotlib", "torchao"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", None)
    for name, text in {"short.txt": TEXT[:500], "word.txt": "word", "empty.txt": "\n"}.items():
        (tmp_path / name).write_text(text)
    out, err = evaluate(*arguments, status=1)
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith("kvstore: error: ") and message in err


def test_compare_reads_the_exact_cache_once_and_ends_with_lines_that_run(evaluate, monkeypatch):
    monkeypatch.setattr(advice, "_FEWEST_KEYS", 200)
    out, err = evaluate("--compare", "--tokens", 1100)
    assert err.count("measuring exact") == 1 and err.count("measuring") == 7
    assert re.search(r"(?m)^--sparse-budget 200 +\d\.\d+ .* \([\d.]+ to [\d.]+\).* loses$", out), out
    *_, fastest, _, _, smallest, flags = out.splitlines()
    assert "sparse" not in fastest + smallest + flags
    for line in (fastest, smallest):
        assert eval(line.strip(), {"kvstore": kvstore, "model": build("llama")})._kvstore_patch


def test_advice_takes_no_loss_and_no_gain_within_the_spread():
    def scores(kl, answer_kl, facts, used_bytes, *spread):
        own = {"kl": kl, "answer_kl": answer_kl, "facts_found": facts, "used_bytes": used_bytes, "original_bytes": 0}
        return SimpleNamespace(**own, found=[True] * 40, decode_spread=spread)

    exact, narrow, four, refined, sparse, sparser, both = advice.settings_for(8192)
    measured = {exact: scores(0, 0, 31, 100, 19, 21), narrow: scores(0.001, 0.002, 30, 53, 20.5, 24)}
    measured |= {four: scores(0.002, 0.1, 31, 30, 29, 30), sparser: scores(0.002, 0.002, 29, 100, 39, 40)}
    measured[both] = scores(0.01, 0.002, 31, 55, 49, 50)
    assert advice.advise(measured) == {"fastest": exact, "smallest": narrow}
    assert advice.advise(measured | {sparse: scores(0.002, 0.009, 31, 105, 25, 26)})["fastest"] == sparse
    with_originals = scores(0.0002, 0.001, 31, 30, 28, 29)
    with_originals.original_bytes = 100
    assert advice.advise(measured | {refined: with_originals}) == {"fastest": refined, "smallest": narrow}
    assert refined.call == 'kvstore.patch(model, kv_dtype="rot4", refine=True)'
    assert refined.flags == "--kv-dtype rot4 --refine"
    assert (both.call, both.flags) == (
        'kvstore.patch(model, kv_dtype="q8_0", sparse=kvstore.Sparse(2048))',
        "--kv-dtype q8_0 --sparse-budget 2048",
    )


def test_the_users_own_question_is_found_if_generate_gives_its_answer(evaluate, folder, turn, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT[:700])
    prompt = make_trial(turn, TEXT[:700], 1500, facts=0).document + turn.encode("\n\nWhich? Model:")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    answer = turn.tokenizer.decode(model.generate(torch.tensor([prompt]), max_new_tokens=2)[0, -2:])
    lines = [json.dumps({"question": "Which?", "answer": own}) for own in (answer, "wrong")]
    (questions := tmp_path / "questions.jsonl").write_text("\n".join(lines))
    record = evaluate("--text", text, "--questions", questions, "--facts", 0, "--kv-dtype", "rot2", "--json")
    assert record["exact"]["found"] == [True, False]
    assert record["chosen"]["answer_kl"] > record["exact"]["answer_kl"] == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_questions_file_as_people_save_it(tmp_path, encoding):
    lines = ['{"question": "Où\u2028?", "answer": 1.50, "id": 3}', "", ' {"answer": "b ", "question": "a"} ', ""]
    (path := tmp_path / "questions.jsonl").write_text("\r\n".join(lines), encoding, newline="")
    assert read_questions(str(path)) == [("Où\u2028?", "1.50"), ("a", "b")]
    for wrong, message in (('{"question": "a"}', 'under "answer"'), ("[", "not valid JSON"), ("[1]", "an object")):
        path.write_text("\n".join([*lines[:3], wrong]), encoding)
        with pytest.raises(ValueError, match=f"line 4[:,] .*{message}"):
            read_questions(str(path))


def test_questions_may_be_an_array_or_span_lines(tmp_path):
    entries, path = [{"question": "a", "answer": "b"}, {"question": "c", "answer": 4}], tmp_path / "questions.json"
    for text in (json.dumps(entries, indent=2), "\n".join(json.dumps(entry, indent=2) for entry in entries)):
        path.write_text(text)
        assert read_questions(str(path)) == [("a", "b"), ("c", "4")]
    for text, message in (
        (json.dumps([*entries, {"question": "e"}]), 'line 1, item 3: .* under "answer"'),
        (json.dumps(entries, indent=2).replace("4", "4,"), "not valid JSON .* at line [89]"),
        ("\n" + "[" * 100_000, "line 2: this is nested too deeply"),
    ):
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            read_questions(str(path))


def test_the_encoding_of_the_text_is_not_that_of_the_questions(evaluate, monkeypatch, tmp_path):
    (text := tmp_path / "text.txt").write_text(f"Zoë. {TEXT}", "cp1252")
    (questions := tmp_path / "questions.jsonl").write_text(line := '{"question": "Who?", "answer": "Zoë"}', "utf-8")
    given, arguments = [], ("--text", text, "--encoding", "cp1252", "--questions", questions)
    monkeypatch.setattr("kvstore.cli.report.report", lambda _, text, pairs, *__: given.extend([text[:3], pairs]))
    evaluate(*arguments)
    assert given == ["Zoë", [("Who?", "Zoë")]]
    questions.write_text(line, "cp1252")
    assert evaluate(*arguments, status=1)[1].endswith("on line 1): save it as UTF-8\n")


def test_weights_are_quantized_and_steps_compiled_on_request(evaluate, monkeypatch):
    backend = use_backend(monkeypatch, Recorder())
    plain, both = (evaluate("--tokens", 200, "--json", *flags) for flags in ([], ["--quantize", "int8", "--compile"]))
    assert backend.graphs and "int8" in both["dtype"] and "chosen" not in both
    assert (
        plain["exact"]["perplexity"]
        != both["exact"]["perplexity"]
        == pytest.approx(plain["exact"]["perplexity"], rel=0.1)
    )


@pytest.mark.slow
def test_a_real_model_finds_facts_and_a_stream_loses_the_early_ones():
    model = pretrained(CHAT_MODEL)
    turn = ChatTurn.of(transformers.AutoTokenizer.from_pretrained(CHAT_MODEL))
    trial = make_trial(turn, language_reference(), 800, facts=4, scored_tokens=16)
    assert any(measure(kvstore.patch(model), trial).found[:2])
    assert not any(measure(kvstore.patch(model, streaming=kvstore.Streaming(256)), trial).found[:2])
