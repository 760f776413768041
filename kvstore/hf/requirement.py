"""Importing this refuses a transformers that is missing or too old, before another import fails on some name of it."""

OLDEST = "5.25"  # as in pyproject.toml
_ADVICE = f"pip install 'transformers>={OLDEST}'"

try:
    import transformers
    from packaging.version import Version
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"kvstore.hf needs transformers: {_ADVICE}", name=error.name) from error

if Version(transformers.__version__).release < Version(OLDEST).release:
    raise ImportError(f"kvstore.hf does not work with transformers {transformers.__version__}: {_ADVICE}")
