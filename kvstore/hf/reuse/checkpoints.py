"""Where checkpoints are taken, and which of them a row keeps."""

from collections.abc import Iterable

from kvstore.blocks.sequences import ROLLBACK_TOKENS
from kvstore.hf.model.layout import Patch
from kvstore.hf.storage.states import States, row_of
from kvstore.hf.storage.store import Checkpoint, Pools, Row, parts_of
from kvstore.retrieval.prefill import TILE_TOKENS
from kvstore.retrieval.settings import QUESTION_TOKENS, Sparse, reads_sparsely, uses_importance

SPACING_TOKENS = 1024  # the most that is read again where a text first parts from another
# Where only exact copies need them. A checkpoint's take as many bytes as about 1,400 tokens of `rot4`.
COPIES_SPACING_TOKENS = 4096
# Before a prompt's end: nothing, its last token, what a chat template adds to open the answer, and its question.
# Each but the first costs a recurrent model one more pass.
BEFORE_END_TOKENS = (0, 1, 8, QUESTION_TOKENS)
MOST_CHECKPOINTS = 16  # of a row
MOST_BYTES = 256 << 20  # of a cache's checkpoints, beyond each row's `FEWEST_CHECKPOINTS`
FEWEST_CHECKPOINTS = 2
PARTING_WEIGHT = 16  # how much likelier a text is to part where one has parted before


def unit_of(sparse: Sparse | None) -> int:
    """Reading goes on from multiples of this. Sparse prefill reads a part of a tile differently from the whole."""
    return TILE_TOKENS if reads_sparsely(sparse) else 1


def reusable_tokens(sparse: Sparse | None, prompt_tokens: int) -> int:
    """How much of a prompt may come from another's keys: its end gives the logits, and may be read in its own way."""
    own = QUESTION_TOKENS if uses_importance(sparse) or reads_sparsely(sparse) else 1
    return max(prompt_tokens - own, 0) // unit_of(sparse) * unit_of(sparse)


def marks_for(patch: Patch, pools: Pools, prompt_tokens: int, parting: int) -> dict[int, bool]:
    """The lengths at which reading a prompt takes a checkpoint, each with whether another text parts from it there."""
    if not pools.forgets or patch.model.config.is_encoder_decoder:
        return {}
    sparse = patch.options.sparse
    # Windows and exact copies roll back a little by themselves.
    before_end = BEFORE_END_TOKENS if pools.layout.recurrent_devices else (0,)
    lengths = [prompt_tokens - before for before in before_end if before < QUESTION_TOKENS or unit_of(sparse) == 1]
    if (reusable := reusable_tokens(sparse, prompt_tokens)) < prompt_tokens - 1:
        lengths.append(reusable)
    # A stream is to take constant memory, and Mamba 1 reads all but a first pass token by token.
    if not (patch.options.streaming or pools.layout.scan_forgets):
        only_copies = not (pools.layout.recurrent_devices or any(group.cache.window for group in pools.groups))
        spacing = COPIES_SPACING_TOKENS if only_copies else SPACING_TOKENS
        lengths += range(spacing, prompt_tokens, spacing)
    marks = dict.fromkeys(lengths, False) | {parting - parting % unit_of(sparse): True}
    return {length: parts for length, parts in marks.items() if length > 0}


def take_checkpoints(rows: list[Row], states: States, marks: Iterable[tuple[int, bool]]) -> None:
    """Checkpoint the rows at the marks that they have just passed, each given as the slots read since.

    Recurrent `states` are known only for the rows' end, so the checkpoint is then taken there.
    """
    for behind, parts in marks:
        for number, row in enumerate(rows):
            length = row.length if states else row.tokens_in(len(row.ids) - behind)
            # Padding between tokens changes the states, and a checkpoint knows only of tokens.
            if length < max(row.earliest(), 1) or (states and row.left_padding + row.length < len(row.ids)):
                continue
            known = next((each for each in row.checkpoints if each.length == length), None)
            checkpoint = known or row.checkpoint(length, row_of(states, number))
            checkpoint.is_parting |= parts
            if not known:
                row.checkpoints = _thinned([*row.checkpoints, checkpoint], MOST_BYTES // len(rows))


def checkpoint_bytes(rows: list[Row]) -> int:
    """What the rows' checkpoints hold, and the rows themselves do not."""
    checkpoints = {each for row in rows for each in row.checkpoints}
    held = {(own.pool, block) for each in checkpoints for own, frozen in each.parts() for block in frozen.blocks}
    for row in rows if checkpoints else ():
        held -= {(own.pool, block) for own, sequence in parts_of(row.sequences()) for block in sequence.blocks}
    return sum(each.state_bytes for each in checkpoints) + sum(pool.block_bytes for pool, _ in held)


def worth_saving(row: Row, prompt_tokens: int) -> list[Checkpoint]:
    """Those where a text has parted or the prompt ends, unless the row itself goes back so far."""
    reach = row.length - (0 if row.store.pools.layout.recurrent_devices else ROLLBACK_TOKENS)
    late = prompt_tokens - QUESTION_TOKENS - TILE_TOKENS
    return [each for each in row.checkpoints if each.length < reach and (each.is_parting or each.length >= late)]


def _thinned(checkpoints: list[Checkpoint], most_bytes: int) -> tuple[Checkpoint, ...]:
    """Drop those that save the fewest tokens for their distance from the end, since texts mostly part late."""
    kept = sorted(checkpoints, key=lambda each: each.length)

    def worth(index: int) -> float:
        own, before = kept[index], kept[index - 1].length if index else 0
        return (own.length - before) * (PARTING_WEIGHT if own.is_parting else 1) / (kept[-1].length - own.length + 1)

    while len(kept) > FEWEST_CHECKPOINTS and (
        len(kept) > MOST_CHECKPOINTS or sum(each.own_bytes for each in kept) > most_bytes
    ):
        del kept[min(range(len(kept)), key=worth)]
    return tuple(kept)
