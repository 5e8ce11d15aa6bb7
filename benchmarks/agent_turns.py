"""A tool conversation that grows to 8,000 tokens: what each turn prefills, and what it costs the router."""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

from baton.models.locate import locate_model
from baton.text.tokenizer import Tokenizer
from tests.support.conversations import APIS, ToolLoop
from tests.support.servers import AS_SHIPPED, Server
from tests.support.tiny_model import REAL_MODEL

LONGEST_TURNS = 3
DOCS = Path(__file__).parents[1] / "docs"
TOKENS_OF_RESULTS = [300, 20, 850, 70, 370, 10, 10, 1300, 230, 50, 600, 30, 1000, 130, 20, 800, 370, 370, 370]


def play(server, api, pages, output_tokens):
    """Yields each turn's prompt tokens, the tokens that the cluster prefilled, and the router's milliseconds."""
    loop = ToolLoop(f"You use the {api} API. Read the manual, page by page.")
    for turn, page in enumerate([*pages, ""]):
        before = server.total("prompt_tokens_computed")
        status, answer = server.http(APIS[api], {**loop.body(api), "max_tokens": output_tokens, "temperature": 0})
        assert status == 200, answer
        (timeline,) = json.loads(server.http("/perf_metrics?limit=1")[1])
        prefilled = server.total("prompt_tokens_computed") - before
        yield timeline["prompt_tokens"], prefilled, 1000 * timeline["decisions"][0]["at"]
        loop.add("read_page", {"page": turn}, page)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--output_tokens", type=int, default=8)
    options = parser.parse_args()
    keys = {role: {"num_instances": 2} for role in ("context_servers", "generation_servers")} | AS_SHIPPED
    tokenizer = Tokenizer(locate_model(options.model))
    manual = iter(tokenizer.encode("".join(page.read_text() for page in sorted(DOCS.glob("*.md"))), False))
    with tempfile.TemporaryDirectory() as scratch, Server.cluster(Path(scratch), options.model, **keys) as server:
        server.ready()
        for api in APIS:
            pages = [  # new to the router and to the workers
                b"".join(map(tokenizer.spelling, itertools.islice(manual, count))).decode(errors="ignore")
                for count in TOKENS_OF_RESULTS
            ]
            prompts, prefilled, times = zip(*play(server, api, pages, options.output_tokens), strict=True)
            added = [now - last for last, now in itertools.pairwise([0, *prompts])]
            excess = max(done - new for done, new in zip(prefilled, added, strict=True))
            print(
                f"{api}: {len(prompts)} turns up to {prompts[-1]} tokens prefilled {sum(prefilled)} of {sum(prompts)}, "
                f"and at most {excess} more than a turn added. From arrival to placement, the last turns took "
                f"{', '.join(f'{each:.1f}' for each in times[-LONGEST_TURNS:])} ms"
            )
        times = []
        for _ in range(9):
            start = time.perf_counter()
            count = len(tokenizer.encode("".join(pages), False))
            times.append(1000 * (time.perf_counter() - start))
        print(f"Tokenizing {count} tokens whole takes {statistics.median(times):.1f} ms")


if __name__ == "__main__":
    main()
