"""The keys and flags that name LoRA adapters and turn them on."""

import json

import pytest

from baton.errors import SetupError
from baton.runner.settings import LoraSettings
from tests.config.test_plan import engines, plan  # noqa: F401
from tests.end_to_end.commands import run_here
from tests.support.adapters import write_lora


@pytest.fixture
def planned(plan, tiny, tmp_path, monkeypatch):  # noqa: F811
    """Plans a file in a folder that has the adapters `one` and `two`."""
    monkeypatch.chdir(tmp_path)
    for name in "one", "two", "other/one":
        write_lora(tiny, tmp_path / name)
    return plan


@pytest.mark.parametrize(
    "text",
    [
        "lora_modules: {one: one, two: ./two}",
        "lora_modules: [one=one, two=two]",
        f"lora_modules: [{{name: one, path: one}}, '{json.dumps({'name': 'two', 'path': 'two'})}']",
        "lora_config: {lora_dir: [one, two/], lora_ckpt_source: hf}",
        "{lora_modules: one=one, generation_servers: {lora_config: {lora_dir: two}}}",
    ],
)
def test_each_spelling_names_the_same_adapters(planned, tmp_path, text):
    made = planned(text)
    assert made.files.lora_modules == {name: str(tmp_path / name) for name in ("one", "two")}
    assert [engine.lora for engine in engines(made)] == [LoraSettings(8, 64)] * 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", [None, None]),
        ("{enable_lora: false, lora_config: {max_loras: 2}}", [None, None]),
        ("{max_loras: 2, max_lora_rank: 8}", [LoraSettings(2, 8)] * 2),
        ("context_servers: {enable_lora: true, lora_config: {max_loras: 3}}", [LoraSettings(3, 64), LoraSettings()]),
    ],
)
def test_all_workers_take_adapters_or_none(planned, text, expected):
    assert [engine.lora for engine in engines(planned(text))] == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{enable_lora: false, lora_modules: {a: one}}", "enable_lora is false"),
        ("lora_modules: [one]", "NAME=PATH"),
        ("lora_modules: [a=one, a=two]", "names 'a' twice"),
        ("lora_modules: {tiny: one}", "as the model itself is"),
        ("lora_modules: {a: ./absent}", "lora_modules: a: .*is not a folder"),
        ("lora_config: {lora_dir: [one, other/one]}", "two adapters would be named 'one'"),
        ("lora_config: {lora_ckpt_source: nemo}", "as PEFT saves them"),
        ("lora_config: {max_lora_rank: 513}", "max_lora_rank"),
    ],
)
def test_a_mistake_is_named(planned, text, cause):
    with pytest.raises(SetupError, match=cause):
        planned(text)


def test_names_stay_as_written(planned):
    made = planned("LoRA_Modules: {SQL: one, sql: two, org/Llama-3.1: one, 2024: one, on: two, 1.10: two}")
    assert [*made.files.lora_modules] == ["SQL", "sql", "org/Llama-3.1", "2024", "on", "1.10"]


def test_an_encoder_takes_none(planned, bert):
    with pytest.raises(SetupError, match="decoder-only"):
        planned("{enable_lora: true, context_servers: {num_instances: 0}}", model=bert)


def test_the_flag_takes_several_values(planned, tiny):
    assert "lora_modules: b: " in run_here("serve", tiny, "--lora-modules", "a=one", "b=./absent", "--port", 0).stderr
