"""What a failure or a Ctrl-C leaves behind: the cache as it was, and no lost block."""

import contextlib
import signal
import sys
import weakref
from pathlib import Path

import pytest
import torch

import kvstore
from kvstore import CacheFullError
from kvstore.hf import PagedCache, Scheduler
from kvstore.interrupts import uninterrupted
from tests.hf.models import assert_close, assert_same_run, patched, run, stock, tokens, twins
from tests.hf.test_scheduler import alone, drain

PACKAGE = str(Path(kvstore.__file__).parent)


def ctrl_c_at(line, work):
    """Run `work` with a SIGINT before that many lines of kvstore have run; return how many did."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        count += event == "line"
        if event == "line" and count == line:
            signal.raise_signal(signal.SIGINT)
        return trace

    handler, tracer = signal.signal(signal.SIGINT, signal.default_int_handler), sys.gettrace()
    sys.settrace(trace)
    try:
        work()
        assert line is None, "the interrupt was lost"
    except KeyboardInterrupt:
        assert line is not None
    finally:
        sys.settrace(tracer)
        restored = signal.signal(signal.SIGINT, handler)
    assert restored is signal.default_int_handler
    return count


@pytest.mark.parametrize("points", [40, pytest.param(600, marks=pytest.mark.slow)])
def test_ctrl_c_on_any_line_of_a_beam_search_leaks_no_block(points):
    reference, model = twins("gemma2")
    prompt = tokens(1, 63)
    expected = run(reference, prompt, max_new_tokens=2)

    def interrupted(line):
        cache = PagedCache(model).prefill(model, prompt[:, :40])
        return cache, ctrl_c_at(line, lambda: run(model, prompt, max_new_tokens=3, num_beams=2, cache=cache))

    lines = min(own for _, own in [interrupted(None) for _ in range(3)])  # the first also makes lasting buffers
    for line in range(1, lines, lines // points):
        cache = interrupted(line)[0]
        assert_same_run(run(model, prompt, max_new_tokens=2, cache=cache), expected)
        cache.reset()
        assert cache.stats().used_bytes == 0, line


def test_a_ctrl_c_that_was_held_back_keeps_nothing_alive():
    @uninterrupted
    def work(_):
        signal.raise_signal(signal.SIGINT)

    fork, handler = torch.zeros(1), signal.signal(signal.SIGINT, signal.default_int_handler)
    alive = weakref.ref(fork)
    with contextlib.suppress(KeyboardInterrupt):
        work(fork)
    del fork
    assert alive() is None
    signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("points", [40, pytest.param(600, marks=pytest.mark.slow)])
def test_ctrl_c_on_any_line_of_a_step_loses_no_token(points):
    reference, model = twins("llama")
    requests = [(tokens(40).tolist(), {"num_beams": 2}), (tokens(33).tolist(), {})]
    expected = [alone(reference, prompt, max_new_tokens=3, **options) for prompt, options in requests]

    def interrupted(line):
        scheduler, results = Scheduler(model), {}
        for prompt, options in requests:
            scheduler.add(prompt, 3, **options)
        lines = ctrl_c_at(line, lambda: drain(scheduler, results))
        assert (drain(scheduler, results), scheduler.stats().used_bytes) == (expected, 0), line
        return lines

    lines = interrupted(None)
    for line in [*range(1, lines, lines // points), *range(lines - 12, lines)]:  # The last ones hand the tokens over.
        interrupted(line)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_next"])
@pytest.mark.parametrize("place", ["model.layers.1", "lm_head"])
def test_an_interrupted_pass_leaves_the_cache_as_it_was(family, place):
    model, ids = patched(family), tokens(1, 90)
    cache = PagedCache(model).prefill(model, ids[:, :30])
    before = cache.stats()

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.get_submodule(place).register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(tokens(1, 70, seed=3), cache=cache)
    assert (cache.stats(), cache.token_ids) == (before, ids[:, :30].tolist())
    assert_close(model(ids[:, 30:], cache=cache).logits, stock(family)(ids).logits[:, 30:])


def test_a_full_pool_raises_and_loses_nothing():
    model, ids = patched("gemma2", max_tokens=64), tokens(1, 70)
    cache = PagedCache(model).prefill(model, ids[:, :30])
    with pytest.raises(CacheFullError):
        model(ids[:, 30:], cache=cache)
    assert_close(model(ids[:, 30:60], cache=cache).logits, stock("gemma2")(ids).logits[:, 30:60])
