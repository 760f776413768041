"""The paged cache inside Hugging Face transformers models."""

import sys

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "kvstore.hf needs transformers: pip install 'transformers>=5.27'", name=error.name
    ) from error

from kvstore.hf.cache import PagedCache
from kvstore.hf.patch import patch, unpatch
from kvstore.hf.prefix.cache import PrefixCache
from kvstore.hf.serving.batch import generate_batch
from kvstore.hf.serving.scheduler import Scheduler

__all__ = ["PagedCache", "PrefixCache", "Scheduler", "generate_batch", "patch", "unpatch"]

# Where a pickle of a patched model from the first release looks for its parts.
for _name in ("model.layout", "model.masks", "model.latent", "model.rotary", "step.forward"):
    sys.modules[f"{__name__}.{_name.partition('.')[2]}"] = sys.modules[f"{__name__}.{_name}"]
