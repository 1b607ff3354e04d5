"""Tiny configurations of Transformers architectures, and a batch for each."""

from __future__ import annotations

from typing import Any

_TEXT = {
    "vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2,
    "max_position_embeddings": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_GROUPED = {**_TEXT, "num_key_value_heads": 2, "head_dim": 16}
_EXPERTS = {**_GROUPED, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_T5 = {
    "vocab_size": 96,
    "d_model": 32,
    "d_kv": 16,
    "d_ff": 64,
    "num_layers": 2,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}
_BART = {
    "vocab_size": 96, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2,
    "decoder_attention_heads": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2, "decoder_start_token_id": 1,
}  # fmt: skip
_VIT = {
    "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32,
    "patch_size": 8,
}  # fmt: skip
_WAVE = {
    "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "conv_dim": (16, 16),
    "conv_stride": (4, 4), "conv_kernel": (8, 8), "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2,
    "mask_time_prob": 0.0, "layerdrop": 0.0, "classifier_proj_size": 16,
}  # fmt: skip
_CAUSAL, _MASKED, _SEQ2SEQ = "AutoModelForCausalLM", "AutoModelForMaskedLM", "AutoModelForSeq2SeqLM"
_IMAGE, _AUDIO = "AutoModelForImageClassification", "AutoModelForAudioClassification"

# The model type: its family, its Auto class, its configuration.
ARCHITECTURES: dict[str, tuple[str, str, dict[str, Any]]] = {
    **dict.fromkeys(("gpt2", "gpt_neox", "bloom", "falcon", "phi"), ("text", _CAUSAL, _TEXT)),
    **dict.fromkeys(("llama", "mistral", "qwen3", "gemma2", "phi3", "olmo2"), ("text", _CAUSAL, _GROUPED)),
    "opt": ("text", _CAUSAL, {**_TEXT, "ffn_dim": 64, "word_embed_proj_dim": 32}),
    "mamba": ("text", _CAUSAL, {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "rwkv": ("text", _CAUSAL, {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "rescale_every": 1}),
    **dict.fromkeys(("bert", "roberta", "deberta-v2", "electra", "albert"), ("text", _MASKED, _TEXT)),
    "distilbert": ("text", _MASKED, {"vocab_size": 96, "dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 2}),
    "t5": ("text", _SEQ2SEQ, _T5),
    "bart": ("text", _SEQ2SEQ, _BART),
    "mixtral": ("experts", _CAUSAL, {**_EXPERTS, "num_local_experts": 4}),
    "qwen3_moe": ("experts", _CAUSAL, {**_EXPERTS, "num_experts": 4}),
    "olmoe": ("experts", _CAUSAL, {**_TEXT, "num_experts": 4, "num_experts_per_tok": 2}),
    "granitemoe": ("experts", _CAUSAL, {**_TEXT, "num_local_experts": 4}),
    "switch_transformers": (
        "experts", _SEQ2SEQ,
        {**_T5, "num_decoder_layers": 2, "num_experts": 8, "num_sparse_encoder_layers": 1,
         "num_sparse_decoder_layers": 1},
    ),
    **dict.fromkeys(("vit", "beit", "dinov2"), ("vision", _IMAGE, _VIT)),
    "swin": ("vision", _IMAGE, {"image_size": 32, "embed_dim": 16, "depths": [1, 1], "num_heads": [2, 2],
                                "window_size": 4}),
    "resnet": ("vision", _IMAGE, {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "convnext": ("vision", _IMAGE, {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}),
    **dict.fromkeys(("wav2vec2", "hubert", "wavlm"), ("audio", _AUDIO, _WAVE)),
    "whisper": (
        "audio", "AutoModelForSpeechSeq2Seq",
        {**_BART, "num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 16},
    ),
    "distilbert/distilgpt2": ("pretrained", _CAUSAL, {}),
}  # fmt: skip


def batch(auto_class: str, seed: int, config: Any = None) -> dict[str, Any]:
    """Images and spectrograms have the size that `config` asks for, or else that of the tiny configurations."""
    import torch

    data = torch.Generator().manual_seed(seed)
    tokens, classes = torch.randint(3, 96, (2, 6), generator=data), torch.randint(2, (2,), generator=data)
    side, bins = getattr(config, "image_size", 32), getattr(config, "num_mel_bins", 8)
    if auto_class == _IMAGE:
        return {"pixel_values": torch.randn(2, 3, side, side, generator=data), "labels": classes}
    if auto_class == _AUDIO:
        return {"input_values": torch.randn(2, 400 if config is None else 8000, generator=data), "labels": classes}
    if auto_class == "AutoModelForSpeechSeq2Seq":
        frames = 2 * getattr(config, "max_source_positions", 10)
        return {"input_features": torch.randn(2, bins, frames, generator=data), "labels": tokens}
    return {"input_ids": tokens, "labels": tokens}
