"""The chat formats that `baton generate --chat` can put in place of a model's own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ChatFormat:
    template: str
    stops: tuple[str, ...]


CHAT_FORMATS = {
    "llama3": ChatFormat(
        "<|begin_of_text|>{% for m in messages %}"
        "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>"
        "{% endfor %}<|start_header_id|>assistant<|end_header_id|>{{ '\\n\\n' }}",
        ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    ),
    # Gemma has no system role: that text opens the first turn.
    "gemma": ChatFormat(
        "{% set skip = (messages[0].role == 'system') | int %}<bos>{% for m in messages[skip:] %}"
        "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
        "{{ messages[0].content ~ '\\n\\n' if skip and loop.first }}{{ m.content | trim }}<end_of_turn>\n"
        "{% endfor %}<start_of_turn>model{{ '\\n' }}",
        ("<end_of_turn>", "<eos>"),
    ),
}
