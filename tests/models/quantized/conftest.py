import pytest


@pytest.fixture(autouse=True)
def folders_of_its_own(tmp_path, monkeypatch):
    """What a test derives from its GGUF files stays out of the user's cache."""
    monkeypatch.setattr("baton.models.gguf.folder.cache_folder", lambda: tmp_path / "cache")
