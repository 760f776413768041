"""The paged cache inside Hugging Face transformers models."""

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "kvstore.hf needs transformers: pip install 'transformers>=5.27'", name=error.name
    ) from error

from kvstore.hf.cache import PagedCache
from kvstore.hf.patch import patch, unpatch
from kvstore.hf.serving.scheduler import Scheduler, generate_batch

__all__ = ["PagedCache", "Scheduler", "generate_batch", "patch", "unpatch"]
