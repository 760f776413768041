"""Whose keys these are: everything about a model, beside its inputs, that decides the keys which it computes."""

import json
from typing import NamedTuple

MIXED = "mixed"  # in place of a field that changed while the keys were computed, so that they match no model
OFFLOADED = "offloaded"  # ends the digest of weights of which some could not be read
PER_CALL = " called with "  # in the description of adapters whose effect depends on the call
BY_ROW = "adapter_names"


class Identity(NamedTuple):
    """Recorded with keys when they are computed. kvstore reuses keys by itself only where all of it is the same."""

    dtype: str
    adapters: str
    weights: str
    frequencies: str  # of the rotary embeddings, unless they depend on the length
    rotary_length: int | str  # the length that they were scaled for, or 0
    structure: str  # of the modules' types, attributes and hooks

    def joined(self, other: "Identity") -> "Identity":
        """That of keys of which some have this identity, and some the other."""
        if self == other:
            return self
        return Identity._make(a if a == b else MIXED for a, b in zip(self, other, strict=True))

    def of_row(self, number: int) -> "Identity":
        """That of one row, in a call that names an adapter for each."""
        adapters, _, call = self.adapters.partition(PER_CALL)
        if not (names := call and json.loads(call).get(BY_ROW)):
            return self
        return self._replace(adapters=f"{adapters}{PER_CALL}{json.dumps({BY_ROW: names[number:][:1]})}")

    def difference(self, now: "Identity") -> str | None:
        """The first field by which a text's own keys are stale. Not the structure: one may steer after a prompt."""
        return next((name for name, a, b in zip(self._fields[:-1], self, now, strict=False) if a != b), None)
