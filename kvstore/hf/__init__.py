"""The paged cache inside Hugging Face transformers models."""

from kvstore.engine.prefixes.cache import PrefixCache
from kvstore.hf import requirement  # noqa: F401
from kvstore.hf.cache import PagedCache
from kvstore.hf.patch import patch, unpatch
from kvstore.hf.serving.batch import generate_batch
from kvstore.hf.serving.scheduler import Scheduler
from kvstore.hf.serving.scoring import score

__all__ = ["PagedCache", "PrefixCache", "Scheduler", "generate_batch", "patch", "score", "unpatch"]
