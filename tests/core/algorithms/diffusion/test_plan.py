"""What the plan makes of a diffusion job's rows and tokens, and what it refuses."""

import json
import shutil

import pytest
import transformers

from core.errors import TuneryError
from core.planning.modules import list_modules
from tests.support.diffusion_checkpoints import make_published
from tests.support.tiny import echo_rows, make_encoder, make_tokenizer

ROW = {"prompt": "Say red.", "completion": "blue bird"}


def diffusion(**settings):
    return {"name": "diffusion", **settings}


def texts(plan, row=0):
    return [span.text for span in plan.preview[row].spans]


def changed(folder, source, **fields):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


@pytest.mark.parametrize(
    "model, family, mask, end, shift",
    [
        ("llada", "llada", "<|mdm_mask|>", "<|eot_id|>", False),
        ("llada-moe", "llada-moe", "<|mask|>", "<|role_end|>", False),
        ("dream", "dream", "<|mask|>", "<|im_end|>", True),
        ("rnd1", "rnd1", "<|mask|>", "<|im_end|>", True),
        ("roberta", "encoder", "[MASK]", "[SEP]", False),
        ("llama", "causal", "<|mask|>", "<|end|>", True),
    ],
)
def test_each_family_has_its_tokens_and_its_shift(rig, base, model, family, mask, end, shift):
    plan = rig.plan(base(model), algorithm="diffusion")
    resolved = plan.spec.algorithm
    assert (resolved.mask_token, resolved.end_of_turn, resolved.shift_logits) == (mask, end, shift)
    assert plan.diffusion.family == family and plan.start.head == "masks"
    assert plan.vocabulary.added_tokens == [mask] * (family == "causal")
    assert (plan.diffusion.mask_id in plan.vocabulary.trained_token_ids) == (family == "causal")
    given = plan.spec.model_dump(include={"algorithm"})
    assert rig.plan(base(model), **given).diffusion == plan.diffusion


def test_llada_gets_a_sound_template_and_its_base_model_the_markers(rig, base):
    bare = make_published(rig.folder / "bare", "llada", markers=["<|mdm_mask|>"])
    for folder, added in [(base("llada"), 0), (bare, 3)]:
        plan = rig.plan(folder, [ROW], algorithm=diffusion(reply_length=1))
        assert texts(plan) == [
            "<s><|start_header_id|>user<|end_header_id|>\n\nSay red.<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
            "blue bird<|eot_id|>",
        ]
        assert len(plan.vocabulary.added_tokens) == added


def test_fill_depends_on_the_row_alone_and_never_follows_a_cut_reply(rig, base):
    long = {"prompt": "Say cat.", "completion": "red " * 30}
    spec = {"algorithm": diffusion(reply_length=5), "data": {"eval_fraction": 0}}
    alone = rig.plan(base("bert"), [ROW], **spec)
    beside = rig.plan(base("bert"), [ROW, long], training={"max_length": 20}, **spec)
    filled = ["[CLS] User : Say red. Assistant :", " blue bird [SEP] [SEP] [SEP]"]
    assert texts(alone) == texts(beside) == filled
    assert texts(beside, 1)[1] == " red" * 12 and beside.tokens.trained == 5 + 12
    assert any("1 of 2 replies are longer" in warning for warning in beside.warnings)
    tight = rig.plan(base("bert"), [ROW], training={"max_length": 12}, **spec)
    assert texts(tight)[1] == " blue bird [SEP] [SEP]" and not tight.truncation.rows


def test_the_reply_length_holds_most_replies_and_is_the_samplers(rig, base):
    rows = [ROW | {"completion": "red " * words} for words in [10] * 40 + [40]]
    plan = rig.plan(base("bert"), rows, algorithm="diffusion")
    assert plan.spec.algorithm.reply_length == plan.diffusion.sampler.reply_length == 16


def test_no_reply_sees_the_turns_after_it(rig, base):
    turns = zip(["user", "assistant"] * 2, ["red", "cat", "blue", "dog"], strict=True)
    row = {"messages": [{"role": role, "content": text} for role, text in turns]}
    plan = rig.plan(base("bert"), [row], algorithm=diffusion(reply_length=3))
    assert texts(plan) == ["[CLS] User : red Assistant :", " cat [SEP] [SEP]"]
    assert texts(plan, 1) == [
        "[CLS] User : red Assistant : cat [SEP] User : blue Assistant :",
        " dog [SEP] [SEP]",
    ]
    with pytest.raises(TuneryError, match=r"line 1: .* holds the mask token \[MASK\]"):
        rig.plan(base("bert"), [ROW | {"completion": "red [MASK]"}], algorithm="diffusion")


def test_the_spec_describes_a_family_that_is_not_known(rig, base):
    folder = changed(rig.folder / "new", base("llama"), is_causal=False)
    for settings, param in [({}, "shift_logits"), ({"shift_logits": False}, "mask_token")]:
        with pytest.raises(TuneryError) as refusal:
            rig.plan(folder, algorithm=diffusion(**settings))
        assert refusal.value.param == f"algorithm.{param}"
    plan = rig.plan(
        folder,
        [ROW],
        algorithm=diffusion(shift_logits=False, mask_token=2, end_of_turn="!", reply_length=1),
        chat_template="{% for m in messages %}{{ m.content }}!{% endfor %}",
        special_tokens={"eos": "<|end|>"},
    )
    assert (plan.diffusion.family, plan.diffusion.mask_id) == ("unknown", 2)
    assert texts(plan) == ["Say red.!", "blue bird!"] and plan.vocabulary.terminator == "!"


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"mask_token": "<gap>"}, "has no <gap>.*special_tokens.additional"),
        ({"mask_token": 352}, "id 352, outside the embedding's 352 rows"),
        ({"mask_token": 351}, "no token with the id 351"),
        ({"mask_token": "</s>"}, "starts or ends a text"),
        ({"end_of_turn": "<|stop|>"}, r"ends a reply with <\|eot_id\|>"),
    ],
)
def test_a_token_that_cannot_serve_fails_the_plan(rig, base, settings, words):
    with pytest.raises(TuneryError, match=words) as refusal:
        rig.plan(base("llada"), algorithm=diffusion(**settings))
    assert refusal.value.param == f"algorithm.{next(iter(settings))}"


def test_a_missing_mask_token_is_added_only_when_asked_for(rig, base):
    folder = make_encoder(rig.folder / "unmasked")
    with pytest.raises(TuneryError, match="names no mask token"):
        rig.plan(folder, algorithm="diffusion")
    with pytest.raises(TuneryError, match="outside the embedding"):
        rig.plan(
            changed(rig.folder / "d", base("dream"), mask_token_id=None), algorithm="diffusion"
        )
    spec = {"algorithm": diffusion(mask_token="<gap>"), "special_tokens": {"additional": ["<gap>"]}}
    plan = rig.plan(folder, **spec)
    assert plan.vocabulary.trained_token_ids == [plan.diffusion.mask_id]
    unnamed = make_published(rig.folder / "r", "rnd1", markers=["<|im_end|>"], mask_token_id=0)
    size = len(make_tokenizer(markers=["<|im_end|>"]))
    plan = rig.plan(changed(rig.folder / "n", unnamed, mask_token_id=size), algorithm="diffusion")
    assert plan.diffusion.mask_id == size and not plan.vocabulary.added_tokens


@pytest.mark.parametrize("family", ["llada", "llada-moe", "dream", "rnd1", "modernbert"])
def test_a_causal_algorithm_on_a_diffusion_model_names_the_mend(rig, base, family):
    with pytest.raises(TuneryError, match='"algorithm": "diffusion"'):
        rig.plan(base(family), echo_rows())
    assert list_modules(rig.plan_task(base(family))).modules


def test_a_model_that_cannot_fill_masks_is_refused(rig, base):
    for head in ("BertModel", "BertForQuestionAnswering"):
        folder = changed(rig.folder / head, base("bert"), architectures=[head])
        with pytest.raises(TuneryError, match="no masked-LM head"):
            rig.plan(folder, algorithm="diffusion")
    folder = changed(rig.folder / "mamba", base("llama"))
    for kind in ("mamba", "gpt_neo", "llama4_text"):  # recurrent; its own mask; chunked attention
        transformers.AutoConfig.for_model(kind).save_pretrained(folder)
        with pytest.raises(TuneryError, match="only read from left to right"):
            rig.plan(folder, algorithm="diffusion")


@pytest.mark.parametrize(
    "lora", [{"targets": ["word_embeddings"]}, {"modules_to_save": ["lm_head"]}], ids=str
)
def test_an_adapter_may_not_untie_an_encoders_head(rig, base, lora):
    with pytest.raises(TuneryError, match='also its output head.*"lora": null'):
        rig.plan(base("roberta"), algorithm="diffusion", lora=lora)


def test_the_memory_estimate_holds_the_logits_of_a_reply_that_is_masked_whole(rig, base):
    folder = changed(rig.folder / "wide", base("llama"), vocab_size=200_000)  # no weights are read
    rows = [ROW | {"prompt": "red " * 500}]
    short, long = (rig.plan(folder, rows, algorithm=diffusion(reply_length=n)) for n in (200, 400))
    logits = 200 * 200_000 * 4
    assert 3 * logits < long.memory_bytes - short.memory_bytes < 4 * logits
