"""Two and three real processes give the result of one."""

import re

import pytest
import torch

from kvstore.distributed import ShardedKVCache
from tests.distributed import sharded_cases as cases
from tests.support.processes import TIMEOUT_S, Processes, example_output

each_shard = pytest.mark.parametrize("shard", ["heads", "tokens"])
each_size = pytest.mark.parametrize("ranks", [2, 3])


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    started = Processes(3, tmp_path_factory.mktemp("ranks"))
    yield started
    started.stop()


@each_shard
@each_size
@pytest.mark.parametrize("case", [cases.formats, cases.shapes, cases.options, cases.random_calls])
def test_sharding_changes_no_result(processes, case, ranks, shard):
    processes.run(case, shard, ranks=ranks)


@each_shard
def test_one_rank_alone_is_a_group(processes, shard):
    processes.run(cases.shapes, shard, ranks=1)


@each_shard
@each_size
@pytest.mark.parametrize("lengths", [[3072], [100] * 6], ids=["one long", "many short"])
def test_each_rank_holds_its_share_of_the_bytes(processes, ranks, shard, lengths):
    assert processes.run(cases.held_bytes, shard, lengths, ranks=ranks) == [1 / ranks] * ranks


def test_truncating_to_a_ranks_first_key_keeps_its_value(processes):
    processes.run(cases.lone_keys)


def test_a_short_sequence_lies_on_one_rank(processes):
    assert processes.run(cases.held_bytes, "tokens", [200]) == [1, 0, 0]


@each_shard
def test_traffic_does_not_depend_on_the_length(processes, shard):
    short, long = (processes.run(cases.sent_bytes, shard, length) for length in (10, 5000))
    assert short == long
    assert len(short[0]) == 2, "one collective to extend, and one for the layer"


def test_head_shards_release_what_lies_behind_a_window(processes):
    processes.run(cases.windows)


@each_size
def test_head_shards_retrieve_what_one_process_does(processes, ranks, tmp_path):
    processes.run(cases.retrieval_by_heads, tmp_path, ranks=ranks)


@each_size
@pytest.mark.parametrize(
    "settings",
    [{}, {"selector": "minmax"}, {"budget": 0.3, "granularity": "q_head"}, {"granularity": "layer", "top_p": 0.95}],
    ids=str,
)
def test_token_shards_retrieve_from_every_rank_within_the_budget(processes, ranks, settings):
    processes.run(cases.retrieval_by_tokens, settings, ranks=ranks)


@each_shard
@each_size
def test_files_are_those_of_an_ordinary_cache(processes, ranks, shard, tmp_path):
    processes.run(cases.files, shard, tmp_path, ranks=ranks)


@each_shard
@each_size
def test_exact_tokens_are_those_of_the_whole_sequence(processes, ranks, shard, tmp_path):
    processes.run(cases.exact_tokens, shard, tmp_path, ranks=ranks)


@each_shard
def test_shards_read_and_save_their_originals(processes, shard, tmp_path):
    processes.run(cases.refine, shard, tmp_path)


@each_shard
def test_a_full_rank_raises_on_all_and_changes_nothing(processes, shard):
    processes.run(cases.one_rank_is_full, shard)


@each_shard
def test_wrong_calls_raise_on_every_rank_and_leave_the_group_usable(processes, shard):
    processes.run(cases.wrong_calls, shard)


@each_shard
def test_ranks_that_make_different_calls_all_get_an_error(processes, shard):
    processes.run(cases.differing_calls, shard)


@each_shard
def test_a_sequence_is_saved_in_bounded_pieces(processes, shard, tmp_path):
    processes.run(cases.saved_in_pieces, shard, tmp_path)


def test_the_example_shares_the_bytes_and_keeps_the_result(processes):
    printed = "".join(processes.run(example_output, "sharded.py", "compare", torch.device("cpu")))
    assert re.findall(r"(\d+)%", printed) == ["38", "33", "38", "33", "25", "33"]  # 3, 3 and 2 of 8 heads
    assert max(map(float, re.findall(r"differs by (\S+)", printed))) < 1e-5


@each_shard
def test_shards_may_lie_on_disk(processes, shard, tmp_path):
    processes.run(cases.on_disk, shard, tmp_path)


def test_a_killed_rank_gives_the_others_an_error(processes):
    *waited_s, killed = processes.run(cases.last_rank_dies)
    processes.stop()
    assert killed is None
    assert max(waited_s) < TIMEOUT_S + 10


def test_a_missing_process_group_is_named():
    with pytest.raises(ValueError, match="init_process_group"):
        ShardedKVCache(1, 2, 32)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl_gives_the_result_of_one_process(tmp_path):
    started = Processes(2, tmp_path, "nccl")
    try:
        for shard in ("heads", "tokens"):
            for offload in (None, "cpu"):
                started.run(cases.on_gpus, shard, offload)
    finally:
        started.stop()
