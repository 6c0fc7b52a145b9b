"""The configs and processor files of well-known families, at a tiny size."""

VOCABULARY = 512
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
}
DENSE = _DECODER | {"num_hidden_layers": 2, "intermediate_size": 128}
WITH_HEAD_SIZE = DENSE | {"head_dim": 16}
_WINDOWS = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}

QWEN3_MOE = WITH_HEAD_SIZE | _EXPERTS | {"num_experts": 4}
GEMMA3_TEXT = WITH_HEAD_SIZE | _WINDOWS
GPT_OSS = GEMMA3_TEXT | {
    "intermediate_size": 64,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 131072,
}
GLM = DENSE | _EXPERTS
GLM |= {"num_key_value_heads": 4, "n_routed_experts": 4, "kv_lora_rank": 16, "q_lora_rank": 32}
GLM |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
LFM = DENSE | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
SMOLLM3 = DENSE | {"no_rope_layer_interval": 2}
NEMOTRON = _DECODER | _EXPERTS | {"head_dim": 16, "intermediate_size": 128}
NEMOTRON |= {
    "layers_block_type": ["mamba", "attention", "moe"],
    "mamba_num_heads": 8,
    "mamba_head_dim": 8,
    "n_groups": 1,
    "ssm_state_size": 16,
    "chunk_size": 32,
    "n_routed_experts": 4,
    "moe_shared_expert_intermediate_size": 32,
}
_LINEAR_ATTENTION = _DECODER | {
    "num_hidden_layers": 2,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}


def _qwen_with_vision(ids, text, **vision):
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
    return {
        "text_config": text,
        "vision_config": tower | {"out_hidden_size": 64, "num_position_embeddings": 16} | vision,
        "image_token_id": ids["<|image_pad|>"],
        "video_token_id": ids["<|video_pad|>"],
        "vision_start_token_id": ids["<|vision_start|>"],
        "vision_end_token_id": ids["<|vision_end|>"],
    }


def qwen3_vl(ids):
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2]}
    text = WITH_HEAD_SIZE | {"rope_parameters": rope}
    return _qwen_with_vision(ids, text, deepstack_visual_indexes=[0])


def qwen3_5(ids):
    return _qwen_with_vision(ids, _LINEAR_ATTENTION | {"intermediate_size": 128})


def qwen3_6_moe(ids):
    experts = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
    return _qwen_with_vision(ids, _LINEAR_ATTENTION | experts)


def gemma3(ids):
    return {
        "text_config": GEMMA3_TEXT,
        "vision_config": _TOWER | {"image_size": 28, "patch_size": 14, "vision_use_head": False},
        "mm_tokens_per_image": 4,
        "boi_token_index": ids["<start_of_image>"],
        "eoi_token_index": ids["<end_of_image>"],
        "image_token_index": ids["<image_soft_token>"],
    }


def _gemma4(ids, text, vision, audio):
    shared = {"global_head_dim": 32, "final_logit_softcapping": 30.0}
    tower = _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64}
    return {
        "text_config": GEMMA3_TEXT | shared | {"vocab_size_per_layer_input": VOCABULARY} | text,
        "vision_config": tower | vision,
        "audio_config": audio,
        "boi_token_id": ids["<|image>"],
        "eoi_token_id": ids["<image|>"],
        "image_token_id": ids["<|image|>"],
        "video_token_id": ids["<|video|>"],
        "boa_token_id": ids["<|audio>"],
        "eoa_token_index": ids["<audio|>"],
        "audio_token_id": ids["<|audio|>"],
    }


def gemma4_e2b(ids):
    text = {
        "num_hidden_layers": 4,
        "layer_types": _WINDOWS["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 16,
        "use_double_wide_mlp": True,
    }
    audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return _gemma4(ids, text, {"use_clipped_linears": True}, audio | {"output_proj_dims": 32})


def gemma4_31b(ids):
    text = {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
    }
    return _gemma4(ids, text, {}, None)


def ministral3(ids):
    text = {"model_type": "ministral3", "max_position_embeddings": 262144}
    vision = {"model_type": "pixtral", "head_dim": 16, "image_size": 56, "patch_size": 14}
    return {
        "text_config": WITH_HEAD_SIZE | text,
        "vision_config": _TOWER | vision,
        "image_token_index": ids["[IMG]"],
        "tie_word_embeddings": False,
    }


QWEN_PROCESSOR = {
    "preprocessor_config.json": {
        "processor_class": "Qwen3VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "patch_size": 16,
        "merge_size": 2,
    },
    "video_preprocessor_config.json": {
        "processor_class": "Qwen3VLProcessor",
        "video_processor_type": "Qwen3VLVideoProcessor",
    },
}
GEMMA3_PROCESSOR = {
    "preprocessor_config.json": {
        "processor_class": "Gemma3Processor",
        "image_processor_type": "Gemma3ImageProcessor",
        "size": {"height": 28, "width": 28},
    },
    "processor_config.json": {"processor_class": "Gemma3Processor", "image_seq_length": 4},
}
GEMMA4_PROCESSOR = {
    "processor_config.json": {
        "processor_class": "Gemma4Processor",
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
    }
}
PIXTRAL_PROCESSOR = {
    "processor_config.json": {
        "processor_class": "PixtralProcessor",
        "image_processor": {
            "image_processor_type": "PixtralImageProcessorFast",
            "patch_size": 14,
            "size": {"longest_edge": 56},
        },
        "patch_size": 14,
        "spatial_merge_size": 2,
    }
}
