"""Loads the drafter that the settings name."""

from pathlib import Path

from baton.engine.drafting.draft_model import ModelDrafter
from baton.engine.drafting.head import HeadDrafter
from baton.engine.drafting.interface import Drafter, SampleFunction
from baton.engine.drafting.ngram import NGramDrafter
from baton.kernels.interface import Matrix
from baton.models.decoder import Decoder
from baton.models.heads.config import read_eagle_config, read_mtp_config
from baton.models.heads.eagle import EagleHead, HeadWeights
from baton.models.heads.mtp import MtpHead
from baton.models.layers.rotary import shared_rotaries
from baton.models.weights.loader import Loader
from baton.runner.model_runner import ModelRunner, open_checkpoint
from baton.runner.settings import EngineSettings


def open_drafter(settings: EngineSettings, target: ModelRunner, sample: SampleFunction, num_tokens: int) -> Drafter:
    assert settings.speculation
    match settings.speculation.drafter:
        case "NGram":
            return NGramDrafter(settings.speculation.max_ngram_tokens)
        case "DraftTarget":
            return ModelDrafter(settings, target, sample, num_tokens)
        case "Eagle3":
            head = _eagle(settings, target, Path(settings.speculation.model_folder))
            return HeadDrafter(settings, target, sample, num_tokens, head)
        case "MTP":
            return HeadDrafter(settings, target, sample, num_tokens, _mtp(settings, target))


def _eagle(settings: EngineSettings, target: ModelRunner, folder: Path) -> EagleHead:
    config = read_eagle_config(folder, target.config)
    weights = HeadWeights(folder, config, settings.dtype, settings.quantization)
    if "embed_tokens.weight" in weights.tensors:
        shape = target.config.vocab_size, target.config.hidden_size
        embedding = target.kernels.pack(weights.read_matrix("embed_tokens", *shape, is_table=True))
    else:
        embedding = _embedding(settings, target)
    return EagleHead(config, weights, target.kernels, embedding, settings.longest_request(target.layout))


def _mtp(settings: EngineSettings, target: ModelRunner) -> MtpHead:
    model, embedding = target.model, _embedding(settings, target)
    assert isinstance(model, Decoder)
    if len(target.part.vocabulary) == target.config.vocab_size:
        lm_head = model.head
    else:
        lm_head = embedding if target.config.tied_embeddings else model.load_head(_whole_loader(settings, target))
    # A loader of its own: what it reads makes the head's identity, which must not depend on the layout.
    return MtpHead(read_mtp_config(target.config), _whole_loader(settings, target), embedding, lm_head)


def _embedding(settings: EngineSettings, target: ModelRunner) -> Matrix:
    """Returns the target's embedding, which is read again if this rank lacks any of it."""
    config, model = target.config, target.model
    if model.embedding is not None and len(target.part.hidden) == config.hidden_size:
        return model.embedding
    return _whole_loader(settings, target).embedding(model.embedding_name, config.vocab_size, config.hidden_size)


def _whole_loader(settings: EngineSettings, target: ModelRunner) -> Loader:
    rotaries = shared_rotaries(target.kernels, settings.longest_request(target.layout))
    return Loader(open_checkpoint(settings, target.config), target.kernels, target.config.whole_shard, rotaries)
