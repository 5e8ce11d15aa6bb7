"""An engine's settings, with every default already resolved."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineSettings:
    model_folder: str
    dtype: str
    kv_dtype: str
    tokens_per_block: int
    num_blocks: int
    max_seq_len: int
    max_batch_size: int
    max_num_tokens: int

    @property
    def longest_request(self) -> int:
        """In tokens, prompt and output together."""
        return min(self.max_seq_len, self.num_blocks * self.tokens_per_block)
