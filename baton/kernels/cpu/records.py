"""The plain records that Python fills in and compiled code reads. Buffers are given by address."""

import numpy as np

EMBED, RMS_NORM, LAYER_NORM, NORM_HEADS, LINEAR, ROPE_AND_STORE, ATTEND, KEEP_LOGIT_ROWS = range(8)
NO_ACTIVATION, GELU, TANH_GELU, RELU, TANH, SWIGLU, GEGLU = range(7)  # the last two have a gate
SEES_EARLIER, SEES_TARGET, SEES_SOURCE = range(3)

# Weights are padded to whole strips of four panels, and so are the rows of every activation buffer.
STRIP = 64


def _record(*integers: str, floats: tuple[str, ...] = ()) -> np.dtype:
    return np.dtype([(name, np.int64) for name in integers] + [(name, np.float64) for name in floats])


# One operation of a recorded forward pass. Widths and strides count elements.
OPERATION = _record(
    "code",
    "on_logit_rows",  # 1 once only the rows that need logits are left
    "source",
    "source_width",
    "source_stride",
    "target",
    "target_width",
    "target_stride",
    "residual",  # 0 for none; laid out like the target
    "weights",  # a packed matrix, or a norm's gain
    "bias",  # of a product or a norm; attention's is [heads, 2 * (reach + KEY_TILE)], or 0
    "reach",
    "activation",
    "sees",
    "strips",
    "steps",  # of one panel
    "step_depths",
    "part_depths",  # the inputs are staged and multiplied in parts of this length
    "panel_bytes",
    "widen_from_rows",  # from this many rows up, a panel is converted to fp32 once instead of in every tile
    "block_rows",  # most rows that one task multiplies
    "next_product",  # the index of the next operation that has a matrix, or -1
    "cos",
    "sin",
    "cache",  # this layer's part of block 0
    "block_stride",
    "tokens_per_block",
    "block_shift",  # its logarithm: decode would spend much of its attention dividing
    "groups",
    "group",
    "window",  # beyond any position, for a full layer
    "first_position",
    "kv_heads",
    "normed_heads",
    "head_dim",
    floats=("scale",),  # a norm's epsilon, or the factor on embeddings or on attention's scores
)

# One batch. All but the counts are addresses of int64 arrays.
BATCH = _record(
    "rows",
    "tokens",  # [rows]
    "virtual_rows",  # [rows]: the address of a token's own embedding, or 0
    "positions",  # [rows]
    "sources",  # [rows]
    "table_starts",  # [rows]: where the row's block table begins in `tables`
    "tables",
    "logit_rows",
    "logit_row_indices",  # [logit_rows]
    "query_tiles",
    "query_tile_starts",  # [query_tiles + 1]: the rows at which attention's tasks begin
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
