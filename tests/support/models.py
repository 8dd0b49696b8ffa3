"""Tiny models with random weights, whose tokens are bytes."""

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEEPSEEK = {  # latent attention, with a dense layer and then a mixture of experts
    "family": "DeepseekV3",
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": None,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
# Wide enough that a miss takes plainly longer than a hit.
WIDE = {"hidden_size": 256, "intermediate_size": 6144, "num_key_value_heads": 4}
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def tiny_model(folder, family="Llama", **shape):
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models

    options = {
        "vocab_size": 256,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "initializer_range": 0.2,  # large enough that attention decides the output
        "bos_token_id": None,
        "eos_token_id": None,  # so that only max_tokens ends an answer
    }
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**options | shape)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
    return folder


def placeholder_model(folder):
    """Enough for the attester to hash, where the stub stands in for vLLM."""
    folder.mkdir()
    (folder / "config.json").write_text('{"architectures": ["LlamaForCausalLM"]}')
    (folder / "model.safetensors").write_bytes(b"weights")
    return folder
