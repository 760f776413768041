"""The settings of endless generation."""

from dataclasses import dataclass

from .errors import checked_int


@dataclass(frozen=True)
class Streaming:
    """Keep the first `sink_tokens` and the latest `window` tokens, with positions counted inside the cache.

    The window includes the token being read, so the model never sees more than `sink_tokens + window` positions.
    """

    window: int = 1020
    sink_tokens: int = 4

    def __post_init__(self) -> None:
        for name, least in (("window", 1), ("sink_tokens", 0)):
            object.__setattr__(self, name, checked_int(name, getattr(self, name), least))

    @property
    def span(self) -> int:
        """The most tokens that a query sees."""
        return self.sink_tokens + self.window
