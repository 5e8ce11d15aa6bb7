"""The dashboard in a real Chromium. With BATON_SCREENSHOT set to a path, it also takes the README's picture."""

import json
import os
import random
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.end_to_end.commands import run
from tests.end_to_end.operator_calls import API_KEY, call
from tests.support.batch_files import request_line, submit
from tests.support.servers import PATIENCE_SECONDS, Server, free_port_range, frozen, wait_until
from tests.support.tiny_model import REAL_MODEL, some_tokens
from tests.support.vision_models import http_question, picture, write_vision_model

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror='window.ran=1'><b>&amp;</b></pre><script>window.ran=1</script>"
_OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
_OFFLINE += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost"]


@pytest.fixture(scope="module")
def server(real, tmp_path_factory):
    keys = {"api_key": API_KEY, "served_model_name": REAL_MODEL, "max_batch_size": 8, "max_seq_len": 1024}
    with Server.cluster(tmp_path_factory.mktemp("dashboard"), real, worker_timeout_seconds=240, **keys) as server:
        yield server.ready(API_KEY)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "these tests need chromium on PATH; on Debian, `make browser` installs it"
    expect.set_options(timeout=1000 * PATIENCE_SECONDS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=_OFFLINE) as browser:
        yield browser


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Use key").click()


@pytest.fixture
def page(browser, server):
    """The page's own policy is bypassed by nothing, and whatever it blocks or throws fails the test."""
    with browser.new_context(viewport={"width": 1200, "height": 760}) as context:
        page, problems, urls = context.new_page(), [], []
        page.set_default_timeout(1000 * PATIENCE_SECONDS)
        page.on("pageerror", problems.append)
        page.on("console", lambda line: problems.extend([line.text] * ("Failed to load resource" not in line.text)))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(f"{server.url}/dashboard")
        yield page
        assert not problems and all(url.startswith(server.url) and API_KEY not in url for url in urls)


def send(page, prompt=None, schema=None):
    for label, text in (("Prompt", prompt), ("JSON schema, if any", schema)):
        if text is not None:
            page.get_by_label(label, exact=True).fill(text)
    page.get_by_role("button", name="Send").click()


def test_it_asks_for_the_key_and_shows_the_cluster_at_work(page, server):
    expect(page.locator("#key-form")).to_be_visible()
    expect(page.locator("#main")).to_be_hidden()
    unlock(page, "wrong")
    expect(page.get_by_role("alert")).to_have_text("That key is wrong.")
    unlock(page, API_KEY)
    expect(page.locator("#context")).to_contain_text("context-0")
    expect(page.locator("#generation")).to_contain_text("generation-0")
    page.reload()
    expect(page.locator("#model")).to_have_text(REAL_MODEL)

    picture, rng = os.environ.get("BATON_SCREENSHOT"), random.Random(0)
    count = 40 if picture else 3
    with ThreadPoolExecutor(count) as clients:
        for index in range(count):
            prompt = some_tokens(64) + some_tokens(rng.randrange(20, 300), index + 1)
            clients.submit(server.complete, prompt=prompt, max_tokens=rng.randrange(8, 40), ignore_eos=True)
            time.sleep(rng.expovariate(1.5) if picture else 0)
            if index == count - 3:
                page.get_by_role("button", name="Use an example").click()
                send(page)
                expect(page.locator("#verdict")).to_contain_text("finish reason stop")
        if picture:
            page.screenshot(path=picture, full_page=True)
            Image.open(picture).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(picture, optimize=True)
    assert json.loads(page.locator("#output").text_content()).keys() >= {"city", "country"}
    for plot in ("#ttft", "#itl"):
        expect(page.locator(f"{plot} circle").nth(count)).to_be_attached()
    expect(page.locator("#itl-summary")).to_contain_text(re.compile(r"p99 .*, longest .* of the last [\d,]+ gaps"))
    for name, worker in (("prefill", "context-0"), ("transfer", "generation-0"), ("decode", "generation-0")):
        bar = page.locator(f".timeline .{name}").first
        assert bar.get_attribute("title").startswith(f"{name} on {worker}: ")


def test_it_says_where_a_cache_hit_came_from(page, server):
    unlock(page, API_KEY)
    body = {"prompt": some_tokens(40, 9), "max_tokens": 70, "ignore_eos": True, "return_token_ids": True}
    chat = body["prompt"] + server.complete(**body)["choices"][0]["token_ids"]
    server.complete(prompt=chat, max_tokens=2, request_id="next turn")
    row = page.locator(".timeline", has_text="next turn")
    expect(row.locator(".tiers")).to_have_text("cached in peer, pool")
    expect(row.locator(".load")).to_be_attached()
    expect(page.locator("#totals")).to_contain_text("From peer")
    row.click()
    expect(page.get_by_role("dialog")).to_contain_text("(96 cached, 32 from pool, 64 from peer)")


def test_markup_stays_text_and_errors_are_shown(page, server):
    unlock(page, API_KEY)
    server.complete(prompt=MARKUP, max_tokens=2, request_id=MARKUP)
    page.locator(".timeline", has_text=MARKUP).click()
    expect(page.locator("#facts")).to_contain_text(MARKUP)
    page.get_by_role("button", name="Close").click()
    send(page, MARKUP, json.dumps({"const": MARKUP}))
    expect(page.locator("#verdict")).to_contain_text("finish reason stop")
    assert json.loads(page.locator("#output").text_content()) == MARKUP

    send(page, schema="{<b>")
    expect(page.locator("#verdict")).to_contain_text("The schema is not valid JSON")
    send(page, schema=json.dumps({"type": "<b>x</b>"}))
    expect(page.locator("#verdict")).to_contain_text("<b>x</b>")
    assert page.locator("img[src], #output *, #verdict *, .id *, #facts dd *, main script").count() == 0
    assert page.evaluate("window.ran") is None


def test_a_first_question_gets_no_schema_and_a_double_click_cancels_nothing(page, server):
    unlock(page, API_KEY)
    bodies = []
    page.on("request", lambda request: request.method == "POST" and bodies.append(request.post_data_json))
    page.get_by_label("Max tokens").fill("4")
    with frozen(server.workers("context")[0]["pid"]):
        page.get_by_role("button", name="Send").dblclick()
    expect(page.locator("#verdict")).to_contain_text("finish reason")
    assert len(bodies) == 1 and "response_format" not in bodies[0]


def test_stop_works_beside_an_invalid_field_and_a_long_answer_scrolls(page, server):
    unlock(page, API_KEY)
    with frozen(server.workers("context")[0]["pid"]):
        send(page)
        page.get_by_label("Max tokens").fill("")
        page.get_by_role("button", name="Stop", exact=True).click()
        expect(page.locator("#verdict")).to_have_text("Stopped.")
    page.set_viewport_size({"width": 360, "height": 700})
    page.get_by_label("Max tokens").fill("900")
    send(page, schema=json.dumps({"const": "the answer goes on and on " * 40}))
    expect(page.locator("#verdict")).to_contain_text("finish reason stop")
    above, below = page.locator("#output").evaluate("e => [e.scrollTop, e.scrollHeight - e.scrollTop - e.clientHeight]")
    assert above > 50 and below < 2


def test_requests_are_searched_filtered_and_copied_from_the_keyboard(page, server):
    unlock(page, API_KEY)
    page.context.grant_permissions(["clipboard-read"])
    long_id, rows = "wanted-" + "0123456789" * 9, page.locator(".timeline")
    server.complete(prompt="a", max_tokens=2, request_id=long_id)
    for own, more in ("too long", {"max_tokens": 10**6}), ("no model", {"model": "other"}):
        server.http("/v1/completions", {"prompt": "a", "request_id": own, **more})
    expect(page.locator("#totals")).to_contain_text(re.compile(r"Refusals\d+400: \d+, .*404: 1"))
    page.get_by_label("Show", exact=True).select_option("failed")
    expect(rows.filter(has_text=long_id)).to_have_count(0)
    expect(rows.filter(has_text="too long")).to_contain_text(re.compile("refused 400.*max_tokens"))
    page.get_by_label("Show", exact=True).select_option("all")
    page.get_by_label("Search by id").fill("WANTED-")
    expect(rows.locator(".id")).to_have_text([long_id])

    page.get_by_label("Hold still").focus()
    page.keyboard.press("Tab")
    server.complete(prompt="a", max_tokens=2, request_id="wanted-later")
    expect(rows).to_have_count(2)
    page.keyboard.press("Enter")
    expect(page.locator("#facts")).to_contain_text(re.compile(f"{long_id}.*finished.*context-0 → generation-0"))
    copied = []
    for _ in ("all", "id"):
        page.keyboard.press("Shift+Tab")
        page.keyboard.press("Enter")
        copied.append(page.evaluate("navigator.clipboard.readText()"))
    assert json.loads(copied[0])["request_id"] == copied[1] == long_id
    page.keyboard.press("Escape")
    expect(rows.filter(has_text=long_id)).to_be_focused()


def test_the_newest_of_many_open_requests_are_shown(page, server):
    unlock(page, API_KEY)
    with ThreadPoolExecutor(30) as clients, frozen(server.workers("context")[0]["pid"]):
        for number in range(30):
            clients.submit(server.complete, prompt="a", max_tokens=2, request_id=f"open {number}")
            wait_until(lambda: len(call(server, "/request_stats")[1]) > number, "it is open")  # noqa: B023
        expect(page.locator(".timeline").first).to_contain_text("open 29queued: batch slot")
        page.get_by_label("Show", exact=True).select_option("open")
        expect(page.locator("#found")).to_contain_text("20 shown, of 30 open")
        page.get_by_role("button", name="Show more").click()
        expect(page.locator(".timeline")).to_have_count(30)


def test_it_works_by_touch_at_360_pixels_and_under_a_trailing_slash(browser, server):
    server.complete(prompt="a", max_tokens=4, ignore_eos=True, request_id="touched" * 20)
    with browser.new_context(viewport={"width": 360, "height": 700}, has_touch=True, is_mobile=True) as context:
        page = context.new_page()
        page.goto(f"{server.url}/dashboard/")
        unlock(page, API_KEY)
        row = page.locator(".timeline", has_text="touched")
        expect(page.locator("#itl circle").first).to_be_attached()
        assert row.locator(".track").bounding_box()["width"] > 280
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        labels = page.locator("svg text").evaluate_all("all => all.map(each => each.getBoundingClientRect())")
        assert labels and all(box["height"] >= 11 and box["left"] >= 0 and box["right"] <= 360 for box in labels)
        row.tap()
        expect(page.locator("#facts")).to_contain_text("touched" * 20)
        assert page.get_by_role("dialog").evaluate("e => e.scrollWidth <= e.clientWidth && e.clientWidth <= 360")


def test_the_page_alone_or_the_log_alone_tells_of_a_kill_and_of_a_slow_request(browser, tiny, registered, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    keys = {"port": free_port_range(1), "served_model_name": "first", "log_format": "json", **registered}
    keys |= {"max_batch_size": 1, "worker_timeout_seconds": 240, "slo": {"ttft_ms": 500, "itl_ms": 3_600_000}}
    body = {"prompt": [5], "max_tokens": 20, "ignore_eos": True}
    with browser.new_context() as context, ThreadPoolExecutor(2) as clients:
        page, problems = context.new_page(), []
        page.on("pageerror", problems.append)
        with Server.cluster(tmp_path / "first", model, **keys) as server:
            page.goto(server.ready().url)
            (gate := server.folder / "gate-9").touch()
            moved = clients.submit(server.complete, **body, request_id="moved", logits_processors=["gate"])
            expect(page.locator(".timeline")).to_contain_text("1 → 8 tokens")
            slow = clients.submit(server.complete, **body, request_id="behind")
            expect(page.locator(".timeline").first).to_contain_text("queued: batch slotslow")
            expect(page.locator("#limit")).to_contain_text("Batch slots limit the cluster, with 1 request waiting")
            assert page.locator("#limit").text_content() in run("status", server.url).stdout

            kv_moved = call(server, "/status")[1]["totals"]["bytes_received"]
            hidden = model.rename(tmp_path / "hidden")  # so that no worker can start again yet
            os.kill(server.workers("generation")[0]["pid"], signal.SIGKILL)
            gate.unlink()
            moved.result(), slow.result()
            expect(page.locator("#status")).to_have_text("Degraded")
            expect(page.locator("#generation")).to_contain_text("generation-0 absent")
            expect(page.locator("#events")).to_contain_text("generation-0 was killed")
            expect(page.locator("#itl .trouble").get_by_text("lost", exact=True)).to_be_attached()
            page.locator(".event", has_text="2 requests moved off generation-0").get_by_text("behind").click()
            page.get_by_label("Show", exact=True).select_option("slow")
            expect(page.locator(".timeline .why")).to_contain_text(["waiting for a batch slot on generation-0"])

            os.kill(server.workers("context")[0]["pid"], signal.SIGKILL)
            expect(page.locator("#status")).to_have_text("Unavailable")
            expect(page.locator("#context")).to_contain_text("No worker takes requests")
            assert "both phases" not in page.locator("#main").text_content()
            assert call(server, "/status")[1]["totals"]["bytes_received"] == kv_moved > 0
            hidden.rename(model)
            expect(page.locator("#status")).to_have_text("Ready")
            expect(page.locator(".event", has_text="has restarted")).to_have_count(2)

        expect(page.locator("#status")).to_have_text("Disconnected")
        expect(page.locator("#limit")).to_contain_text("What is shown below is from")
        with Server.serve(tmp_path / "second", model, "--port", keys["port"], "--served_model_name", "second"):
            expect(page.locator("#model")).to_have_text("second")
            expect(page.locator("#status")).to_have_text("Ready")
            expect(page.locator(".event, .timeline", has_text="generation-0")).to_have_count(0)
        assert not problems

    lines = [json.loads(line) for line in server.output.partition("curl ")[2].splitlines()[1:]]
    assert any(line.get("event") == "exited" and "generation-0 was killed" in line["message"] for line in lines)
    assert [line["request_id"] for line in lines if line.get("event") == "moved"] == ["moved", "behind"]
    (behind,) = [line for line in lines if line.get("event") == "request" and line["request_id"] == "behind"]
    assert (behind["status"], behind["missed_targets"], behind["failovers"]) == (200, {"ttft": 0.5}, 1)
    assert "waiting for a batch slot on generation-0" in behind["explanation"] and lines[-1]["signal"] == "SIGINT"


def test_the_prompt_box_takes_a_picture(browser, tmp_path):
    model = write_vision_model(tmp_path / "model", "idefics3")
    picture().save(tmp_path / "picture.png")
    with Server.cluster(tmp_path, model, encoder_servers={}) as server, browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{server.ready().url}/dashboard")
        page.get_by_label("Picture, if any").set_input_files(tmp_path / "picture.png")
        expect(page.get_by_alt_text("The chosen picture")).to_have_js_property("naturalWidth", 70)
        page.get_by_label("Max tokens").fill("8")
        for parts in (picture(), "Well?"), ("Well?",):
            send(page, "Well?", "")
            expected = server.complete(messages=[http_question(*parts)], max_tokens=8, temperature=0)
            expect(page.locator("#output")).to_have_js_property(
                "textContent", expected["choices"][0]["message"]["content"]
            )
            expect(page.locator("#verdict")).to_contain_text("finish reason")
            if parts[1:]:
                page.get_by_role("button", name="Remove").click()
        expect(page.locator("#encoder")).to_contain_text("10 crops encoded")


def test_it_lists_batch_jobs_with_their_progress(page, server):
    unlock(page, API_KEY)
    expect(page.locator("#main")).to_be_visible()
    expect(page.locator("#batches")).to_be_hidden()
    submit(server, [request_line(MARKUP, {"prompt": "x"})] * 2)
    job = submit(server, [{"prompt": "x", "max_tokens": 1}] * 5000)
    running, failed = page.locator(".job").nth(0), page.locator(".job").nth(1)
    expect(running).to_contain_text(re.compile(rf"{job.id}in progress\d+ of 5000 completed.* requests/s, .* left"))
    expect(failed).to_contain_text("<b>&amp;</b>")
    server.client.batches.cancel(job.id)
    expect(running).to_contain_text("cancelled")
