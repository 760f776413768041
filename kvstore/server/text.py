"""An answer's text as it grows: whole characters, up to the first stop string."""

from typing import Any

from tokenizers.decoders import DecodeStream


class TextStream:
    """Decodes tokens one at a time."""

    def __init__(self, tokenizer: Any, word: list[int], continues: bool) -> None:
        """A tokenizer may drop a text's first space. So a text that `continues` another is decoded after any `word`."""
        self._backend, self._word = tokenizer.backend_tokenizer, word
        self._stream = DecodeStream(word if continues else [], skip_special_tokens=True)
        self._held: list[int] = []  # the start of a character

    def feed(self, token: int) -> str:
        self._held.append(token)
        try:
            text = self._stream.step(self._backend, token) or ""
        except Exception:  # tokenizers has no type for it: a byte that is not UTF-8 has changed the text before it
            return self.flush()
        if text:
            self._held.clear()
        return text

    def flush(self) -> str:
        held, self._held, self._stream = self._held, [], DecodeStream(self._word, skip_special_tokens=True)
        return str(self._backend.decode(self._word + held).removeprefix(self._backend.decode(self._word)))


class StopFinder:
    """Lets a text through up to its first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: list[str]) -> None:
        self._stops, self._longest = stops, max(map(len, stops), default=0)
        self.held, self.found = "", False

    def feed(self, text: str) -> str:
        if self.found:
            return ""
        text = self.held + text
        if matches := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.held, self.found = "", True
            return text[: min(matches)[1]]
        starts = range(max(len(text) - self._longest, 0), len(text))
        cut = next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self.held = text[cut:]
        return text[:cut]
