import json
import logging
import os
import sys
from datetime import datetime

import pytest

from baton import logs


def record_of(message, **extra):
    return logging.makeLogRecord({"msg": message, "levelname": "WARNING", **extra})


def test_a_line_has_its_time_level_and_source_and_text_cannot_forge_another():
    with logs.log_context(model="chat"):
        line = logs.LineFormatter("text", "router").format(record := record_of("a\nb \x1b[2J é"))
    moment, rest = line.split(" ", 1)
    assert rest == r"WARNING chat: router: a\nb \x1b[2J é"
    assert datetime.fromisoformat(moment).timestamp() == pytest.approx(record.created, abs=0.002)


def test_a_process_can_tell_its_children_how_it_logs(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    monkeypatch.setattr(logging, "captureWarnings", lambda _: None)
    assert logs.own_log() is None
    with caplog.at_level("ERROR", "baton"):  # which puts the level back
        logs.start_logs(*(given := (logs.LogSettings("debug", "json"), "context-0", "chat")))
        assert logs.own_log() == given


def test_a_json_line_is_one_line_even_with_a_traceback():
    try:
        raise ValueError("on\npurpose")
    except ValueError:
        record = record_of("a\u2028b\udc80", exc_info=sys.exc_info(), fields={"status": 500})
    (line,) = logs.LineFormatter("json", "context-0").format(record).splitlines()
    expected = {"version": 1, "level": "warning", "source": "context-0", "message": "a\u2028b\udc80", "status": 500}
    assert json.loads(line).items() >= expected.items() and json.loads(line)["traceback"].endswith("on\npurpose")


def test_a_pipe_that_nobody_reads_blocks_no_one_and_what_is_dropped_is_counted(monkeypatch):
    monkeypatch.setattr(logs, "MAX_UNWRITTEN_BYTES", 200_000)
    reading, writing = os.pipe()
    handler, sent = logs.NonBlockingHandler(writing), [f"{number} {'x' * (number % 5000)}" for number in range(6000)]
    for line in sent:
        handler.emit(record_of(line))
    kept = len(sent) - handler._dropped
    with open(reading) as pipe, open(writing):
        assert 100 < kept < len(sent) and [pipe.readline()[:-1] for _ in range(kept)] == sent[:kept]
        handler.emit(record_of("later"))
        assert pipe.readline().startswith(f"{len(sent) - kept} lines were dropped") and pipe.readline() == "later\n"
        handler.flush()
