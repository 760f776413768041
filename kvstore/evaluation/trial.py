"""A document with facts hidden in it, the text that follows it, and the questions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kvstore.evaluation.chat import ChatTurn
from kvstore.evaluation.facts import MOST_FACTS, Question, draw_facts

FACTS = 40
SCORED_TOKENS = 256
LEAST_TOKENS = 128
_TEXT_TOKENS_PER_NOTE_TOKEN = 2  # with less, the document would be a list of codes and not a text
_MOST_CHARACTERS_PER_TOKEN = 32  # so that only the start of a huge file is tokenized
_REACH_TOKENS = 48  # how far a note moves to lie between two lines or sentences


@dataclass(frozen=True)
class Trial:
    """Token ids. The continuation and each question follow the document, each on a fork of its own."""

    document: list[int]
    continuation: list[int]  # all but its first token are scored
    questions: list[Question] = field(default_factory=list)
    depths: list[float] = field(default_factory=list)  # of each question's fact: 0 is the document's start, 1 its end

    @property
    def tokens(self) -> int:
        """The positions that the model needs."""
        return len(self.document) + max([len(self.continuation), *map(len, self.questions)])


def language_reference() -> str:
    """Python's language reference, without the paragraphs that it repeats. It differs between Python's versions."""
    from pydoc_data.topics import topics  # some distributions package it separately

    return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))


def make_trial(
    turn: ChatTurn,
    text: str,
    tokens: int,
    *,
    facts: int = FACTS,
    scored_tokens: int = SCORED_TOKENS,
    seed: int = 0,
    asked: Sequence[Question] = (),
) -> Trial:
    """A trial that takes `tokens` positions, or fewer if `text` ends. A short one has fewer facts and scored tokens.

    The questions that are `asked` about the text itself follow those about the facts.
    """
    if not 0 <= facts <= MOST_FACTS:
        raise ValueError(f"facts is {facts}, but it must be from 0 to {MOST_FACTS}")
    ids, head = turn.begin(text[: tokens * _MOST_CHARACTERS_PER_TOKEN]), len(turn.begin(""))
    if (usable := min(tokens, len(ids)) - head) < LEAST_TOKENS:
        raise ValueError(
            f"only {max(usable, 0)} tokens of the text can be used, but at least {LEAST_TOKENS} are needed"
        )
    following = min(scored_tokens, usable // 3) + 1
    drawn = draw_facts(seed)[: 2 * facts]
    # Every other fact is a distractor, which is never asked for.
    notes, questions = [fact.note(turn) for fact in drawn], [fact.question(turn) for fact in drawn[::2]]
    while True:
        noted, after = sum(map(len, notes)), max([following, *map(len, [*questions, *asked])])
        end = min(tokens - noted - after, len(ids) - following)
        if not notes and end <= head:
            raise ValueError(f"a question with its answer has {after} tokens, which leaves no room in {tokens}")
        if end - head >= _TEXT_TOKENS_PER_NOTE_TOKEN * noted:
            break
        del notes[-2:], questions[-1]

    document, starts, done = [], [], 0
    for note, place in zip(notes, _places(turn.tokenizer, ids, range(head, end), len(notes)), strict=True):
        document += ids[done:place]
        starts.append(len(document))
        document += note
        done = place
    document += ids[done:end]
    return Trial(
        document, ids[end : end + following], [*questions, *asked], [start / len(document) for start in starts[::2]]
    )


def _places(tokenizer: Any, ids: list[int], span: range, count: int) -> list[int]:
    """`count` places in `ids`, evenly spread over `span` but each at the best break nearby."""

    def harm(place: int) -> int:
        before, after = (tokenizer.decode([token]) for token in ids[place - 1 : place + 1])
        ends_word = before[-1:].isspace() or after[:1].isspace()
        ends_sentence = ends_word and before.rstrip().endswith((".", "!", "?"))
        ends_character = not before.endswith("\ufffd")  # a token may hold only some of a character's bytes
        return [ends_sentence, before.endswith("\n"), ends_word, ends_character, True].index(True)

    places = []
    for index in range(count):
        middle, reach = span[(2 * index + 1) * len(span) // (2 * count)], min(len(span) // (4 * count), _REACH_TOKENS)
        nearest_first = sorted(range(-reach, reach + 1), key=abs)
        places.append(min((middle + shift for shift in nearest_first), key=harm))
    return places
