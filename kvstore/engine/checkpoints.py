"""Where checkpoints are taken, and which of them a row keeps."""

from kvstore.blocks.sequences import ROLLBACK_TOKENS
from kvstore.engine.pools import Pools
from kvstore.engine.rows import Row
from kvstore.retrieval.prefill import TILE_TOKENS
from kvstore.retrieval.settings import QUESTION_TOKENS, Sparse, reads_sparsely, uses_importance

SPACING_TOKENS = 1024  # the most that is read again where a text first branches from another
# Where only exact copies need them. A checkpoint's take as many bytes as about 1,400 tokens of `rot4`.
COPIES_SPACING_TOKENS = 4096
# Before a prompt's end: nothing, its last token, what a chat template adds to open the answer, and its question.
# Each but the first costs a recurrent model one more pass.
BEFORE_END_TOKENS = (0, 1, 8, QUESTION_TOKENS)
MOST_CHECKPOINTS = 16  # of a row
MOST_BYTES = 256 << 20  # of a cache's checkpoints, beyond each row's `FEWEST_CHECKPOINTS`
FEWEST_CHECKPOINTS = 2
BRANCH_WEIGHT = 16  # how much likelier a text is to branch where one has branched before


def unit_of(sparse: Sparse | None) -> int:
    """Reading goes on from multiples of this. Sparse prefill reads a part of a tile differently from the whole."""
    return TILE_TOKENS if reads_sparsely(sparse) else 1


def reusable_tokens(sparse: Sparse | None, prompt_tokens: int) -> int:
    """How much of a prompt may come from another's keys: its end gives the logits, and may be read in its own way."""
    own = QUESTION_TOKENS if uses_importance(sparse) or reads_sparsely(sparse) else 1
    return max(prompt_tokens - own, 0) // unit_of(sparse) * unit_of(sparse)


def checkpoints_due(pools: Pools, sparse: Sparse | None, prompt_tokens: int, branch: int) -> dict[int, bool]:
    """The lengths at which reading a prompt takes a checkpoint, each with whether another text branches there."""
    if not pools.needs_checkpoints or not all(kind.spec.rule for kind in pools.kinds):
        return {}
    before_end = BEFORE_END_TOKENS if pools.states else (0,)  # windows and exact copies roll back a little
    lengths = [prompt_tokens - before for before in before_end if before < QUESTION_TOKENS or unit_of(sparse) == 1]
    if (reusable := reusable_tokens(sparse, prompt_tokens)) < prompt_tokens - 1:
        lengths.append(reusable)
    # A stream is to take constant memory, and Mamba 1 reads all but a first pass token by token.
    if not (pools.options.streaming or pools.layout.scan_restarts):
        only_copies = not (pools.states or any(kind.cache.window for kind in pools.kinds))
        spacing = COPIES_SPACING_TOKENS if only_copies else SPACING_TOKENS
        lengths += range(spacing, prompt_tokens, spacing)
    due = dict.fromkeys(lengths, False) | {branch - branch % unit_of(sparse): True}
    return {length: branches for length, branches in due.items() if length > 0}


def take_due(row: Row, rows: int = 1) -> None:
    """Take the checkpoints that one of a cache's `rows` has reached. Recurrent states are known only for its end."""
    end, is_recurrent = len(row.ids), bool(row.store.pools.states)
    for slot, branches in row.due.items():
        # Padding between tokens changes the states, and a checkpoint knows only of tokens.
        if slot > end or (is_recurrent and row.left_padding + row.length < end):
            continue
        if (length := row.tokens_in(slot := end if is_recurrent else slot)) >= max(row.earliest(), 1):
            checkpoint = next((each for each in row.checkpoints if each.length == length), None) or row.checkpoint(slot)
            checkpoint.is_branch |= branches
            row.checkpoints = _thinned({*row.checkpoints, checkpoint}, MOST_BYTES // rows)
    row.due = {slot: branches for slot, branches in row.due.items() if slot > end}


def checkpoint_bytes(rows: list[Row]) -> int:
    """What the rows' checkpoints hold, and the rows themselves do not."""

    def held(texts: list[Row]) -> set[tuple[object, int, int]]:
        parts = [part for text in texts for part in text.parts()]
        return {(owner.pool, block, owner.pool.block_bytes) for owner, table in parts for block in table.blocks}

    if not (checkpoints := list({each for row in rows for each in row.checkpoints})):
        return 0
    states = rows[0].store.pools.states
    return sum(size for _, _, size in held(checkpoints) - held(rows)) + len(checkpoints) * (
        states.slot_bytes if states else 0
    )


def worth_saving(row: Row, prompt_tokens: int) -> list[Row]:
    """Those where a text has branched or the prompt ends, unless the row itself goes back so far."""
    reach = row.length - (0 if row.store.pools.states else ROLLBACK_TOKENS)
    late = prompt_tokens - QUESTION_TOKENS - TILE_TOKENS
    return [each for each in row.checkpoints if each.length < reach and (each.is_branch or each.length >= late)]


def _thinned(checkpoints: set[Row], most_bytes: int) -> tuple[Row, ...]:
    """Drop those that save the fewest tokens for their distance from the end, since texts mostly branch late."""
    kept = sorted(checkpoints, key=lambda each: each.length)

    def worth(index: int) -> float:
        own, before = kept[index], kept[index - 1].length if index else 0
        return (own.length - before) * (BRANCH_WEIGHT if own.is_branch else 1) / (kept[-1].length - own.length + 1)

    while len(kept) > FEWEST_CHECKPOINTS and (
        len(kept) > MOST_CHECKPOINTS or sum(each.size_bytes(only_windows=True) for each in kept) > most_bytes
    ):
        del kept[min(range(len(kept)), key=worth)]
    return tuple(kept)
