"""The manual agrees with itself, with the keys and with the source tree."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from baton.cli.main import baton
from baton.config import trtllm_keys
from baton.config.key_docs import key_docs, key_fields, topics
from baton.config.model_list import read_model_list
from baton.config.schema import ClusterConfig, GroupConfig, KVCacheConfig, validate
from baton.config.yaml_file import parse_yaml

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def code_spans(text):
    return set(re.findall(r"`([^`]+)`", text))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_key_has_a_meaning_and_every_meaning_a_key():
    described = [key for topic in topics() for key, doc in topic.keys.items() if doc.meaning.strip()]
    assert sorted(described) == sorted([*key_fields(), "models"]), "see baton/config/keys.yaml"


def test_a_new_key_is_missed_even_if_another_section_has_its_name():
    class LargerCache(KVCacheConfig):
        max_seq_len: int = 0

    class LargerCluster(ClusterConfig):
        size: int = 0
        kv_cache_config: LargerCache = LargerCache()

    assert key_fields(LargerCluster).keys() - key_docs().keys() == {"size", "kv_cache_config.max_seq_len"}


def test_a_default_is_written_in_words_only_where_the_field_leaves_it_open():
    left_open = (None, "auto", [], {}, -1, 0, GroupConfig())
    worded = {key: field.default for key, field in key_fields().items() if key_docs()[key].default}
    assert {key: value for key, value in worded.items() if value is False or value not in left_open} == {}


@pytest.mark.parametrize(("flags", "path"), [([], "configs/schema.json"), (["--markdown"], "docs/keys.md")])
def test_the_generated_files_are_current(flags, path):
    is_current = (
        CliRunner().invoke(baton, ["schema", *flags], catch_exceptions=False).stdout == (ROOT / path).read_text()
    )
    assert is_current, "run `make keys`"


def test_only_the_generated_page_has_tables_of_keys():
    assert [page.name for page in PAGES if re.search(r"(?m)^\| Key \|", prose(page))] == ["keys.md"]


def test_the_page_on_vllm_names_only_flags_that_work():
    text = prose(ROOT / "docs" / "vllm.md")
    named = {flag.replace("-", "_") for flag in re.findall(r"`(-+[a-z][\w-]*)", text)}
    flags = {flag for option in baton.commands["serve"].params for flag in (*option.opts, *option.secondary_opts)}
    assert len(named) > 20 and named <= {flag.replace("-", "_") for flag in flags}


def test_the_page_on_trtllm_names_every_key_that_is_renamed_or_refused():
    named = {span.removeprefix("--").rpartition(".")[2] for span in code_spans(prose(ROOT / "docs" / "trtllm.md"))}
    refused = [*trtllm_keys.UNSUPPORTED, *trtllm_keys.KV_CACHE_UNSUPPORTED, *trtllm_keys.SPECULATION_UNSUPPORTED]
    assert {key.rpartition(".")[2] for key in [*trtllm_keys.FLATTENED, *trtllm_keys.RENAMED, *refused]} - named == set()


def test_every_yaml_example_is_valid():
    blocks = [(page, text) for page in PAGES for text in re.findall(r"(?s)```yaml\n(.*?)```", page.read_text())]
    assert blocks
    for page, text in blocks:
        if "models" in (settings := parse_yaml(text, page.name)):
            read_model_list(settings, page.name)
        elif not settings.keys() & {"applications", "apiversion"}:  # Ray's own files
            validate(ClusterConfig, settings, page.name, set())


@each_page
def test_every_source_path_exists(page):
    """A path may start at the repository or at the package. One with a placeholder, such as NAME, is not checked."""
    packages = [path.parent.name for path in ROOT.glob("baton/*/__init__.py")]
    folders = "|".join(["baton", "benchmarks", "configs", "tests", *packages])
    paths = re.findall(rf"(?<![\w./-])((?:{folders})/[a-z0-9_/]*(?:\.(?:py|yaml))?)(?=[`\s]|::)", page.read_text())
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "baton" / path).exists())] == []
