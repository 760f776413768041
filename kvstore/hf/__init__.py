"""The paged cache inside Hugging Face transformers models."""

import sys

from kvstore.hf import requirement  # noqa: F401
from kvstore.hf.cache import PagedCache
from kvstore.hf.patch import patch, unpatch
from kvstore.hf.prefix.cache import PrefixCache
from kvstore.hf.serving.batch import generate_batch
from kvstore.hf.serving.scheduler import Scheduler

__all__ = ["PagedCache", "PrefixCache", "Scheduler", "generate_batch", "patch", "unpatch"]

# Where a pickle of a patched model from the first release looks for its parts.
for _name in ("model.layout", "model.masks", "model.latent", "model.rotary", "step.forward"):
    sys.modules[f"{__name__}.{_name.partition('.')[2]}"] = sys.modules[f"{__name__}.{_name}"]
