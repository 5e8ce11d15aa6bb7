"""Images in one engine: the same bits however they are sliced, batched, divided or cached, and no work done twice."""

import functools
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from baton import LLM, SamplingParams
from baton.engine.chunk_budget import Pacing
from baton.engine.engine import Engine
from baton.engine.step_times import StepTimes
from baton.offline import local_model
from baton.protocol.request import ImageCrop, Request, Sampling, Targets, Terms, Token
from baton.protocol.step_costs import StepCosts
from tests.support.drafters import DEEP, random_head
from tests.support.fake_images import fake_vision, pixels_of
from tests.support.fake_model import BLOCK, FakeModel
from tests.support.families import rewrite
from tests.support.in_process import engine_settings, load_executor
from tests.support.prediction import write_predicting
from tests.support.tiny_model import CONFIG, noise
from tests.support.vision_models import TOWERS, picture, question, saved, write_vision_model

ONE, OTHER = picture(70, 50), picture(70, 50, seed=1)
GREEDY = {"max_tokens": 12, "temperature": 0, "logprobs": 2, "ignore_eos": True}
CASES = [
    ([question(ONE, "What is this?")], GREEDY),
    ([question(OTHER, "What is this?")], GREEDY),
    ([question(ONE, "And what else?")], {"max_tokens": 12, "seed": 3, "n": 2, "logprobs": 0}),
    ([question("Compare", ONE, picture(20, 80, 2), ONE, "please")], GREEDY | {"repetition_penalty": 1.3}),
    ([question(OTHER, "As JSON")], {"max_tokens": 12, "seed": 4, "guided_regex": "[a-f]{5,9}", "logprobs": 0}),
    ([question(ONE, "Score it")], GREEDY | {"prompt_logprobs": 0}),
    ([question(ONE, "With a table")], GREEDY | {"prompt_embedding_table": noise(5, CONFIG["hidden_size"])}),
    ([question(OTHER, "In beams")], {"max_tokens": 6, "use_beam_search": True, "best_of": 3}),
    ([question("No picture at all")], GREEDY),
]
PLAIN = {"num_threads": 1, "kv_cache_config": {"enable_block_reuse": False}, "encoder_cache_size": 0}
VARIANTS = {
    "defaults": {},
    "small steps": {"max_num_tokens": 40, "max_batch_size": 9, "kv_cache_config": {"tokens_per_block": 16}},
    "drafts": {"speculative_config": {"decoding_type": "NGram", "max_draft_len": 3, "adaptive_draft_len": False}},
    "tensor parallel": pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
    "attention DP": pytest.param({"tensor_parallel_size": 2, "enable_attention_dp": True}, marks=pytest.mark.slow),
    "pipeline": pytest.param({"pipeline_parallel_size": 2, "max_num_tokens": 200}, marks=pytest.mark.slow),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda name, seed=0: write_vision_model(tmp_path_factory.mktemp(name), name, seed))


def answers(llm, cases):
    results = llm.generate([chat for chat, _ in cases], [SamplingParams(**keys) for _, keys in cases])
    assert not any(result.error for result in results), [result.error for result in results]
    return [(result.outputs, result.prompt_logprobs) for result in results]


@functools.cache
def plain_answers(folder):
    with LLM(folder, max_seq_len=1024, max_num_tokens=100_000, **PLAIN) as llm:
        return [answers(llm, [case])[0] for case in CASES]


@pytest.mark.parametrize("keys", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize("name", TOWERS)
def test_the_bits_are_one_plain_workers(folders, name, keys):
    expected = plain_answers(folders(name))
    assert expected[0] != expected[1], "the picture makes no difference"
    with LLM(folders(name), max_seq_len=1024, **keys) as llm:
        assert answers(llm, CASES) == expected
        assert answers(llm, CASES[::-1]) == expected[::-1]


def with_prediction_layer(folder, tmp_path):
    layer = load_file(write_predicting(tmp_path / "predicting", "qwen3_5") / "model.safetensors")
    text = json.loads((folder / "config.json").read_text())["text_config"] | {"mtp_num_hidden_layers": 1}
    return rewrite(folder, lambda own: own | {key: layer[key] for key in layer if "mtp" in key}, text_config=text)


@pytest.mark.parametrize(("name", "kind"), [("gemma3", "DraftTarget"), ("idefics3", "Eagle3"), ("qwen3_5", "MTP")])
def test_a_drafter_changes_no_bit(folders, tmp_path, name, kind):
    folder, drafter = write_vision_model(tmp_path / "model", name, **DEEP if kind == "Eagle3" else {}), None
    if kind == "MTP":
        with_prediction_layer(folder, tmp_path)
    else:
        drafter = str(random_head().save(tmp_path / "head") if kind == "Eagle3" else folder)
    drafts = {"decoding_type": kind, "speculative_model": drafter, "adaptive_draft_len": False}
    with LLM(folder, max_seq_len=1024, max_num_tokens=64, max_batch_size=9, speculative_config=drafts) as llm:
        assert answers(llm, CASES) == answers(llm, CASES) == plain_answers(folder)
        assert llm._opened().driver.engine.draft_tokens


def test_preemption_changes_no_bit_with_quantized_weights_and_kv(folders):
    cases = [([question(picture(seed=seed), "Well?")], GREEDY | {"max_tokens": 150}) for seed in range(3)]
    keys, pool = {"max_seq_len": 256, "quantization": "q8_0"}, {"dtype": "int8", "enable_block_reuse": False}
    with LLM(folders("gemma3"), kv_cache_config=pool, **keys) as llm:
        expected = answers(llm, cases)
    with LLM(folders("gemma3"), kv_cache_config=pool | {"max_tokens": 256}, encoder_cache_size=0, **keys) as llm:
        assert answers(llm, cases) == expected
        assert llm._opened().driver.engine.images.encoded > len(cases), "no request was recomputed"


def test_a_crop_may_have_more_tokens_than_an_encoder_workers_pool(folders):
    def embeddings(blocks):
        runner = load_executor(folders("qwen3_5"), num_blocks=blocks, max_seq_len=1024, max_batch_size=1).runner
        work, pixels = range(90 * runner.vision.stages), picture(80, 72).tobytes()
        return runner.image_encoder.run(runner.tower_of(0), ImageCrop("a", 0, 9, 10, 1), pixels, work)

    assert embeddings(2) == embeddings(400) != b""


@pytest.mark.parametrize("name", TOWERS)
def test_a_second_question_encodes_nothing_and_another_picture_shares_only_text(folders, name):
    with LLM(folders(name), max_seq_len=1024, kv_cache_config={"tokens_per_block": 16}) as llm:
        local, preamble = llm._opened(), "Have a good, long look at the picture below."
        images = local.driver.engine.images
        crops = local._begin([question(preamble, ONE)], SamplingParams(), 1, None).request.images

        def cached(image, text, **keys):
            return llm.generate([question(preamble, image, text)], SamplingParams(**keys))[0].cached_tokens

        assert cached(ONE, "A first and rather long question, which fills a few blocks.") == 0
        assert images.encoded == len(crops)
        assert cached(saved(ONE, "WEBP", lossless=True), "Second?") >= crops[-1].end // 16 * 16
        assert images.encoded == len(crops)
        assert cached(OTHER, "Second?") <= crops[0].start
        assert images.encoded == 2 * len(crops)
        assert cached(ONE, "Second?", cache_salt="another tenant") == 0
        assert images.encoded == 3 * len(crops)


def test_new_weights_encode_again(folders):
    with LLM(folders("gemma3"), max_seq_len=1024) as llm:
        answers(llm, CASES[:1])
        llm.update_weights(folders("gemma3", 1))
        assert (
            answers(llm, CASES[:1]) == plain_answers(folders("gemma3", 1))[:1] != plain_answers(folders("gemma3"))[:1]
        )


def test_new_weights_need_no_image_processor(folders, tmp_path):
    (write_vision_model(tmp_path, "gemma3", 1) / "preprocessor_config.json").unlink()
    with LLM(folders("gemma3"), max_seq_len=1024) as llm:
        llm.update_weights(tmp_path)
        assert answers(llm, CASES[:1]) == plain_answers(folders("gemma3", 1))[:1]


def test_a_long_list_holds_few_pixels_at_once(folders, monkeypatch):
    monkeypatch.setattr(local_model, "_MOST_PIXEL_BYTES", 3 * 48 * 48 * 3)
    with LLM(folders("gemma3"), max_seq_len=1024) as llm:
        driver, open_counts = llm._opened().driver, []
        submit = driver.submit
        monkeypatch.setattr(driver, "submit", lambda new: (open_counts.append(len(driver._requests)), submit(new)))
        results = llm.generate([[question(picture(seed=seed))] for seed in range(20)], SamplingParams(**GREEDY))
    assert not any(result.error for result in results) and max(open_counts) <= 3


def test_an_adapter_of_the_tower_takes_no_images_unless_its_terms_are_zero(folders, tmp_path):
    with LLM(folders("idefics3"), max_seq_len=1024, enable_lora=True) as llm:
        for name, trained in {"text": "text_model", "all": "lora_B"}.items():
            model = AutoModelForImageTextToText.from_pretrained(folders("idefics3"))
            adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
            with torch.no_grad():
                for key, tensor in adapted.named_parameters():
                    tensor += noise(*tensor.shape) * ("lora_B" in key and trained in key)
            adapted.save_pretrained(tmp_path / name)
            llm.load_lora(name, tmp_path / name)
        chat, text = CASES[0][0], CASES[-1][0]
        assert answers(llm, [(chat, GREEDY | {"lora": "text"})]) != answers(llm, [(chat, GREEDY)])
        with_image, without = llm.generate([chat, text], SamplingParams(lora="all"))
    assert "changes the vision tower" in with_image.error and not without.error


@pytest.mark.parametrize("has_targets", [False, True])
def test_a_stream_gets_a_token_in_every_step_and_no_step_passes_its_budget(has_targets):
    costs = StepCosts([(1, 0.001), (9, 0.009)], [(1, 0.001), (9, 0.009)], 0, 0)  # a millisecond a token
    model, terms = FakeModel(vision=fake_vision(False)), Terms(Targets(10, 0.01) if has_targets else None)
    settings = engine_settings(tokens_per_block=BLOCK, max_num_tokens=20, max_batch_size=4)
    engine = Engine(settings, model, None, Pacing(StepTimes(costs)) if has_targets else None)
    asking = Request("image", [1] * 12, Sampling(1), images=(ImageCrop("a2", 2, 2, 3, 90),))
    engine.images.on_missing = lambda state: engine.images.give_pixels(state, pixels_of(asking)["a2"])
    stream, slices = engine.add(Request("stream", [2], Sampling(100, ignore_eos=True), cache_salt="x"), terms=terms), []
    model._draw = lambda req_state, sequence: Token(
        req_state.request.id, 0, 3, "length" if req_state.request is asking else None
    )
    engine.add(asking, terms=terms)
    while "image" in engine.req_states:
        engine.admit(0)
        chunks = model.note(engine.plan())
        assert chunks[0].req_state is stream and chunks[0].is_decode
        slices += [chunk.encoding.cost for chunk in chunks if chunk.encoding]
        engine.apply(chunks, model.run())
    assert sum(slices) == 90 and max(slices) == (5 if has_targets else 15)
