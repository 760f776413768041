"""What a decode step sends to the pretended device, and reads back. Run it as a module."""

import sys
import traceback

import torch

import kvstore
from kvstore.hf import Scheduler
from kvstore.native import graphs
from tests.backends.cuda import pretend_device
from tests.hf.models import build, left_padded, run, tokens
from tests.support.retrieval import small_sparse
from tests.support.tape import TapeRecorder

SAMPLED = {90: {}, 7: {"do_sample": True, "seed": 1}, 40: {"do_sample": True, "top_k": 0, "top_p": 0.5, "seed": 2}}
# A checkpoint at the prompt's end shares the rows' last blocks. The first step lists them for a copy, in each pool.
CASES = {
    "plain": ("llama", {}),
    "two kinds of layer": ("gemma2", {}, 2),
    "chunks": ("llama4_text", {}, 2),
    "sparse": ("llama", {"sparse": small_sparse(1)}),
    "sparse with reuse": ("llama", {"sparse": small_sparse(1, reuse_tokens=2, preselect=1, selector="minmax")}),
    "sparse, offloaded": ("gemma2", {"sparse": small_sparse(1), "offload": "cpu"}, 3),
    "streaming": ("llama", {"streaming": kvstore.Streaming(12, 3)}, 1),
}


def traffic_of(call, counts):
    """`call`, which appends its uploads and its reads to `counts`."""

    def counted(*args, **kwargs):
        pretend_device.TRAFFIC.clear()
        result = call(*args, **kwargs)
        counts.append((pretend_device.TRAFFIC["uploads"], pretend_device.TRAFFIC["reads"]))
        return result

    return counted


def check(family, options, copies=0):
    recorder = TapeRecorder()
    graphs.RECORDERS[pretend_device.DEVICE.type] = lambda _: recorder
    model, counts = kvstore.patch(build(family).to(pretend_device.DEVICE), cuda_graphs=False, **options), []
    inputs = left_padded([90, 23])
    inputs["attention_mask"][0, 85:87] = 0
    call, model._call_impl = model._call_impl, traffic_of(model._call_impl, counts)
    found = run(model, **{name: x.to(model.device) for name, x in inputs.items()}, max_new_tokens=12)
    assert counts[0][1] > 0, "reading a prompt's ids is counted"
    assert counts[1:] == [(1 + copies, 0)] + [(1, 0)] * 10, counts
    assert found.cache.token_ids[1] == found.sequences[1, 67:-1].tolist()
    if family == "llama4_text":
        return
    model._call_impl, scheduler, counts = call, Scheduler(model), []
    for length in SAMPLED:
        scheduler.add(
            tokens(length, seed=length).tolist(), 8, repetition_penalty=1.2, top_logprobs=2, **SAMPLED[length]
        )
    while scheduler:
        traffic_of(scheduler.step, counts)()
    assert counts[1:] == [(1, 1)] * 7, counts  # the one read is of the tokens that `step` returns
    if model._kvstore_patch.options.needs_python:
        return
    scheduler, counts = Scheduler(kvstore.patch(model, **options)), []
    replayed = run(model, **{name: x.to(model.device) for name, x in inputs.items()}, max_new_tokens=12)
    assert replayed.sequences.tolist() == found.sequences.tolist() and recorder.replays == 11 - 3
    for length, own in SAMPLED.items():
        scheduler.add(tokens(length, seed=length).tolist(), 8, **own)
    while scheduler:
        traffic_of(scheduler.step, counts)()
    assert counts[5:] == [(1, 1)] * 3 and recorder.replays == 8 + 4, counts


if __name__ == "__main__":
    pretend_device.admit()
    failed = []
    for name, case in CASES.items():
        try:
            with torch.no_grad():
                check(*case)
        except Exception:
            failed.append(name)
            print(f"{name}:\n{traceback.format_exc()}")
    sys.exit(f"failed: {failed}" if failed else 0)
