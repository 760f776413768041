"""Importing this refuses a transformers that is missing or too old, before another import fails on some name of it."""

# As in pyproject.toml. In 5.25, speculative decoding of a hybrid is wrong in the stock model too.
OLDEST = "5.26"
_ADVICE = f"pip install 'transformers>={OLDEST}'"

try:
    import transformers
    from packaging.version import Version
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"kvstore.hf needs transformers: {_ADVICE}", name=error.name) from error

if Version(transformers.__version__).release < Version(OLDEST).release:
    raise ImportError(f"kvstore.hf does not work with transformers {transformers.__version__}: {_ADVICE}")
