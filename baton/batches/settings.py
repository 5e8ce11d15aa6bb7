from dataclasses import dataclass


@dataclass(frozen=True)
class BatchSettings:
    """Where a port keeps its files and jobs. The defaults here are those of the YAML keys."""

    folder: str = ""
    refusal: str | None = None  # why the routes are off, if they are
    is_folder_given: bool = False
    max_bytes: int = 16 << 30
    keep_days: float = 30.0
