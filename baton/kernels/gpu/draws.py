"""The host's side of sampling: one upload, a few launches behind the forward pass, and the step's one wait."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from baton.kernels.gpu import sampling
from baton.kernels.gpu.device import Device, power_of_two
from baton.kernels.interface import Penalties, SampleResult, SampleSpec

_CHUNK = 4096
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_RECORD = np.dtype([("words", np.uint64, sampling.DRAW_FIELDS - 3), ("fractions", np.float64, 3)])
_WORD = 2**64


def sample(device: Device, logits: torch.Tensor, draws: Sequence[SampleSpec], num_tokens: int) -> list[SampleResult]:
    assert logits.dtype == torch.float32 and logits.stride(1) == 1 and num_tokens <= logits.shape[1]
    if not draws:
        return []
    results = device.download(start_sampling(device, logits, draws, num_tokens))
    drawn = []
    for draw, ids, logprobs in zip(
        draws, results[:, ::2].tolist(), results.view(np.float32)[:, 1::2].tolist(), strict=True
    ):
        if ids[0] < 0 or draw.logprobs is None:
            drawn.append(SampleResult(ids[0] if ids[0] >= 0 else None, None, []))
        else:
            top = zip(ids[1 : 1 + draw.logprobs], logprobs[1:], strict=False)
            drawn.append(SampleResult(ids[0], logprobs[0], [pair for pair in top if pair[0] >= 0]))
    return drawn


def start_sampling(device: Device, logits: torch.Tensor, draws: Sequence[SampleSpec], num_tokens: int) -> torch.Tensor:
    count, chunk = len(draws), min(_CHUNK, power_of_two(num_tokens, least=32))
    chunks = -(-num_tokens // chunk)
    shape = chunk, chunks, power_of_two(chunks)
    masks = device.upload(_describe(logits, draws, num_tokens))
    records = masks[: count * _RECORD.itemsize // 4].view(torch.int64)
    scores, arrivals = device.empty(2, count, chunks * chunk)
    bests = device.empty(count, chunks, dtype=torch.int64)
    width = 2 + 2 * min(num_tokens, max(draw.logprobs or 0 for draw in draws))
    results = device.empty(count, width, dtype=torch.int32)

    device.launch(
        sampling.apply_bitmask, (count, chunks), records, masks, scores, bests, num_tokens, *shape[:2], warps=8
    )
    if any(draw.temperature for draw in draws):
        device.launch(sampling.run_race, (count, chunks), records, scores, bests, arrivals, *shape, warps=16)
    device.launch(sampling.choose, (count,), records, scores, bests, arrivals, results, width, *shape, warps=16)
    if any(draw.logprobs is not None for draw in draws):
        sizes = logits.shape[1], num_tokens
        device.launch(sampling.write_logprobs, (count,), records, scores, results, width, *sizes, *shape, warps=16)
    return results


def _describe(logits: torch.Tensor, draws: Sequence[SampleSpec], num_tokens: int) -> np.ndarray:
    """Returns the draws' records and then their bitmasks, as int32 words."""
    mask_words, records = -(-num_tokens // 32), []
    masks: list[np.ndarray] = []
    first_mask, row_bytes = len(draws) * _RECORD.itemsize // 4, 4 * logits.stride(0)
    addresses = range(logits.data_ptr(), logits.data_ptr() + len(logits) * row_bytes, row_bytes)
    for draw in draws:
        mask = -1
        if draw.allowed is not None:
            assert len(draw.allowed) >= mask_words
            mask = first_mask + len(masks) * mask_words
            masks.append(draw.allowed[:mask_words])
        raw = addresses[draw.row]
        words = (
            raw,
            raw if draw.processed is None else draw.processed.data_ptr(),
            mask % _WORD,
            draw.noise_key,
            draw.top_k if 0 < draw.top_k < num_tokens else 0,
            _WORD - 1 if draw.given is None else draw.given,
            _WORD - 1 if draw.logprobs is None else min(draw.logprobs, num_tokens),
            draw.lists_candidates,
        )
        sharpness = min(1 / draw.temperature, _LARGEST_FLOAT) if draw.temperature else -1.0
        records.append((words, (sharpness, draw.top_p, draw.min_p)))
    return np.concatenate([np.array(records, _RECORD).view(np.int32), *masks], dtype=np.int32)


def penalize(device: Device, logits: torch.Tensor, by_row: Mapping[int, Penalties]) -> None:
    assert logits.is_contiguous()
    entries = np.concatenate([_entries(row, penalties) for row, penalties in by_row.items()], axis=1)
    count, chunk = entries.shape[1], 1024
    device.launch(
        sampling.penalize, (-(-count // chunk),), logits, device.upload(entries), count, logits.shape[1], chunk
    )


def _entries(row: int, penalties: Penalties) -> np.ndarray:
    """Returns a column for each penalized token. A penalty that does not apply gets an amount that changes no bit."""
    tokens = np.unique(np.concatenate([penalties.repeated, penalties.generated, penalties.biased]))
    entries = np.empty((6, len(tokens)), np.int32)
    entries[0], entries[1] = row, tokens
    amounts = entries[2:].view(np.float32)
    amounts[:] = np.array([[1.0], [0.0], [0.0], [-0.0]])
    amounts[0, tokens.searchsorted(penalties.repeated)] = penalties.repetition
    amounts[1, tokens.searchsorted(penalties.generated)] = penalties.frequencies
    amounts[2, tokens.searchsorted(penalties.generated)] = penalties.presence
    amounts[3, tokens.searchsorted(penalties.biased)] = penalties.biases
    return entries
