"""Traces and tasks as people and spreadsheets save them."""

import json

import pytest

from baton.errors import SetupError
from baton.evals.accuracy.own_task import read_task
from baton.evals.load.traces import read_trace
from baton.offline.prompt_files import read_prompts
from baton.rows import read_headless_csv

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"


@pytest.fixture
def trace(tmp_path):
    def trace(text, name="trace.csv"):
        (tmp_path / name).write_text(text)
        return [(session.at_seconds, session.calls[0].prompt[0][1]) for session in read_trace(tmp_path / name)]

    return trace


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2023/11/16 23:59:59.5", "2023/11/17 00:00:01"),
        ("2023/01/02 23:59:59.5", "2023/01/03 00:00:01"),
        ("16 Nov 2023 23:59:59.5", "17 Nov 2023 00:00:01"),
        ("November 16, 2023 11:59:59.5 PM", "November 17, 2023 12:00:01 AM"),
        ("12.11.2023 23:59:59,5", "13.11.2023 00:00:01"),
        ("11/12/23 23:59:59.5", "11/13/23 00:00:01"),
        ("01/02/2023 10:00:00", "01/02/2023 10:00:01.5"),  # in either order, the same day
        ("2023-11-16T23:59:59.5Z", "17 Nov 2023 01:00:01 +01:00"),
        ("16 Nov 2023 23:59:59.5 GMT+1", "17 Nov 2023 01:00:01 GMT+2"),
    ],
)
def test_dates(trace, first, second):
    assert trace(f'{HEADER}"{first}",5,1\n"{second}",6,1') == [(0, 5), (1.5, 6)]


@pytest.mark.parametrize(
    "text",
    [
        "Azure trace, November\n\nTime Stamp,Context Tokens,Generated Tokens\n2023-11-16,1200,1",
        'Exported;;\n;;\ntimestamp;context-tokens;GENERATEDTOKENS\n2023-11-16;"1.200";1',
        ',Timestamp,contextTokens,generated_tokens\n0,2023-11-16,"1,200",1',
        "timestamp|context tokens|generated tokens\n2023-11-16|1 200|1.0",
    ],
)
def test_titles_headers_and_numbers(trace, text):
    assert trace(text) == [(0, 1200)]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (f"{HEADER}01/02/2023,5,1\n01/03/2023,5,1", "line 3: .*its month or its year first"),
        (f"{HEADER}13/01/2023,5,1\n01/13/2023,5,1", "line 3: .*another order than the rows above"),
        (f"{HEADER}23/11/16,5,1\n23/11/17,5,1", "line 3: .*its month or its year first"),
        (f"Title\n{HEADER}15:46.7,5,1", "line 3: timestamp should be a date and time"),
        (f"{HEADER}45246.76,5,1", "should be a date and time"),
        (f"{HEADER}2023-11-16,1.000,1", "could be 1 or 1000"),
        ("time,in,out\n2023-11-16,5,1", "should name a column context_tokens; the first line is 'time,in,out'"),
        ("timestamp,ContextTokens,context tokens\n2023-11-16,5,1", "context_tokens twice"),
    ],
)
def test_what_is_ambiguous_or_missing_is_named(trace, text, named):
    with pytest.raises(SetupError, match=named):
        trace(text)


def test_the_delimiter_says_which_mark_groups_digits(trace):
    assert (
        trace(f'{HEADER}2023-11-16,"2,000",1') == trace(f"{HEADER}2023-11-16,2.000,1".replace(",", ";")) == [(0, 2000)]
    )


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("Prompt, answer and notes\nprompt,notes\nHi,x", ["Hi"]),
        ("prompt\ntext, please\nHello", ["text, please", "Hello"]),
        ("prompt,kind\nHi,text\nHello,text", ["Hi", "Hello"]),
        ("Prompt;Notes, if any\nHi, you;x", ["Hi, you"]),
        ('"id","prompt"\n"1","a; b"', ["a; b"]),
        ("prompt,notes; if any\nHi; you,x", ["Hi; you"]),
        ("Prompt\nid,prompt,kind\n1,a; b,c", ["a; b"]),
        ("prompt,max_tokens\nHi,5\nHello", ["Hi", "Hello"]),
    ],
)
def test_titles_headers_and_rows_that_look_alike(tmp_path, text, prompts):
    (tmp_path / "a.csv").write_text(text)
    assert [entry.prompt for entry in read_prompts(str(tmp_path / "a.csv"))] == prompts


def test_a_workbook_is_named(trace):
    with pytest.raises(SetupError, match="save its sheet as CSV"):
        trace("PK", "trace.xlsx")


def test_a_task_under_a_title_and_one_of_a_single_column(tmp_path):
    (tmp_path / "a.csv").write_text("Capitals, set 2\n\nQuestion;Answer;maxTokens\nItaly, then?;Rome;3\n")
    (sample,) = read_task(tmp_path / "a.csv").samples.values()
    assert (sample.prompt.as_text(), sample.sampling) == ("Italy, then?", {"max_tokens": 3})
    (tmp_path / "b.csv").write_text('prompt\nYes, no; maybe\n"Two\nlines"\n')
    assert [each.prompt.as_text() for each in read_task(tmp_path / "b.csv").samples.values()] == [
        "Yes, no; maybe",
        "Two\nlines",
    ]


def test_a_file_with_no_header_may_have_a_title_and_semicolons(tmp_path):
    (tmp_path / "a.csv").write_text("Anatomy;;\nOne, or two?;1;2\n")
    assert [row.fields for row in read_headless_csv(tmp_path / "a.csv", "qab")] == [
        {"q": "One, or two?", "a": "1", "b": "2"}
    ]


def test_a_jsonl_trace_may_be_an_array_with_its_numbers_in_any_form(tmp_path):
    line = '{{"timestamp": 0, "Input Length": 9, "outputLength": 1, "hash_ids": [{}]}}'.format
    (tmp_path / "a.jsonl").write_text(f"[\n{line(7)},\n{line(7.0)},\n{line(json.dumps('7'))}\n]")
    assert [session.calls[0].prompt for session in read_trace(tmp_path / "a.jsonl")] == [(("block 7", 9),)] * 3
