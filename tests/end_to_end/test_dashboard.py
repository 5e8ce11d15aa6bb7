"""The dashboard in a real Chromium. With BATON_SCREENSHOT set to a path, it also takes the README's picture."""

import json
import os
import random
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.end_to_end.operator_calls import API_KEY
from tests.support.batch_files import request_line, submit
from tests.support.servers import PATIENCE_SECONDS, Server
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
                send(page)
                expect(page.locator("#verdict")).to_contain_text("finish reason stop")
        if picture:
            page.screenshot(path=picture, full_page=True)
            Image.open(picture).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(picture, optimize=True)
    assert json.loads(page.locator("#output").text_content()).keys() >= {"city", "country"}
    for plot in ("#ttft", "#itl"):
        expect(page.locator(f"{plot} circle").nth(count)).to_be_attached()
    for name, worker in (("prefill", "context-0"), ("transfer", "generation-0"), ("decode", "generation-0")):
        bar = page.locator(f".timeline .{name}").first
        assert bar.get_attribute("title").startswith(f"{name} on {worker}: ")


def test_it_says_where_a_cache_hit_came_from(page, server):
    unlock(page, API_KEY)
    body = {"prompt": some_tokens(40, 9), "max_tokens": 70, "ignore_eos": True, "return_token_ids": True}
    chat = body["prompt"] + server.complete(**body)["choices"][0]["token_ids"]
    server.complete(prompt=chat, max_tokens=2, request_id="next turn")
    row = page.locator(".timeline", has_text="next turn")
    expect(row.locator(".tiers")).to_have_text("peer, pool")
    expect(row.locator(".load")).to_be_attached()
    assert "96 of them cached, 64 from peer, 32 from pool" in row.get_attribute("title")
    expect(page.locator("#totals")).to_contain_text("From peer")


def test_markup_stays_text_and_errors_are_shown(page, server):
    unlock(page, API_KEY)
    server.complete(prompt=MARKUP, max_tokens=2, request_id=MARKUP)
    expect(page.locator("#timelines")).to_contain_text(MARKUP)
    send(page, MARKUP, json.dumps({"const": MARKUP}))
    expect(page.locator("#verdict")).to_contain_text("finish reason stop")
    assert json.loads(page.locator("#output").text_content()) == MARKUP

    send(page, schema="{<b>")
    expect(page.locator("#verdict")).to_contain_text("The schema is not valid JSON")
    send(page, schema=json.dumps({"type": "<b>x</b>"}))
    expect(page.locator("#verdict")).to_contain_text("<b>x</b>")
    assert page.locator("img[src], #output *, #verdict *, #timelines b, main script").count() == 0
    assert page.evaluate("window.ran") is None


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
