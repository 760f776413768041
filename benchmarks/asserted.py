"""kvstore's cases, held to the tests' accuracy promise with any option of `attend`."""

from functools import cached_property
from typing import Any

import kvstore
from kvstore.bench.timing import Case
from kvstore.bench.workload import Filled, Shape, Stored, joined
from kvstore.native.formats import KVDtype
from tests.support import reference
from tests.support.accuracy import assert_attention, relative_rms


class Asserted(Filled):
    @cached_property
    def _first_head(self) -> Stored:
        return joined(self.stored())

    def checked_error(self, **options: Any) -> float:
        shape, step, group = self.shape, self.step(), self.shape.heads // self.shape.kv_heads
        out, lse = map(shape.checked, self.cache.attend(0, step, self.q, return_lse=True, **options))
        if options.pop("sparse", False):
            options["visible"] = self.cache.select(0, step, self.q)
        for name in {"alibi_slopes", "sink_logits"} & set(options):
            options[name] = options[name][:group]
        if "visible" in options:
            options["visible"] = options["visible"][:, :1]
        if bias := options.get("relative_bias"):
            options["relative_bias"] = kvstore.RelativeBias(bias.buckets, bias.table[:, :group])
        q = shape.checked(self.q)
        assert_attention(out, lse, q, [self._first_head], [len(q)], self.kv_dtype, **options)
        return relative_rms(out, reference.attention(q, *self._first_head, **options)[0])


def attend(shape: Shape, kv_dtype: KVDtype, layers: int | None = None) -> Case:
    return Asserted(shape, kv_dtype, layers).case()
