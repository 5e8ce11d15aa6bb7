"""Drafts change no answer, so a broken drafter shows only in what is accepted. These tests look at both."""

import json
from dataclasses import replace

import pytest

from baton import LLM, SamplingParams
from baton.engine.drafting.payoff import PassTimes, SpeedupEstimate
from baton.engine.processors import LogitsProcessor
from baton.errors import SetupError
from baton.protocol.request import PromptTable, Request, Sampling
from baton.runner.settings import SpeculationSettings
from tests.engine.test_invariance import by_choice, each_alone, family_requests
from tests.support.drafters import DEEP, DRAFTERS
from tests.support.in_process import run_engine
from tests.support.requests import PERSON, schema_spec
from tests.support.tiny_model import CONFIG, FAMILIES, noise, some_tokens, write_tiny_model

BACKENDS = ["llguidance", "xgrammar"]
# A weight-bound machine with four rows for free, and one where every row costs the same.
FOUR_FREE, NONE_FREE = PassTimes([1, 4, 8], [1.0, 1.0, 2.0]), PassTimes([1, 8], [1.0, 8.0])


def varied_requests():
    vocab = CONFIG["vocab_size"]
    table = PromptTable(3, noise(3, CONFIG["hidden_size"]).numpy().tobytes())
    kinds = [
        {},
        {"temperature": 2.0, "top_k": 30, "top_p": 0.9, "min_p": 0.01},
        {"temperature": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "logit_bias": ((7, 3.0),)},
        {"temperature": 3.0, "min_tokens": 20, "stop_token_ids": tuple(range(40))},
        {"temperature": 1.0, "n": 3, "generation_logits": True},
    ]
    requests = [
        Request(str(seed), some_tokens(20, seed) * 2, Sampling(60, seed=seed, logprobs=2, **kind))
        for seed, kind in enumerate(kinds)
    ]
    requests += [Request(f"{count} at most", [5], Sampling(count, 1.0)) for count in (1, 2, 3)]
    requests.append(Request("table", [vocab, 5, vocab + 2, vocab + 1], Sampling(30, 1.0), prompt_table=table))
    for backend in BACKENDS:
        for name, schema in {"person": PERSON, "short": {"enum": ["abcd"]}}.items():
            grammar = replace(schema_spec(schema), backend=backend)
            requests.append(Request(backend + name, [5, 6], Sampling(90, 1.0, logprobs=0), grammar))
    return requests


@pytest.fixture(scope="module")
def expected(deep):
    return each_alone(deep, varied_requests())


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("kind", DRAFTERS)
def test_answers_are_those_of_plain_decoding(deep, drafters, expected, kind, overlaps):
    speculation = SpeculationSettings(kind, 4, drafters[kind], adapts=False)
    found, engine = run_engine(
        deep, [varied_requests()], 2, speculation=speculation, overlaps=overlaps, max_seq_len=100
    )
    assert by_choice(found) == expected
    assert 0 < engine.accepted_draft_tokens < engine.draft_tokens and bool(engine.overlapped_steps) == overlaps


@pytest.mark.parametrize("kind", DRAFTERS)
@pytest.mark.parametrize("family", ["mistral", "gemma3"])
def test_with_windows_reuse_and_preemption(tmp_path, drafters, kind, family):
    model, requests = write_tiny_model(tmp_path, **{**FAMILIES[family], **DEEP}), family_requests()
    requests.append(Request("repeats", [5] * 30, Sampling(90, 1.0, logit_bias=((5, 8.0),))))
    settings = {"tokens_per_block": 16, "max_num_tokens": 24, "num_blocks": 22 if family == "mistral" else 22 * 7}
    speculation = SpeculationSettings(kind, 5, drafters[kind], adapts=False)
    found, engine = run_engine(model, [requests], speculation=speculation, overcommits=True, overlaps=True, **settings)
    assert by_choice(found) == each_alone(model, requests) and engine.accepted_draft_tokens


def test_a_model_that_drafts_for_itself_is_always_right(deep, expected):
    requests = [request for request in varied_requests() if not request.grammar]
    speculation = SpeculationSettings("DraftTarget", 5, str(deep), adapts=False)
    found, engine = run_engine(deep, [requests], speculation=speculation, max_num_tokens=64)
    assert by_choice(found) == {name: expected[name] for name in found}
    assert engine.accepted_draft_tokens == engine.draft_tokens > 0.75 * engine.tokens_generated


def test_a_draft_model_forgets_a_wrong_draft_though_steps_pass_without_it(deep):
    honest = {}

    def meddle(runner):
        guess = runner.speculator.drafter.guess

        def guess_in_turns(drafts):
            """Of every 11 tokens, one has a wrong draft, two have none, and the rest come in two steps."""
            (draft,) = drafts
            if (turn := draft.chunk.end % 11) in (1, 2):
                return [None]
            (made,) = guess(drafts)
            if turn == 0:
                return [replace(made, token=(made.token + 1) % 200)]
            honest[len(draft.extended.tokens)] = made.token
            return [made]

        runner.speculator.drafter.guess = guess_in_turns

    request = Request("a", some_tokens(10), Sampling(100, 1.0, ignore_eos=True))
    found, _ = run_engine(
        deep, [[request]], 1, meddle, speculation=SpeculationSettings("DraftTarget", 3, str(deep), adapts=False)
    )
    tokens = [*request.prompt, *(token.id for token in found["a"])]
    assert len(honest) > 40 and honest == {position: tokens[position] for position in honest}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_model_that_drafts_for_itself_is_always_right_under_a_grammar(deep, backend):
    grammar = replace(schema_spec({"type": "array", "items": {"type": "integer"}, "minItems": 50}), backend=backend)
    speculation = SpeculationSettings("DraftTarget", 5, str(deep), adapts=False)

    def force_nothing(runner):
        runner.speculator._encode = lambda text: []

    _, engine = run_engine(
        deep, [[Request("a", [5], Sampling(61, 1.0), grammar)]], 1, force_nothing, speculation=speculation
    )
    assert engine.accepted_draft_tokens == engine.draft_tokens == 50


@pytest.mark.parametrize("backend", BACKENDS)
def test_forced_text_is_drafted_with_no_model(deep, backend):
    grammar = replace(schema_spec({"enum": ["0123456789QWERTYUIOP"]}), backend=backend)
    speculation = SpeculationSettings("NGram", 9, adapts=False)
    found, engine = run_engine(deep, [[Request("a", [200], Sampling(40), grammar)]], speculation=speculation)
    assert len(found["a"]) >= 22 and found["a"][-1].finish_reason == "stop"
    assert engine.accepted_draft_tokens == engine.draft_tokens >= 19 and engine.steps <= len(found["a"]) - 18


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_grammar_may_force_text_without_end(deep, backend):
    endless = {"type": "grammar", "grammar": 'root ::= "0123456789QWERTYUIOP" root'}
    grammar = replace(schema_spec({}), tree=json.dumps(endless), backend=backend)
    requests = [Request("a", [200], Sampling(15), grammar)]
    found, engine = run_engine(deep, [requests], speculation=SpeculationSettings("NGram", 9, adapts=False))
    assert by_choice(found) == each_alone(deep, requests)
    assert engine.accepted_draft_tokens >= (9 if backend == "xgrammar" else 1)


def cycling(name, period=7):
    """A processor makes the answer go round and round, as n-grams predict, or with a long period never repeat."""
    return Request(name, [0, 1, 2], Sampling(100, logits_processors=(f"cycle{period}",)))


def add_cycles(times):
    def prepare(runner):
        for period in (7, 250):

            def cycle(_, logits, tokens, period=period):
                logits[len(tokens) % period] = 1e4

            runner._processors[f"cycle{period}"] = LogitsProcessor("cycle", cycle)
        runner.speculator.times, runner.speculator.attention_share = times, 0.0

    return prepare


@pytest.mark.parametrize(
    ("times", "requests", "fewest", "most"),
    [
        (None, [cycling("a")], 75, 85),
        (FOUR_FREE, [cycling("a")], 60, 85),
        (FOUR_FREE, [cycling("a", 250)], 0, 0),
        (FOUR_FREE, [cycling(str(name)) for name in range(32)], 0, 0),
        (NONE_FREE, [cycling("a")], 0, 0),
    ],
)
def test_ngrams_follow_a_repeat_where_rows_are_cheap(deep, times, requests, fewest, most):
    _, engine = run_engine(
        deep, [requests], 1, add_cycles(times), speculation=SpeculationSettings("NGram", 8, adapts=False)
    )
    assert fewest <= engine.accepted_draft_tokens == engine.draft_tokens <= most


def test_drafts_shrink_when_they_are_wrong(deep, drafters):
    def drafted(folder):
        def prepare(runner):
            runner.speculator.times, runner.speculator.drafter._times = FOUR_FREE, PassTimes([1, 8], [0.1, 0.2])

        speculation = SpeculationSettings("DraftTarget", 8, folder, adapts=False)
        _, engine = run_engine(
            deep, [[Request("a", [5], Sampling(300, ignore_eos=True))]], 1, prepare, speculation=speculation
        )
        return engine.draft_tokens / engine.steps

    assert drafted(drafters["DraftTarget"]) < 0.5 and drafted(str(deep)) > 2.5


def test_a_row_is_worth_its_chance_and_noise_leaves_no_dent():
    assert [PassTimes([1, 2, 4, 8], [1.2, 1.0, 3.0, 2.5])(rows) for rows in (1, 2, 4, 12)] == [1.0, 1.0, 1.5, 3.5]
    assert SpeedupEstimate(FOUR_FREE, 1, 1, 0).worth([0.9, 0.2, 0.1, 0.1]) == 3
    assert SpeedupEstimate(FOUR_FREE, 1, 1, 0).worth([0.2], lambda _: 0.3) == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_a_processor_sees_each_real_prefix_once(deep, overlap):
    calls, drafter = [], {"decoding_type": "DraftTarget", "speculative_model": str(deep), "adaptive_draft_len": False}

    def watch(name, logits, tokens):
        calls.append(tokens)
        logits[len(tokens) % 200] += 3

    with LLM(deep, speculative_config=drafter, disable_overlap_scheduler=not overlap) as llm:
        params = SamplingParams(
            max_tokens=200, min_tokens=40, seed=1, stop_token_ids=list(range(30)), logits_processors=[watch]
        )
        (result,) = llm.generate([[5, 6]], params)
        engine, tokens = llm._model.driver.engine, [5, 6, *result.outputs[0].token_ids]
        assert 0 < engine.accepted_draft_tokens < engine.draft_tokens and bool(engine.overlapped_steps) == overlap
    assert result.outputs[0].finish_reason == "stop" and calls == [tokens[:end] for end in range(2, len(tokens))]


@pytest.mark.timeout(60)
def test_an_llm_that_is_closed_from_the_models_thread_ends_its_requests(deep):
    llm = LLM(deep, speculative_config={"decoding_type": "NGram"}, disable_overlap_scheduler=False)
    driver = llm._model.driver
    params = SamplingParams(max_tokens=500, ignore_eos=True, logits_processors=[lambda *_: llm.close()])
    (result,) = llm.generate([[5, 6]], params)
    driver._thread.join()
    assert "this LLM is closed" in str(result.error) and not hasattr(driver, "runner")


def test_a_draft_model_with_another_tokenizer_is_refused(deep, tmp_path):
    file = write_tiny_model(tmp_path) / "tokenizer.json"
    file.write_text(file.read_text().replace('"ab"', '"ba"').replace('"a",\n        "b"', '"b",\n        "a"'))
    with pytest.raises(SetupError, match="does not have the tokenizer of the served model"):
        LLM(deep, speculative_config={"decoding_type": "DraftTarget", "speculative_model": str(tmp_path)})
