"""What a shrunk model keeps. `benchmarks/shrinking.py` trains many more architectures."""

import json

import pytest

PROGRAM = """
import json, torch, transformers as T

def build(auto, kind, **settings):
    model = auto.from_config(T.AutoConfig.for_model(kind, **settings))
    return model.to(torch.bfloat16)

def tell(name, model, kept, **inputs):
    inputs.setdefault("input_ids", torch.arange(8).unsqueeze(0))
    model(**inputs).logits.float().sum().backward()
    numel = sum(weight.numel() for weight in model.parameters())
    towers = [weight.grad is not None for key, weight in model.named_parameters() if "patch" in key]
    print(json.dumps({name: dict(numel=numel, kept=kept, tower_ran=any(towers))}))

model = build(T.AutoModelForCausalLM, "gemma3_text", vocab_size=1001)
tied = model.lm_head.weight is model.model.embed_tokens.weight
tell("gemma3", model, [model.config.layer_types, tied, len(model.lm_head.weight)])

model = build(T.AutoModelForCausalLM, "deepseek_v3", vocab_size=1000)
tell("deepseek", model, [[type(layer.mlp).__name__ for layer in model.model.layers], model.config.n_routed_experts])

heads = dict(num_attention_heads=64, num_key_value_heads=8)
model = build(T.AutoModelForCausalLM, "llama", vocab_size=1000, hidden_size=8192, **heads)
tell("grouped", model, [model.config.num_attention_heads, model.config.num_key_value_heads])

text = dict(model_type="llama", vocab_size=1000)
model = build(T.AutoModelForImageTextToText, "llava", text_config=text, image_token_index=9)
tell("llava", model, [], input_ids=torch.tensor([[1] + [9] * 576]), pixel_values=torch.randn(1, 3, 336, 336).bfloat16())

text = dict(vocab_size=1000, rope_parameters=dict(rope_type="default", mrope_section=[16, 24, 24]))
for kind, width in (("qwen2_vl", dict(hidden_size=8192)), ("qwen2_5_vl", dict(hidden_size=1280, out_hidden_size=8192))):
    model = build(T.AutoModelForImageTextToText, kind, text_config=text, vision_config=width, image_token_id=9)
    tokens = torch.tensor([[1, 9, 9, 9, 9, 2]])
    image = dict(pixel_values=torch.randn(16, 1176), image_grid_thw=torch.tensor([[1, 4, 4]]))
    tell(kind, model, [], input_ids=tokens, mm_token_type_ids=(tokens == 9).int(), **image)
"""


@pytest.fixture(scope="module")
def models(run_program):
    ran = run_program(PROGRAM, rehearse=True)
    assert not ran.trace.verdict.failed, ran.output
    return {name: told for line in ran.printed(0) for name, told in json.loads(line).items()}


def test_all_are_small(models):
    assert len(models) == 6 and all(told["numel"] < 5e6 for told in models.values()), models


def test_sliding_and_full_attention_the_tying_and_the_vocabulary_stay(models):
    assert models["gemma3"]["kept"] == [["sliding_attention"] * 5 + ["full_attention"], True, 1001]


def test_dense_layers_and_all_the_experts_stay(models):
    assert models["deepseek"]["kept"] == [["DeepseekV3MLP"] * 3 + ["DeepseekV3MoE"], 256]


def test_heads_keep_their_groups_and_divide_among_the_ranks(models):
    assert models["grouped"]["kept"] == [16, 2]


@pytest.mark.parametrize("name", ["llava", "qwen2_vl", "qwen2_5_vl"])
def test_a_vision_tower_feeds_its_language_model(models, name):
    assert models[name]["tower_ran"]
