"""The settings of endless generation."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Streaming:
    """Keep the first `sink_tokens` and the latest `window` tokens, with positions counted inside the cache.

    The window includes the token being read, so the model never sees more than `sink_tokens + window` positions.
    """

    window: int = 1020
    sink_tokens: int = 4

    def __post_init__(self) -> None:
        for name, least in (("window", 1), ("sink_tokens", 0)):
            value = getattr(self, name)
            if not isinstance(value, int) or isinstance(value, bool):
                raise TypeError(f"{name} is {value!r}, but it must be an int")
            if value < least:
                raise ValueError(f"{name} is {value}, but it must be at least {least}")

    @property
    def span(self) -> int:
        """The most tokens that a query sees."""
        return self.sink_tokens + self.window
