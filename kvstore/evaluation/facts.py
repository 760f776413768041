"""The facts that are hidden in a text, and the questions that ask for them."""

import random
from dataclasses import dataclass

from kvstore.evaluation.chat import ChatTurn

_CITIES = """
Amsterdam Ankara Athens Atlanta Auckland Baghdad Baltimore Bangkok Barcelona Beijing Beirut Belfast Belgrade Berlin
Bogota Bologna Bordeaux Boston Brisbane Bristol Brussels Budapest Cairo Calgary Cardiff Chicago Cleveland Cologne
Copenhagen Dakar Dallas Damascus Delhi Denver Detroit Dresden Dubai Dublin Edinburgh Florence Frankfurt Geneva Glasgow
Hamburg Hanoi Havana Helsinki Honolulu Houston Istanbul Jakarta Jerusalem Kabul Karachi Kyoto Lagos Leeds Lima Lisbon
Liverpool London Lyon Madrid Manchester Manila Marseille Melbourne Memphis Miami Milan Montreal Moscow Mumbai Munich
Nairobi Naples Nashville Oakland Orlando Osaka Oslo Ottawa Oxford Paris Perth Philadelphia Phoenix Pittsburgh Portland
Prague Quebec Quito Riga Riyadh Rome Rotterdam Sacramento Santiago Seattle Seoul Shanghai Singapore Sofia Stockholm
Stuttgart Sydney Taipei Tampa Tehran Tokyo Toronto Toulouse Tucson Tunis Turin Utrecht Valencia Vancouver Venice Verona
Vienna Warsaw Washington Wellington Winnipeg York Zagreb Zurich
"""
MOST_FACTS = len(_CITIES.split()) // 2  # each comes with a distractor
STATEMENT = "The secret code of {} is "
# Small models copy better than they answer: at 4,096 tokens granite-4.0-350m finds 37 of 40 facts when asked like this,
# and 30 when asked "What is the secret code of ...?"
QUESTION = "Find the sentence about {} in the text above, and repeat it exactly."


@dataclass(frozen=True)
class Question:
    """Token ids that follow the document, in this order."""

    prompt: list[int]  # the question, and the end of the user's turn
    lead: list[int]  # the answer's first words. They are given, so that decode steps must fetch all of the code.
    code: list[int]

    def __len__(self) -> int:
        return len(self.prompt) + len(self.lead) + len(self.code)


@dataclass(frozen=True)
class Fact:
    city: str
    code: int

    def note(self, turn: ChatTurn) -> list[int]:
        """The paragraph that states it."""
        return turn.encode(f"\n\n{STATEMENT.format(self.city)}{self.code}.\n\n")

    def question(self, turn: ChatTurn) -> Question:
        prompt = f"\n\n{QUESTION.format(self.city)}" + (turn.tail or "\n")
        lead = prompt + STATEMENT.format(self.city)
        # Encoded as one text, since many tokenizers join a space to what follows it.
        ids = turn.encode(f"{lead}{self.code}")
        lead_start, code_start = (_shared_tokens(ids, turn.encode(part)) for part in (prompt, lead))
        if not 0 < lead_start < code_start < len(ids):
            raise ValueError(f"the model's tokenizer cannot spell {STATEMENT.format(self.city)}{self.code}")
        return Question(ids[:lead_start], ids[lead_start:code_start], ids[code_start:])


def own_question(turn: ChatTurn, question: str, answer: str) -> Question:
    """The prompt's last token leads the answer, so that decode steps must fetch all of it."""
    prompt = f"\n\n{question}" + (turn.tail or "\n")
    ids = turn.encode(prompt + answer)
    if not 1 < (start := _shared_tokens(ids, turn.encode(prompt))) < len(ids):
        raise ValueError(f"the model's tokenizer cannot spell the answer {answer!r}")
    return Question(ids[: start - 1], ids[start - 1 : start], ids[start:])


def _shared_tokens(ids: list[int], start: list[int]) -> int:
    return next((index for index, (a, b) in enumerate(zip(ids, start, strict=False)) if a != b), len(start))


def draw_facts(seed: int) -> list[Fact]:
    """`2 * MOST_FACTS` facts. No two codes begin with the same three digits, so no fact gives another away."""
    rng, cities = random.Random(seed), _CITIES.split()
    rng.shuffle(cities)
    starts = rng.sample(range(100, 1000), len(cities))
    return [Fact(city, 1000 * start + rng.randrange(1000)) for city, start in zip(cities, starts, strict=True)]
