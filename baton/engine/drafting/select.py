"""Opens the drafter that the settings ask for."""

from baton.engine.drafting.draft_model import ModelDrafter
from baton.engine.drafting.eagle import EagleDrafter
from baton.engine.drafting.interface import Drafter, SampleFunction
from baton.engine.drafting.ngram import NGramDrafter
from baton.runner.model_runner import ModelRunner
from baton.runner.settings import EngineSettings


def open_drafter(settings: EngineSettings, target: ModelRunner, sample: SampleFunction, num_tokens: int) -> Drafter:
    assert settings.speculation
    match settings.speculation.drafter:
        case "NGram":
            return NGramDrafter(settings.speculation.max_ngram_tokens)
        case "DraftTarget":
            return ModelDrafter(settings, target, sample, num_tokens)
        case "Eagle3":
            return EagleDrafter(settings, target, sample)
