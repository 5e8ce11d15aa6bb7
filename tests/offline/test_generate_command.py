"""`baton generate`. Most tests call the command in this process, which has the kernels loaded."""

import json
import signal
import subprocess

import pytest
from click.testing import CliRunner

from baton import SamplingParams
from baton.cli.main import baton
from baton.errors import SetupError
from baton.offline.chat_formats import CHAT_FORMATS
from baton.offline.output_files import OutputFile, Outputs
from baton.offline.prompt_files import read_prompts
from baton.text.chat_template import ChatTemplate
from tests.support.servers import BATON, wait_until
from tests.support.tiny_model import write_tiny_model


@pytest.fixture
def generate(tiny, tmp_path, monkeypatch):
    def generate(*args, model=tiny, stdin=None):
        return CliRunner().invoke(baton, ["generate", str(model), *map(str, args)], input=stdin, catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    return generate


def written(folder, prefix="gen"):
    return [path.read_bytes().decode() for path in sorted(folder.glob(f"{prefix}_?.txt"))]


def column(done, name):
    index = ["n", "prompt", "cached", "generated"].index(name)
    return [int(line.split()[index]) for line in done.stdout.splitlines() if line.endswith((".txt", " -"))]


def endings(done):
    return [line.split()[-2] for line in done.stdout.splitlines() if line.endswith((".txt", " -"))]


def test_the_defaults_are_greedy_chat_into_numbered_files(generate, llm, tmp_path):
    done = generate("one", "two")
    chats = [[{"role": "user", "content": text}] for text in ("one", "two")]
    results = llm.generate(chats, SamplingParams(temperature=0, max_tokens=128))
    assert done.exit_code == 0 and written(tmp_path) == [result.text for result in results]
    assert column(done, "prompt") == [len(result.prompt_token_ids) for result in results]
    assert column(done, "generated") == [len(result.outputs[0].token_ids) for result in results]
    assert "2 generation(s)" in done.stdout and "2/2" in done.stderr


def test_raw_sampled_text_from_standard_input(generate, llm, tmp_path):
    flags = ["--chat", 0, "--temperature", 0.9, "--top-k", 30, "--top_p", 0.8, "--out_prefix", "o", "--metrics", "off"]
    done = generate("-", *flags, "--max_new_tokens", 9, "--max_decode_sequences", 2, stdin="a\n\nb\nc")
    params = [SamplingParams(temperature=0.9, top_k=30, top_p=0.8, seed=42 + n, max_tokens=9) for n in range(3)]
    results = llm.generate(list("abc"), params)
    assert written(tmp_path, "o") == [result.text for result in results] and done.stdout == ""


@pytest.mark.parametrize(
    ("flags", "cached"),
    [
        ([], [0, 0, 39, 39]),
        (["--prefix_cache_entries", 0], [0] * 4),
        (["--prefix_cache_entries", 1], [0] * 4),
        (["--prefix_cache_entries", 2], [0, 0, 39, 39]),
    ],
)
def test_rounds_keep_the_cache_and_number_on(generate, tmp_path, flags, cached):
    done = generate("x" * 40, "y" * 40, "--chat", 0, "--prompt_rounds", 2, "--max_decode_sequences", 1, *flags)
    assert column(done, "cached") == cached and column(done, "n") == [0, 1, 2, 3]
    assert written(tmp_path)[:2] == written(tmp_path)[2:]


def test_the_session_limit_cuts_a_generation_and_a_bad_prompt_fails_alone(generate, tmp_path):
    rows = [json.dumps({"prompt": "x" * 15}), "{oops", json.dumps("x" * 20), json.dumps({"id": 1}), "[-1]", '"\\ud800"']
    (tmp_path / "in.jsonl").write_text("\n".join(rows))
    (tmp_path / "gen_1.txt").write_text("from an earlier run")
    done = generate(
        "--input", "in.jsonl", "--chat", 0, "--max_session_tokens", 20, "--kv_storage_dtype", "FP32", "--overwrite"
    )
    assert done.exit_code == 1 and endings(done) == ["limit", *["failure"] * 5]
    assert column(done, "generated")[0] == 5 and [path.name for path in tmp_path.glob("gen_*")] == ["gen_0.txt"]
    for line, cause in enumerate(
        ["not valid JSON", "prompt and output together are limited to 20", "it has none", "token ids"], 2
    ):
        assert f"prompt {line - 1} (in.jsonl, line {line}) failed: {cause}" in done.stderr


def test_outputs_that_cannot_be_written_fail_before_the_model_is_looked_for(generate, tmp_path):
    (tmp_path / "gen_0.txt").write_text("kept")
    (tmp_path / "other_2.txt").mkdir()
    for args, named in [
        (["a", "--out_prefix", "absent/x"], "cannot write absent/x_0.txt"),
        (["a", "--out_prefix", "other", "--overwrite"], "cannot write other_2.txt"),
        (["--input", "gen_0.txt", "--overwrite"], "both an input and an output"),
        (["a", "b"], "an earlier run, such as gen_0.txt.*--overwrite"),
        (["a", "b", "--overwrite"], "is not a folder"),
    ]:
        with pytest.raises(SetupError, match=named):
            generate(*args, model="/no/such/model")
    assert (tmp_path / "gen_0.txt").read_text() == "kept" and not (tmp_path / "gen_1.txt").exists()
    assert "no prompt" in generate().stderr and "--top_p" in generate("a", "--top_p", 3).stderr


def test_a_file_grows_every_so_many_tokens(tmp_path):
    file, sizes = OutputFile(Outputs(str(tmp_path / "out"), False, []), 0, flush_every=3), []
    for _ in range(7):
        file.add("x")
        sizes.append(file.path.stat().st_size if file.path else 0)
    assert sizes == [0, 0, 3, 3, 3, 6, 6] and file.path.name == "out_0.txt.partial"
    file.flush(is_whole=True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out_0.txt": "x" * 7}


def test_overwriting_keeps_the_old_run_until_there_is_a_new_answer_and_then_none_of_it(generate, tmp_path):
    old = {"gen_0.txt": "a", "gen_7.txt": "b", "gen_8.txt.partial": "c", "gen_notes.txt": "d", "gen_1_0.txt": "e"}
    for name, text in old.items():
        (tmp_path / name).write_text(text)
    assert generate("x" * 30, "--max_session_tokens", 20, "--overwrite").exit_code == 1
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == old
    assert generate("x", "--overwrite").exit_code == 0 and written(tmp_path) != ["a"]
    assert {path.name for path in tmp_path.iterdir()} == {"gen_0.txt", "gen_notes.txt", "gen_1_0.txt"}


def test_a_format_that_the_limit_cut_stays_partial(generate, tmp_path):
    generate("-", stdin='{"prompt": "a", "guided_regex": "x{9}", "max_tokens": 2}')
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"gen_0.txt.partial": "xx"}


def test_equal_prompts_get_their_own_draws_unless_a_seed_is_given(generate, tmp_path):
    generate("Once", "Once", "--temperature", 1)
    generate("Once", "Once", "--temperature", 1, "--seed", 43, "--out_prefix", "seeded")
    first, second = written(tmp_path)
    assert first != second and written(tmp_path, "seeded") == [second, second]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "in.jsonl",
            '{"prompt": "a", "maxTokens": 3, "category": "x"}\n'
            '{"prompt": "b", "response_format": {"type": "choice", "choices": ["yes"]}}\n'
            '{"prompt": "c", "temperature": 0.7, "seed": 5}\n{"prompt": "d", "n": 2}\n{"prompt": "e", "top_p": 2}',
        ),
        (
            "in.csv",
            "My prompts;;\n\nPrompt;Max Tokens;Response Format;Temperature;Seed;n;top_p;Category\na;3;;;;;;x\n"
            'b;;"{""type"": ""choice"", ""choices"": [""yes""]}";;;;;\nc;;;0,7;5;;;\nd;;;;;2;;\ne;;;;;;2;\n',
        ),
    ],
)
def test_a_line_has_its_own_parameters(generate, llm, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    done = generate("--input", name, "--chat", 0, "--max_new_tokens", 9)
    sampled = llm.generate("c", SamplingParams(temperature=0.7, seed=5, max_tokens=9))[0].text
    assert column(done, "generated")[0] == 3 and written(tmp_path)[1:] == ["yes", sampled]
    for said in ("have no effect: category", "failed: n must be 1", "failed: top_p"):
        assert said in done.stderr


@pytest.mark.parametrize("chat", CHAT_FORMATS)
def test_a_chat_format_picks_stop_tokens_that_are_never_written(generate, tmp_path, chat):
    model = write_tiny_model(tmp_path / "model")
    for name in ("tokenizer.json", "tokenizer_config.json"):  # an ordinary token, which only the format makes a stop
        (model / name).write_text((model / name).read_text().replace('"~":', f'"{CHAT_FORMATS[chat].stops[0]}":'))
    (model / "config.json").write_text((model / "config.json").read_text().replace("eos_token_id", "unused"))
    (model / "tokenizer_config.json").unlink()
    done = generate("a", "--chat", chat, "--temperature", 50, "--max_new_tokens", 1900, model=model)
    assert endings(done) == ["stop"] and CHAT_FORMATS[chat].stops[0] not in written(tmp_path)[0]


def test_the_chat_formats(tmp_path):
    chat = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    llama, gemma = (ChatTemplate(tmp_path, CHAT_FORMATS[name].template) for name in ("llama3", "gemma"))
    assert llama.render(chat[1:2]) == (
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nu<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n"
    )
    assert gemma.render(chat) == (
        "<bos><start_of_turn>user\ns\n\nu<end_of_turn>\n<start_of_turn>model\na<end_of_turn>\n"
        "<start_of_turn>user\nu<end_of_turn>\n<start_of_turn>model\n"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "é\u2028x\r\n\r\n  \r\n{b}\r\n"),
        ("a.JSONL", '{"Prompt": "é\u2028x", "id": 1}\r\n\r\n"{b}"'),
        ("strings", '"é\u2028x"\n"{b}"\n'),
        ("a.json", '[\n "é\u2028x",\n {"prompt": "{b}"}\n]'),
        ("an array", '[\n "é\u2028x",\n {"prompt": "{b}"}\n]'),
        ("a.CSV", 'id;Prompt\r\n1;"é\u2028x"\r\n;\r\n2;{b}\r\n'),
        ("survey.csv", f'"{"How was it; really? " * 20}",prompt\nfine,é\u2028x\nbad,{{b}}\n'),
        ("titled.csv", 'Prompts, "v2\n\nid,Prompt,\n1,é\u2028x,\n2,{b}\n'),
        ("a title that is a name.tsv", "Text\t\nid\tprompt\n1\té\u2028x\n2\t{b}\n"),
        ("no suffix", '{"text": "é\u2028x"}\n{"turns": ["{b}", "later"]}\n'),
    ],
)
def test_prompt_files_as_people_save_them(tmp_path, encoding, name, text):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert [entry.prompt for entry in read_prompts(str(tmp_path / name))] == ["é\u2028x", "{b}"]


def test_a_csv_file_needs_a_column_of_prompts(tmp_path):
    (tmp_path / "in.csv").write_text("Name a colour.\nCount to five.\n")
    with pytest.raises(SetupError, match="should name a column prompt or text"):
        read_prompts(str(tmp_path / "in.csv"))


@pytest.mark.parametrize("text", ["a\nb", "да\nb", "一个问题\nhello\n", "a"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_its_mark_is_refused_and_never_guessed(tmp_path, text, encoding):
    (path := tmp_path / "in.txt").write_bytes(text.encode(encoding))
    with pytest.raises(SetupError, match="as UTF-8"):
        read_prompts(str(path))


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ('{"prompt": "a"\n{"prompt": "b"}', [None, "b"]),
        ('{"question": "a"}\n{"question": "b"}', [None, None]),
        ('"a"\n[1, 2]', ["a", [1, 2]]),
        ("[1, 2]\n[6,\n[7]", [[1, 2], None, [7]]),
        ("[INST] a\n[INST] b", ["[INST] a", "[INST] b"]),
        ('"To be"\n"Or not"\nWho said so?', ['"To be"', '"Or not"', "Who said so?"]),
        ('{"a": 1}\nIs that JSON?', ['{"a": 1}', "Is that JSON?"]),
    ],
)
def test_a_file_with_no_suffix_is_jsonl_or_text(tmp_path, text, prompts):
    (tmp_path / "in").write_text(text)
    assert [entry.prompt for entry in read_prompts(str(tmp_path / "in"))] == prompts


def test_ctrl_c_keeps_what_was_written(generate, tmp_path):
    model = write_tiny_model(tmp_path / "endless", eos_token_id=None, max_position_embeddings=10**6)
    (model / "tokenizer_config.json").unlink()
    flags = ["--chat", "0", "--temperature", "1", "--max_session_tokens", "200000", "--max_decode_sequences", "1"]
    command = [*BATON, "generate", str(model), "a", "b", *flags, "--max_new_tokens", "199000"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    cut = tmp_path / "gen_0.txt.partial"
    wait_until(lambda: cut.exists() and cut.stat().st_size, "text appears")
    process.send_signal(signal.SIGINT)
    report, errors = process.communicate()
    assert process.returncode == 130 and "1 by cancel, 1 not started" in report and "Traceback" not in errors
    count = int(report.splitlines()[1].split()[3])
    generate("a", *flags, "--max_new_tokens", count, "--out_prefix", "whole", model=model)
    kept, (whole,) = cut.read_bytes().decode(), written(tmp_path, "whole")
    assert not written(tmp_path) and whole.startswith(kept)
    assert len(whole) - len(kept) <= 1  # at most a character cut in two
