"""The plain records that Python fills in and compiled code reads. Buffers are given by address."""

from typing import NamedTuple

import numpy as np

from baton.kernels.lora import ROW_SETS

# Weights are padded to whole strips of four panels, and so are the rows of every activation buffer.
STRIP = 64
QUERY_TILE = 64  # the most tokens in one task of attention; it affects only speed
LORA_ROWS = 24  # likewise in one of an adapter


def _record(*integers: str, floats: tuple[str, ...] = ()) -> np.dtype:
    return np.dtype([(name, np.int64) for name in integers] + [(name, np.float64) for name in floats])


class KernelTask(NamedTuple):
    """One thread's next piece of an operation. A task kernel takes (its own record, the batch, this, its data)."""

    number: int
    previous: int  # the task of this operation that the thread ran last, or -1
    items: int  # the rows or query tiles that all the operation's tasks cover
    scratch: int  # the address of the thread's working memory


# One operation of a recorded forward pass, as the replay loop sees it.
OPERATION = _record(
    "code",  # an index into the pass's kernels
    "arguments",  # the kernel's own record
    "data",  # the weights, or the layer's part of KV block 0
    "count_field",  # with the next three, a `TaskGrid`
    "per_task",
    "columns",
    "items_each",
    "panel_bytes",  # of a matrix that is worth fetching ahead, or 0
    "next_product",  # the index of the next operation that has such a matrix, or -1
)

# One batch. All but the counts are addresses of int64 arrays.
BATCH = _record(
    "rows",
    "tokens",  # [rows]
    "virtual_rows",  # [rows]: the address of a token's own embedding, or 0
    "foreign_ranks",  # [rows]: the rank that has the row's KV, or -1 for this one
    "rank_places",  # [rows]: the row's place among those of that rank
    "own_rows",  # of the spans that are not foreign
    "positions",  # [own_rows]
    "long_contexts",  # [own_rows]: 1 where the sequence takes LongRoPE's long factors
    "has_axis_positions",
    "axis_positions",  # [own_rows, AXES]
    "sources",  # [own_rows]
    "table_starts",  # [own_rows]: where the row's block table begins in `tables`
    "tables",
    "logit_rows",
    "logit_row_indices",  # [logit_rows]
    "query_tiles",
    "query_tile_starts",  # [query_tiles + 1]: the own rows at which attention's tasks begin
    "states",
    "state_records",  # [states, STATE_FIELDS]
    # For each set of rows, the results of `blocks_by_slot`: a count of blocks, the blocks, and their places.
    *(f"{name}_{part}" for name in ROW_SETS for part in ("lora", "lora_blocks", "lora_places")),
    "counts",  # the record itself, which is followed by the counts of `ProgramRecorder.new_count`
)

# One token to draw, and its result.
DRAW = _record(
    "logits",
    "processed",  # the logits to draw from
    "lists_candidates",
    "allowed",  # 0 where every token is
    "top_k",
    "noise_key",
    "logprobs",  # -1 for none; afterwards, how many were listed
    "token",  # -1 to draw one; afterwards, -1 where none could be drawn
    floats=("temperature", "top_p", "min_p", "logprob"),
)
