"""An OpenAI-compatible HTTP server on the scheduler, for `kvstore serve`."""

import importlib.util

if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "llguidance", "prometheus_client"))):
    raise ImportError("serving needs more packages: pip install 'kvstore[serve]'")
