"""Saved files keep their meaning, which is the one that docs/file-format.md gives."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import kvstore
from tests.support.accuracy import assert_same, relative_rms

SAVED = Path(__file__).parents[1] / "saved"
PAIRS = [("rot4", "rot4"), ("q8_0", "q5_1"), ("q5_0", "q4_1"), ("q4_0", "bf16")]
PAIRS_OF_VERSION_2 = [("rot3", "rot2"), ("rot2", "rot3")]  # saved with exact_tokens=8
LENGTH, HEAD_DIM, PADDED = 35, 80, 96
STEPS = {"rot4": [6, 18, 31, 44, 58, 75, 96, 127], "rot3": [2, 6, 11, 17], "rot2": [3, 10]}


def tokens():
    """What the files were made from."""
    numbers = torch.arange(2 * LENGTH * HEAD_DIM) ** 2 * 7919 % 1009
    return ((numbers - 504) / 256).view(2, LENGTH, 1, HEAD_DIM).unbind()


def decode_rows(rows, name):
    groups = PADDED // 32
    sizes = [2, 2 * name.endswith("_1"), 4 * name.startswith("q5"), {"q8_0": 32, "rot3": 12, "rot2": 8}.get(name, 16)]
    scales, minimums, fifths, codes = (part.clone() for part in rows.split([groups * size for size in sizes], 1))
    scales = scales.view(torch.bfloat16 if name in STEPS else torch.float16).double()[..., None]
    codes = codes.long().unflatten(1, (groups, -1))
    if name == "rot3":
        last = sum((codes[..., 4 * bit : 4 * bit + 4] >> 3 & 0x11) << bit for bit in range(3))
        codes = torch.cat([codes & 0x77, last], 2)
    if name == "rot2":
        codes = torch.cat([codes, codes >> 2], 2) & 0x33
    if name != "q8_0":
        codes = torch.cat([codes & 15, codes >> 4], 2)
    if sizes[2]:
        channel = torch.arange(32)
        codes += 16 * (fifths.view(torch.int32)[..., None] >> (8 * (channel % 4) + channel // 4) & 1)
    if sizes[1]:
        return (scales * codes + minimums.view(torch.float16)[..., None]).flatten(1)
    if name in STEPS:
        return (scales * torch.tensor([*(-step for step in STEPS[name][::-1]), *STEPS[name]])[codes]).flatten(1)
    return (scales * (codes - {"q8_0": 128, "q5_0": 16, "q4_0": 8}[name])).flatten(1)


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
    if name in STEPS and side == "keys":
        x += torch.cat([tensors["first_key"][0, 0], tensors["centres"][0, 0].repeat_interleave(32, 0)[1:LENGTH]])
    return (unrotate(x) if name in STEPS else x)[:, :HEAD_DIM]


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


@pytest.mark.parametrize("formats", PAIRS_OF_VERSION_2, ids="-".join)
def test_a_file_of_version_2_reads_as_documented(formats, tmp_path):
    path = SAVED / f"format2-{'-'.join(formats)}.safetensors"
    cache = kvstore.KVCache(1, 1, HEAD_DIM, kv_dtype=formats, block_size=64, exact_tokens=8)
    seq, tensors = cache.load(path), load_file(path)
    for stored, original, side, name in zip(cache.get(0, seq), tokens(), ("keys", "values"), formats, strict=True):
        torch.testing.assert_close(stored[:, 0].double(), decode(tensors, side, name), rtol=0, atol=1e-5)
        assert relative_rms(stored, original) < {"rot3": 0.3, "rot2": 0.55}[name]
        assert_same(tensors[f"exact_{side}"][0, 0], original[:, 0].half())
    latest = cache.attend(0, cache.view([seq], [1]), torch.zeros(1, 1, HEAD_DIM), window=8)
    torch.testing.assert_close(latest[0], tokens()[1][-8:].mean(0))
    cache.save(tmp_path / "again", seq)
    assert (tmp_path / "again").read_bytes() == path.read_bytes()
