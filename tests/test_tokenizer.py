"""Token ids and chat templates, against transformers."""

import pytest
import tokenizers
from transformers import AutoTokenizer

from tiny_models import edit_json, write_sentencepiece_tokenizer
from treadle.checkpoint import Checkpoint

TEXTS = [
    "the cat",
    "  the   cat \n",
    "Steps:\n\n1. add   23 to 456,789",
    "🦜鬱 naïve e\u0301 \x00\x1b[0m",
    "<s>the</s> cat<s> the",
    "<|im_start|>user\nhi<|im_end|>",
    "the <tool> cat <note> <pad>",
]
CHAT = [{"role": "user", "content": "the <cat> é"}, {"role": "assistant", "content": "at"}] * 2


def assert_same_as_transformers(model):
    ours, theirs = Checkpoint.open(str(model)).tokenizer, AutoTokenizer.from_pretrained(model)
    assert (ours.size, ours.bos_id) == (max(theirs.get_vocab().values()) + 1, theirs.bos_token_id)
    for text in TEXTS:
        for special in (False, True):
            ids = theirs.encode(text, add_special_tokens=special)
            assert ours.encode(text, special) == ids
            assert ours.decode(ids, special) == theirs.decode(ids, skip_special_tokens=special)
    expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    assert ours.template.render(CHAT) == expected


def test_a_real_tokenizer(smol):
    assert_same_as_transformers(smol)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"legacy": True},
        {"add_prefix_space": False},
        {"add_bos_token": False, "add_eos_token": True},
        {"bos_token": None, "eos_token": None},
        {"bos_token": {"__type": "AddedToken", "content": "<s>", "normalized": False}},
        {"tokenizer_class": "PreTrainedTokenizerFast"},
        {"split_special_tokens": True},
        {"pad_token": "<pad>", "additional_special_tokens": ["<tool>"]},
        {"extra_special_tokens": {"tool_token": "<tool>"}, "chat_template": "{{ tool_token }}"},
        {
            "added_tokens_decoder": {
                "294": {"content": "<note>", "special": False, "normalized": False},
                "293": {"content": "<tool>", "special": True, "lstrip": True, "rstrip": True},
            }
        },
    ],
    ids=lambda settings: "+".join(settings),
)
def test_a_sentencepiece_style_tokenizer(model_copy, settings):
    write_sentencepiece_tokenizer(model_copy, **settings)
    assert_same_as_transformers(model_copy)


def test_tokens_in_the_older_side_files(model_copy):
    write_sentencepiece_tokenizer(model_copy)
    edit_json(model_copy / "added_tokens.json", **{"<pad>": 294, "<note>": 293})
    edit_json(model_copy / "special_tokens_map.json", pad_token="<pad>")
    assert_same_as_transformers(model_copy)


def test_saved_truncation_and_padding_are_not_applied(model_copy):
    write_sentencepiece_tokenizer(model_copy)
    path = str(model_copy / "tokenizer.json")
    saved = tokenizers.Tokenizer.from_file(path)
    saved.enable_truncation(4)
    saved.enable_padding(length=64, pad_token="<unk>")
    saved.save(path)
    assert_same_as_transformers(model_copy)


def test_the_default_of_named_templates_is_used(model_copy):
    templates = [{"name": name, "template": name} for name in ("tool_use", "default", "rag")]
    write_sentencepiece_tokenizer(model_copy, chat_template=templates)
    assert_same_as_transformers(model_copy)


def test_a_template_file_wins_and_has_the_environment_of_transformers(model_copy):
    write_sentencepiece_tokenizer(model_copy)
    (model_copy / "chat_template.jinja").write_text(
        """{{ strftime_now("%Y") }} {{ tools is none }} {{ eos_token }}
        {% set seen = namespace(count=0) %}
        {% for message in messages %}
            {% if loop.index > 3 %}{% break %}{% endif %}
            {% set seen.count = seen.count + 1 %}
            {% generation %}{{ message | tojson }}{{ message | tojson(indent=1) }}{% endgeneration %}
        {% endfor %}
        {% if add_generation_prompt %}{{ seen.count }}{% endif %}
        """
    )
    assert_same_as_transformers(model_copy)
