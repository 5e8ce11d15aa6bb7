"""`baton generate --output`. Most jobs run on the shared clusters, through --url."""

import json
import os
import random
import resource
import signal
import subprocess
import time
from functools import partial

import psutil
import pytest
import yaml
from click.testing import CliRunner

from baton import SamplingParams
from baton.cli.main import baton
from baton.errors import SetupError
from tests.support.batch_files import answers_of, bodies_of, computed_tokens, read_results, request_line, write_batch
from tests.support.requests import HELLO, bits
from tests.support.servers import BATON, FORCED_HANDOFF, Server, is_gone, wait_until
from tests.support.tiny_model import some_tokens

FILES = "--input", "in.jsonl", "--output", "out.jsonl"
SAMPLED = [{"prompt": f"Line {index % 50}", "max_tokens": 4, "logprobs": 3} for index in range(2000)]


@pytest.fixture
def generate(tmp_path, monkeypatch):
    def generate(*args, stdin=None):
        return CliRunner().invoke(baton, ["generate", *map(str, args)], input=stdin, catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    return generate


def results(folder):
    return read_results((folder / "out.jsonl").read_text())


@pytest.fixture(scope="module")
def uninterrupted(plain, tmp_path_factory):
    write_batch((folder := tmp_path_factory.mktemp("job")) / "in.jsonl", SAMPLED)
    subprocess.run([*BATON, "generate", "--url", plain.url, *FILES], cwd=folder, check=True)
    return answers_of(results(folder))


def test_every_feature_has_one_plain_workers_bits_in_a_job(generate, split, cases, tmp_path):
    write_batch(tmp_path / "in.jsonl", [body for body, _ in cases.values()])
    done = generate("--url", split.url, *FILES)
    assert list(map(bits, bodies_of(results(tmp_path)))) == [expected for _, expected in cases.values()]
    assert done.exit_code == 0 and f"{len(cases)} completed, 0 failed" in done.stdout
    assert f"{len(cases)}/{len(cases)} [" in done.stderr and "request/s" in done.stderr
    assert "batch_req" not in split.http("/perf_metrics")[1]


def test_each_route_answers_and_a_bad_line_fails_alone(generate, plain, tmp_path):
    bodies = {
        "/v1/chat/completions": {"messages": HELLO, "max_tokens": 5, "stream": True},
        "/v1/responses": {"input": "Hello", "max_output_tokens": 5},
        "/v1/messages": {"messages": HELLO, "max_tokens": 5},
        "/v1/embeddings": {"input": "Hello"},
        "/v1/completions": {"prompt": "Hello", "top_q": 1},
    }
    good = [json.dumps(request_line(url, body | {"model": "gpt-4o"}, url)).encode() for url, body in bodies.items()]
    (tmp_path / "in.jsonl").write_bytes(b"\r\n".join([b"\xef\xbb\xbf{", b"", *good, b'"\xe9"']))
    with pytest.raises(SetupError, match=r"the input is for 'gpt-4o'.*give one of those as MODEL"):
        generate("--url", plain.url, *FILES)
    done = generate(plain.model, "--url", plain.url, *FILES, "--seed", 3, "--metrics=off")
    torn, chat, response, message, embedding, mistyped, undecoded = results(tmp_path)
    text = plain.complete(messages=HELLO, max_tokens=5, seed=3)["choices"][0]["message"]["content"]
    chat, response, message = bodies_of([chat, response, message])
    assert chat["choices"][0]["message"]["content"] == response["output"][0]["content"][0]["text"] == text
    assert message["content"][0]["text"] == text and plain.http(f"/v1/responses/{response['id']}")[0] == 404
    errors = [each["error"] for each in (torn, embedding, mistyped, undecoded)]
    assert [error["line"] for error in errors] == [1, 6, 7, 8] and mistyped["response"]["status_code"] == 400
    causes = "in.jsonl, line 1: not valid JSON", "not embeddings", "'top_q' is not a supported", "not UTF-8"
    assert all(cause in error["message"] for cause, error in zip(causes, errors, strict=True))
    assert done.exit_code == 1 and "4 request(s) failed" in done.stderr and not done.stdout


def test_plain_prompts_get_the_answers_that_their_own_files_would(generate, plain, llm, tmp_path):
    (tmp_path / "in.csv").write_text("Title\nCustom ID;Prompt;Temperature;Seed;x\nmine;two;0,9;;y\n;three;1;7;\n")
    done = generate(plain.model, "one", "--url", plain.url, "--input", "in.csv", "--output", "out.jsonl")
    chats = [[{"role": "user", "content": text}] for text in ("one", "two", "three")]
    params = [SamplingParams(max_tokens=128, temperature=t, seed=seed) for t, seed in ((0, 42), (0.9, 43), (1, 7))]
    texts = [body["choices"][0]["message"]["content"] for body in bodies_of(results(tmp_path))]
    assert texts == [result.text for result in llm.generate(chats, params)] and "no effect: x" in done.stderr
    assert [result["custom_id"] for result in results(tmp_path)] == ["prompt-0", "mine", "prompt-2"]
    generate("--url", plain.url, "--input", "-", "--output", "out.jsonl", "--overwrite", "--chat", 0, stdin="one\n")
    (raw,) = llm.generate("one", SamplingParams(max_tokens=128, temperature=0))
    assert bodies_of(results(tmp_path))[0]["choices"][0]["text"] == raw.text


def test_a_job_that_is_stopped_in_every_way_gives_the_same_answers(split, uninterrupted, tmp_path):
    write_batch(tmp_path / "in.jsonl", SAMPLED)
    rng, out = random.Random(0), tmp_path / "out.jsonl"
    command = [*BATON, "generate", "--url", split.url, *FILES, "--resume"]

    def whole_lines():
        return set(out.read_bytes().split(b"\n")[:-1])

    def stopped_by(number):
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as process:
            size = out.stat().st_size + rng.randrange(2000, 40_000)
            while out.stat().st_size < size and process.poll() is None:
                time.sleep(0.002)
            process.send_signal(number)
            said = process.stderr.read()
        return process.returncode, said

    fill_the_disk = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (800_000,) * 2)
    full = subprocess.run(command, cwd=tmp_path, preexec_fn=fill_the_disk, capture_output=True)
    assert full.returncode == 1 and b"cannot write beside" in full.stderr and out.stat().st_size == 800_000
    for number in [signal.SIGINT, *[signal.SIGKILL] * 10]:
        kept, (code, said) = whole_lines(), stopped_by(number)
        assert kept <= whole_lines()
        assert number == signal.SIGKILL or (code == 130 and b"--resume goes on" in said)
    kept = whole_lines()
    last = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
    assert f"this run: {len(SAMPLED) - len(kept):,} in" in last.stdout and kept <= whole_lines()
    assert answers_of(results(tmp_path)) == uninterrupted
    assert sorted(os.listdir(tmp_path / "out.jsonl.job")) == ["job.txt", "lock"]
    split.wait_until_idle()


def test_a_changed_input_flag_or_model_is_refused_with_what_changed(generate, plain, retrained, tmp_path):
    write_batch(tmp_path / "in.jsonl", SAMPLED[:4])
    generate("--url", plain.url, *FILES)
    before = (tmp_path / "out.jsonl").read_bytes()
    for bodies, flags, problem in [
        (SAMPLED[:4], [], "exists; go on with its job with --resume"),
        (SAMPLED[:5], ["--resume"], "it had 4 requests, and now has 5"),
        (SAMPLED[:2] + SAMPLED[:2], ["--resume"], "in.jsonl, line 3 is different, as are 1 later"),
        (SAMPLED[:4], ["--resume", "--seed", 1], "--seed was not given, and is now 1"),
        (SAMPLED[:4], ["--resume", "--url", retrained.url, retrained.model], "has changed .* in its weights$"),
    ]:
        write_batch(tmp_path / "in.jsonl", bodies)
        with pytest.raises(SetupError, match=problem):
            generate("--url", plain.url, *FILES, *flags)
        assert (tmp_path / "out.jsonl").read_bytes() == before
    (tmp_path / "moved").write_text("\n" + (tmp_path / "in.jsonl").read_text().replace('": ', '":'), "utf-16")
    assert "this run: 0 in" in generate("--url", plain.url, "--input", "moved", *FILES[2:], "--resume").stdout
    assert (tmp_path / "out.jsonl").read_bytes() == before


def test_a_chosen_limit_on_context_is_compared_with_the_clusters(generate, plain, tmp_path):
    write_batch(tmp_path / "in.jsonl", SAMPLED[:2])
    generate("--url", plain.url, *FILES)
    began = (manifest := tmp_path / "out.jsonl.job/job.txt").read_text()
    chosen = began.replace('"is_length_given":false', '"is_length_given":true')
    for text in chosen, began.replace('"max_seq_len":', '"max_seq_len":9'):
        manifest.write_text(text)
        assert text != began and generate("--url", plain.url, *FILES, "--resume").exit_code == 0
    manifest.write_text(chosen.replace('"max_seq_len":', '"max_seq_len":9'))
    with pytest.raises(SetupError, match=r"limit on context was 9(\d+) tokens, and is now \1; give --max_session"):
        generate("--url", plain.url, *FILES, "--resume")


def test_a_signal_while_the_input_is_read_leaves_nothing(tmp_path):
    command = [*BATON, "generate", "absent", "--input", "-", "--output", "out.jsonl"]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(b"x" * (1 << 20))  # more than a pipe holds, so it returns only once the command reads
        process.terminate()
        assert b"Interrupted" in process.communicate()[1]
    assert process.returncode == 143 and not os.listdir(tmp_path)


def test_what_cannot_work_is_refused_before_a_model_is_looked_for(generate, tmp_path):
    (tmp_path / "in.jsonl").write_text((json.dumps(request_line("a", {"prompt": "x"})) + "\n") * 2)
    for flags, problem in [
        (FILES, "line 2: the custom_id 'a' is repeated"),
        ([*FILES[:3], "in.jsonl"], "both an input and the output"),
        ([*FILES[:3], "-"], "must name a file"),
        ([*FILES[:3], "/dev/null"], "must name a file"),
        ([*FILES[:3], "no/out"], "there is no folder"),
        ([*FILES, "--chat", "gemma"], "--chat is for plain prompts"),
    ]:
        with pytest.raises(SetupError, match=problem):
            generate("absent", *flags)
    for flags, problem in [
        (FILES[:2], "give --output FILE"),
        ([*FILES[:2], "--resume"], "--resume needs --output"),
        ([*FILES, "--prompt_rounds", 2], "--prompt_rounds does not go with --output"),
        ([*FILES, "--url", "localhost:1", "--dtype", "fp16"], "--dtype does not go with --url"),
        ([*FILES, "-c", "cluster.yaml", "--num_threads", 1], "--num_threads does not go with -c"),
    ]:
        assert problem in generate("absent", *flags).stderr
    assert os.listdir(tmp_path) == ["in.jsonl"]


@pytest.mark.slow
def test_a_started_worker_dies_with_the_command_and_a_split_ends_its_job(generate, tiny, uninterrupted, tmp_path):
    write_batch(tmp_path / "in.jsonl", SAMPLED)
    command = [*BATON, "generate", tiny, *FILES, "--max_session_tokens", "512"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: (out := tmp_path / "out.jsonl").exists() and out.stat().st_size, "a line has finished")
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(SetupError, match="another `baton generate` is writing"):
            generate(tiny, *FILES, "--resume")
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    wait_until(lambda: all(map(is_gone, children)), "its cluster has ended")
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump({"model": str(tiny), "max_seq_len": 512, **FORCED_HANDOFF}))
    assert generate("-c", "cluster.yaml", *FILES, "--resume").exit_code == 0
    assert answers_of(results(tmp_path)) == uninterrupted


@pytest.mark.slow
def test_shuffled_documents_are_each_prefilled_once_in_a_pool_that_holds_three(generate, tiny, tmp_path):
    prompts = [some_tokens(640, seed=d) + some_tokens(8, seed=100 + q) for d in range(20) for q in range(10)]
    random.Random(0).shuffle(prompts)
    write_batch(tmp_path / "in.jsonl", [{"prompt": prompt, "max_tokens": 4} for prompt in prompts])
    with Server.cluster(tmp_path / "cluster", tiny, kv_cache_config={"max_tokens": 3 * 672}) as server:
        generate("--url", server.ready().url, *FILES)
        once = 20 * (640 + 10 * 8)  # in the file's order, it would be eight times that
        assert computed_tokens(results(tmp_path)) <= server.total("prompt_tokens_computed") <= 1.15 * once
