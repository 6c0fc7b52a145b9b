"""Comparing a hybrid model's fast path with its stock path."""

# peft refuses a Mamba layer's out_proj, which mamba-ssm's kernel reads directly.
TARGETS = r"(?!.*(tower|(mixer|mamba)\.out_proj|latent)).*(_proj|in_proj_\w+|\.w[123])"
SETTINGS = {
    "lora": {"lora": {"target_modules": TARGETS}},
    "full": {"lora": False},
    "checkpointing": {"lora": {"target_modules": TARGETS}, "checkpointing": True},
}
