"""Files in OpenAI's batch format, and their results."""

import json

from tests.support.servers import wait_until

CHAT = "/v1/chat/completions"


def request_line(custom_id, body, url=None):
    url = url or (CHAT if "messages" in body else "/v1/completions")
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def write_batch(path, bodies):
    """Each line's custom_id is `r` and its index."""
    with path.open("w") as file:
        file.writelines(json.dumps(request_line(f"r{index}", body)) + "\n" for index, body in enumerate(bodies))
    return path


def read_results(text):
    return [json.loads(line) for line in text.splitlines()]


def bodies_of(results):
    return [result["response"]["body"] for result in results]


def answers_of(results):
    """What every run of a job must agree on. The time and the cache's hits may differ."""
    return [
        (result["custom_id"], result["error"], body and (body.get("seed"), body.get("choices")))
        for result in results
        for body in [result["response"] and result["response"]["body"]]
    ]


def computed_tokens(results):
    usages = [body["usage"] for body in bodies_of(results)]
    return sum(usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)


def submit(server, lines, endpoint="/v1/completions", **options):
    """Uploads lines, or bodies that get the ids of `write_batch`, and starts a job."""
    lines = [each if "body" in each else request_line(f"r{n}", each, endpoint) for n, each in enumerate(lines)]
    content = "".join(json.dumps(line) + "\n" for line in lines).encode()
    file = server.client.files.create(file=("batch.jsonl", content), purpose="batch")
    return server.client.batches.create(
        input_file_id=file.id, endpoint=endpoint, **{"completion_window": "24h"} | options
    )


def wait_for_job(server, job, is_reached=lambda job: job.status in ("completed", "failed", "cancelled", "expired")):
    return wait_until(lambda: is_reached(now := server.client.batches.retrieve(job.id)) and now, "the job gets there")


def results_in(server, file_id):
    return read_results(server.client.files.content(file_id).text)
