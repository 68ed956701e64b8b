"""Registers the built-in model architectures, and the mappings of their GGUF keys and tensors."""

from quickthaw import hookimpl


@hookimpl
def quickthaw_architectures() -> dict[str, str]:
    return {
        "bert": f"{__name__}.bert:Bert",
        "distilbert": f"{__name__}.distilbert:DistilBert",
        "gemma3_text:embedding": f"{__name__}.embedding_gemma:EmbeddingGemma",
        "modernbert": f"{__name__}.modernbert:ModernBert",
        "mpnet": f"{__name__}.mpnet:MPNet",
        "nomic_bert": f"{__name__}.nomic_bert:NomicBert",
        "roberta": f"{__name__}.roberta:Roberta",
        "xlm-roberta": f"{__name__}.roberta:Roberta",
        "deepseek_v3": f"{__name__}.deepseek_v3:DeepseekV3",
        "gemma2": f"{__name__}.gemma2:Gemma2",
        "gemma3": f"{__name__}.gemma3_vision:Gemma3WithTower",
        "gemma3_text": f"{__name__}.gemma3:Gemma3",
        "gemma4": f"{__name__}.gemma4_vision:Gemma4WithTower",
        "gemma4_text": f"{__name__}.gemma4:Gemma4",
        "gemma4_unified": f"{__name__}.gemma4_vision:Gemma4UnifiedWithTower",
        "gemma4_unified_text": f"{__name__}.gemma4:Gemma4Unified",
        "glm4": f"{__name__}.glm4:Glm4",
        "gpt_oss": f"{__name__}.gpt_oss:GptOss",
        "granite": f"{__name__}.granite:Granite",
        "granitemoehybrid": f"{__name__}.granitemoehybrid:GraniteMoeHybrid",
        "idefics3": f"{__name__}.idefics3:Idefics3",
        "lfm2": f"{__name__}.lfm2:Lfm2",
        "lfm2_moe": f"{__name__}.lfm2_moe:Lfm2Moe",
        "llama": f"{__name__}.llama:Llama",
        "ministral": f"{__name__}.mistral:Mistral",
        "ministral3": f"{__name__}.ministral3:Ministral3",
        "mistral": f"{__name__}.mistral:Mistral",
        "mistral3": f"{__name__}.mistral3:Mistral3",
        "mixtral": f"{__name__}.mixtral:Mixtral",
        "nemotron_h": f"{__name__}.nemotron_h:NemotronH",
        "olmo3": f"{__name__}.olmo3:Olmo3",
        "phi3": f"{__name__}.phi3:Phi3",
        "qwen2": f"{__name__}.qwen2:Qwen2",
        "qwen2_5_vl": f"{__name__}.qwen2_vl:Qwen25Vl",
        "qwen2_vl": f"{__name__}.qwen2_vl:Qwen2Vl",
        "qwen3": f"{__name__}.qwen3:Qwen3",
        "qwen3:embedding": f"{__name__}.qwen3_embedding:Qwen3Embedding",
        "qwen3_5": f"{__name__}.qwen3_vl:Qwen35Vl",
        "qwen3_5_moe": f"{__name__}.qwen3_vl:Qwen35VlMoe",
        "qwen3_5_moe_text": f"{__name__}.qwen3_5:Qwen35Moe",
        "qwen3_5_text": f"{__name__}.qwen3_5:Qwen35",
        "qwen3_5:mtp": f"{__name__}.qwen3_5_mtp:Qwen35VlMtp",
        "qwen3_5_moe:mtp": f"{__name__}.qwen3_5_mtp:Qwen35VlMoeMtp",
        "qwen3_5_moe_text:mtp": f"{__name__}.qwen3_5_mtp:Qwen35MoeMtp",
        "qwen3_5_text:mtp": f"{__name__}.qwen3_5_mtp:Qwen35Mtp",
        "qwen3_moe": f"{__name__}.qwen3_moe:Qwen3Moe",
        "qwen3_vl": f"{__name__}.qwen3_vl:Qwen3Vl",
        "qwen3_vl_moe": f"{__name__}.qwen3_vl:Qwen3VlMoe",
        "smollm3": f"{__name__}.smollm3:Smollm3",
        "whisper": f"{__name__}.whisper:Whisper",
    }


@hookimpl
def quickthaw_engine_parts() -> dict[str, str]:
    return {"head": f"{__name__}.with_head:with_head"}


@hookimpl
def quickthaw_dialects() -> dict[str, str]:
    names = ("llama", "phi3", "qwen2", "qwen3")
    usual = {f"gguf:{name}": f"{__name__}.{name}:{name.title()}InGguf" for name in names}
    return usual | {
        "gguf:bert": f"{__name__}.encoder_gguf:BertInGguf",
        "gguf:gemma-embedding": f"{__name__}.embedding_gemma:EmbeddingGemmaInGguf",
        "gguf:modern-bert": f"{__name__}.encoder_gguf:ModernBertInGguf",
        "gguf:nomic-bert": f"{__name__}.encoder_gguf:NomicBertInGguf",
        "gguf:deepseek2": f"{__name__}.deepseek_v3:DeepseekV3InGguf",
        "gguf:gemma2": f"{__name__}.gemma2:Gemma2InGguf",
        "gguf:gemma3": f"{__name__}.gemma3_vision:Gemma3WithMmproj",
        "gguf:gemma4": f"{__name__}.gemma4_gguf:Gemma4WithMmproj",
        "gguf:glm4": f"{__name__}.glm4:Glm4InGguf",
        "gguf:gpt-oss": f"{__name__}.gpt_oss:GptOssInGguf",
        "gguf:granite": f"{__name__}.granite:GraniteInGguf",
        "gguf:granitehybrid": f"{__name__}.granitemoehybrid:GraniteHybridInGguf",
        "gguf:granitemoe": f"{__name__}.granitemoehybrid:GraniteMoeInGguf",
        "gguf:lfm2": f"{__name__}.lfm2:Lfm2InGguf",
        "gguf:lfm2moe": f"{__name__}.lfm2_moe:Lfm2MoeInGguf",
        "gguf:mistral3": f"{__name__}.mistral3_gguf:Mistral3WithMmproj",
        "gguf:nemotron_h": f"{__name__}.nemotron_h:NemotronHInGguf",
        "gguf:nemotron_h_moe": f"{__name__}.nemotron_h:NemotronHInGguf",
        "gguf:olmo2": f"{__name__}.olmo3:Olmo3InGguf",
        "gguf:qwen2vl": f"{__name__}.qwen2_vl_gguf:Qwen2VlInGguf",
        "gguf:qwen35": f"{__name__}.qwen3_vl_gguf:Qwen35VlInGguf",
        "gguf:qwen35moe": f"{__name__}.qwen3_vl_gguf:Qwen35VlMoeInGguf",
        "gguf:qwen3moe": f"{__name__}.qwen3_moe:Qwen3MoeInGguf",
        "gguf:qwen3vl": f"{__name__}.qwen3_vl_gguf:Qwen3VlInGguf",
        "gguf:qwen3vlmoe": f"{__name__}.qwen3_vl_gguf:Qwen3VlMoeInGguf",
        "gguf:smollm3": f"{__name__}.smollm3:Smollm3InGguf",
    }
