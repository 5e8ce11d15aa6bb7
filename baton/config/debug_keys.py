"""The `debug_config` section: which tensors a worker dumps, and whether it times its layers."""

from fnmatch import filter as matching
from typing import Annotated

from pydantic import Field, model_validator

from baton.config.sections import AS_LIST, Count, Section, Text
from baton.errors import SetupError, did_you_mean
from baton.files import expand_home
from baton.models.config import ModelConfig
from baton.runner.settings import DebugSettings

MAX_LISTED = 1024
_DUMPED_ITERATIONS = 4


class DebugConfig(Section):
    no_effect = ("debug_input_tensors", "debug_output_tensors")
    output_dir: Text = "baton-debug"
    debug_tensor_names: Annotated[list[Text], AS_LIST] = Field(default=[], max_length=MAX_LISTED)
    iterations: Annotated[list[Annotated[Count, Field(ge=0)]] | None, AS_LIST] = Field(
        default=None, min_length=1, max_length=MAX_LISTED
    )
    debug_tensors_max_iterations: Count | None = Field(default=None, ge=1, le=MAX_LISTED)
    profile_layers: bool = False

    @model_validator(mode="after")
    def _one_choice_of_iterations(self) -> "DebugConfig":
        if self.iterations and self.debug_tensors_max_iterations:
            raise ValueError("give iterations or debug_tensors_max_iterations, not both")
        return self

    def settings(self, worker: str, model: ModelConfig) -> DebugSettings | None:
        """The runner's debug settings, or None if the section asks for nothing."""
        names, patterns = model.tensor_names, tuple(each.strip().lower() for each in self.debug_tensor_names)
        for pattern in patterns:
            if not matching(names, pattern):
                some = ", ".join([*names[:5], "...", names[-1]])
                hint = did_you_mean(pattern, names)
                raise SetupError(f"debug_tensor_names: {pattern[:100]!r} matches none of {some}{hint}")
        if not (patterns or self.profile_layers):
            return None
        chosen = tuple(self.iterations) if self.iterations else None
        dumped = chosen or tuple(range(self.debug_tensors_max_iterations or _DUMPED_ITERATIONS))
        folder = expand_home(self.output_dir).absolute() / worker
        return DebugSettings(str(folder), patterns, dumped, self.profile_layers, chosen)
