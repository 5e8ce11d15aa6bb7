import json

import pytest

from baton.errors import RequestError
from baton.text.chat_template import ChatTemplate


@pytest.mark.parametrize(
    ("template", "named"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_render_is_the_requests_error(tmp_path, template, named):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    with pytest.raises(RequestError, match=named):
        ChatTemplate(tmp_path).render([])


def test_a_template_file_wins_and_may_mark_generations(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": "old", "bos_token": {"content": "<s>"}})
    )
    (tmp_path / "chat_template.jinja").write_text(
        "{{ bos_token }}{% generation %}{{ messages|tojson }}{%- endgeneration %}"
    )
    assert ChatTemplate(tmp_path).render(["<é>"]) == '<s>["<é>"]'
