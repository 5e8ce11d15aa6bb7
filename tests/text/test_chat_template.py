import json

import jinja2
import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton.errors import RequestError
from baton.text.chat_template import ChatTemplate
from baton.text.sandbox import TemplateSandbox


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
    assert ChatTemplate(tmp_path).render([{"content": "<é>"}]) == '<s>[{"content": "<é>"}]'


@pytest.mark.parametrize(
    "expression",
    [
        *("m.role", "m.missing", "m.get('role')", "m.items() | list", "m.role.upper()", "m.parts.index(1)"),
        *("m.pop('role')", "m.clear()", "m.parts.append(2)", "m.__class__", "m.role.__class__", "m._hidden"),
        *("loop.index", "loop.previtem", "loop._iterator", "ns.count", "ns.missing", "ns._hidden", "ns.__class__"),
        *("'{0.__class__}'.format(m)", "'{a.__class__}'.format_map({'a': m})", "'{}'.format(m.role)"),
    ],
)
def test_the_sandbox_allows_exactly_what_jinjas_does(expression):
    def outcome(environment):
        source = (
            "{% set ns = namespace(count=1, _hidden=2) %}{% for m in messages %}{{ " + expression + " }}{% endfor %}"
        )
        messages = [{"role": "user", "parts": [1], "_hidden": 3} for _ in range(3)]
        try:
            return environment.from_string(source).render(messages=messages), messages
        except jinja2.TemplateError as error:
            return str(error), messages

    ours = TemplateSandbox()
    assert outcome(ours) == outcome(ours) == outcome(ImmutableSandboxedEnvironment())
