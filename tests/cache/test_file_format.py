"""Files of format version 1 keep their meaning, which is the one that docs/file-format.md gives."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import kvstore
from tests.support.accuracy import assert_same, relative_rms

SAVED = Path(__file__).parents[1] / "saved"
PAIRS = [("rot4", "rot4"), ("q8_0", "q5_1"), ("q5_0", "q4_1"), ("q4_0", "bf16")]
LENGTH, HEAD_DIM, PADDED = 35, 80, 96
GRID = torch.tensor([-127, -96, -75, -58, -44, -31, -18, -6, 6, 18, 31, 44, 58, 75, 96, 127], device="cpu")


def tokens():
    """What the files were made from."""
    numbers = torch.arange(2 * LENGTH * HEAD_DIM) ** 2 * 7919 % 1009
    return ((numbers - 504) / 256).view(2, LENGTH, 1, HEAD_DIM).unbind()


def decode_rows(rows, name):
    groups = PADDED // 32
    sizes = [2, 2 * name.endswith("_1"), 4 * name.startswith("q5"), 32 if name == "q8_0" else 16]
    scales, minimums, fifths, codes = (part.clone() for part in rows.split([groups * size for size in sizes], 1))
    scales = scales.view(torch.bfloat16 if name == "rot4" else torch.float16).double()[..., None]
    codes = codes.long().unflatten(1, (groups, -1))
    if name != "q8_0":
        codes = torch.cat([codes & 15, codes >> 4], 2)
    if sizes[2]:
        channel = torch.arange(32)
        codes += 16 * (fifths.view(torch.int32)[..., None] >> (8 * (channel % 4) + channel // 4) & 1)
    if sizes[1]:
        return (scales * codes + minimums.view(torch.float16)[..., None]).flatten(1)
    levels = GRID[codes] if name == "rot4" else codes - {"q8_0": 128, "q5_0": 16, "q4_0": 8}[name]
    return (scales * levels).flatten(1)


def unrotate(x):
    spans = []
    for size in (64, 32):
        matrix = torch.ones(1, 1, dtype=torch.float64)
        while len(matrix) < size:
            matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
        spans.append(matrix / size**0.5)
    signs = []
    for channel in range(PADDED):
        h = (channel + 1) * 0x9E3779B1 % 2**32
        h = (h ^ h >> 15) * 0x85EBCA6B % 2**32
        h = (h ^ h >> 13) * 0xC2B2AE35 % 2**32
        signs.append(-1 if h >> 31 else 1)
    return x @ torch.block_diag(*spans) * torch.tensor(signs)


def decode(tensors, side, name):
    if name == "bf16":
        return tensors[side][0, 0].double()
    x = decode_rows(tensors[side][0, 0], name)
    if name == "rot4" and side == "keys":
        x += torch.cat([tensors["first_key"][0, 0], tensors["centres"][0, 0].repeat_interleave(32, 0)[1:LENGTH]])
    return (unrotate(x) if name == "rot4" else x)[:, :HEAD_DIM]


@pytest.mark.parametrize("formats", PAIRS, ids="-".join)
def test_a_kept_file_loads_as_documented_and_saves_to_the_same_tensors(tmp_path, formats):
    path = SAVED / f"format1-{'-'.join(formats)}.safetensors"
    cache = kvstore.KVCache(1, 1, HEAD_DIM, kv_dtype=formats, block_size=64)
    seq, tensors = cache.load(path), load_file(path)
    for stored, original, side, name in zip(cache.get(0, seq), tokens(), ("keys", "values"), formats, strict=True):
        torch.testing.assert_close(stored[:, 0].double(), decode(tensors, side, name), rtol=0, atol=1e-5)
        assert relative_rms(stored, original) < 0.15
    cache.save(tmp_path / "again", seq)
    assert_same(load_file(tmp_path / "again"), tensors)
