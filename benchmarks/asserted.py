"""kvstore's cases, held to the tests' accuracy promise with any option of `attend`."""

from functools import cached_property
from typing import Any

import kvstore
from kvstore.bench.timing import Case
from kvstore.bench.workload import Filled, Shape, Stored, joined
from kvstore.blocks.geometry import FIRST_TOKENS
from kvstore.native.formats import KVDtype
from tests.support import reference
from tests.support.accuracy import assert_attention, relative_rms
from tests.support.retrieval import reading


class Asserted(Filled):
    @cached_property
    def _given(self) -> Stored:
        return joined((k[:, :1].float(), v[:, :1].float()) for k, v in self.shape.chunks())

    @cached_property
    def _first_head(self) -> Stored:
        """As the last query reads it."""
        k, v = joined(self.stored())
        if latest := self.cache.exact_tokens:
            for read, given in zip((k, v), self._given, strict=True):
                read[:FIRST_TOKENS], read[-latest:] = given[:FIRST_TOKENS], given[-latest:]
        return k, v

    def checked_error(self, **options: Any) -> float:
        shape, step, group = self.shape, self.step(), self.shape.heads // self.shape.kv_heads
        out, lse = map(shape.checked, self.cache.attend(0, step, self.q, return_lse=True, **options))
        if sparse := options.pop("sparse", False):
            options |= reading(self.cache, 0, step, self.q, sparse=sparse)
        if "floors" in options:
            options["floors"] = options["floors"][:, :group]
        for name in {"alibi_slopes", "sink_logits"} & set(options):
            options[name] = options[name][:group]
        if "visible" in options:
            options["visible"] = options["visible"][:, :1]
        if bias := options.get("relative_bias"):
            options["relative_bias"] = kvstore.RelativeBias(bias.buckets, bias.table[:, :group])
        q = shape.checked(self.q)
        assert_attention(out, lse, q, [self._first_head], [len(q)], self.kv_dtype, **options)
        return relative_rms(out, reference.attention(q, *self._first_head, **options)[0])


def attend(shape: Shape, kv_dtype: KVDtype, layers: int | None = None, **options: Any) -> Case:
    return Asserted(shape, kv_dtype, layers, **options).case()
