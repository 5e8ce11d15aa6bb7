"""The manual agrees with itself, with the keys and with the source tree."""

import re
from pathlib import Path

import pytest

from baton.config import trtllm_keys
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


def keys_of(section):
    """The dotted path of each key. A group's keys have no prefix, as most may stand at the top level too."""
    keys, subsections = set(), section.subsections()
    for name in section.model_fields:
        if name not in subsections:
            keys.add(name)
        elif subsections[name] is GroupConfig:
            keys |= keys_of(GroupConfig)
        else:
            keys |= {f"{name}.{key}" for key in keys_of(subsections[name])}
    return keys


def documented_keys():
    """The code in the first column of each table whose header begins with `Key`."""
    tables = [table for page in PAGES for table in re.findall(r"(?m)^\| Key \|.*\n((?:\|.*\n?)+)", prose(page))]
    return {key for table in tables for row in table.splitlines() for key in code_spans(row.split("|")[1])}


@each_page
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_key_has_a_row_in_a_table_of_keys():
    assert keys_of(ClusterConfig) - documented_keys() == set()


def test_every_key_in_a_table_of_keys_exists():
    assert documented_keys() - keys_of(ClusterConfig) - ClusterConfig.subsections().keys() == set()


def test_a_new_key_is_missed_even_if_its_name_is_on_some_page():
    class LargerCache(KVCacheConfig):
        max_seq_len: int = 0  # documented, but not in this section

    class LargerCluster(ClusterConfig):
        model_name: str = ""
        size: int = 0
        kv_cache_config: LargerCache = LargerCache()

    assert keys_of(LargerCluster) - documented_keys() == {"model_name", "size", "kv_cache_config.max_seq_len"}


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
