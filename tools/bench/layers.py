"""The linear layers and experts of public models, and seeded random draws of products from them."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

MOST_TOKENS = 8192
SHARDS = (1, 2, 4, 8)
TUNING_SEED, PUBLISHED_SEED = 1, 10


class Model(NamedTuple):
    """By the names in its config.json."""

    hidden_size: int
    intermediate_size: int  # of an expert, if all of the model's are
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int = 128

    def layers(self, shards: int) -> Iterator[tuple[int, int]]:
        """N and K of one shard of fused q, k and v, of o, of fused gate and up, and of down."""
        if self.num_attention_heads % shards == 0:
            queries = self.num_attention_heads // shards * self.head_dim
            yield queries + 2 * math.ceil(self.num_key_value_heads / shards) * self.head_dim, self.hidden_size
            yield self.hidden_size, queries
        yield 2 * self.intermediate_size // shards, self.hidden_size
        yield self.hidden_size, self.intermediate_size // shards


class LatentAttentionModel(Model):
    """Queries pass through 1536 values, and keys and values through 512 and 64 rotary ones."""

    def layers(self, shards: int) -> Iterator[tuple[int, int]]:
        heads = self.num_attention_heads // shards
        yield from [(1536 + 512 + 64, self.hidden_size), (heads * 192, 1536), (heads * 256, 512)]
        yield from list(super().layers(shards))[1:]


MODELS = {
    "Llama-2-7B": Model(4096, 11008, 32, 32),
    "Llama-2-13B": Model(5120, 13824, 40, 40),
    "Llama-3.2-1B": Model(2048, 8192, 32, 8, 64),
    "Llama-3.2-3B": Model(3072, 8192, 24, 8),
    "Llama-3.1-8B": Model(4096, 14336, 32, 8),
    "Llama-3.1-70B": Model(8192, 28672, 64, 8),
    "Mistral-Nemo-12B": Model(5120, 14336, 32, 8),
    "Mistral-Small-24B": Model(5120, 32768, 32, 8),
    "Qwen2.5-1.5B": Model(1536, 8960, 12, 2),
    "Qwen2.5-7B": Model(3584, 18944, 28, 4),
    "Qwen2.5-32B": Model(5120, 27648, 40, 8),
    "Qwen2.5-72B": Model(8192, 29568, 64, 8),
    "Qwen3-4B": Model(2560, 9728, 32, 8),
    "Qwen3-14B": Model(5120, 17408, 40, 8),
    "Qwen3-32B": Model(5120, 25600, 64, 8),
    "Gemma-2-9B": Model(3584, 14336, 16, 8, 256),
    "Gemma-3-27B": Model(5376, 21504, 32, 16),
    "Phi-4": Model(5120, 17920, 40, 10),
    "gpt-oss-120b": Model(2880, 2880, 64, 8, 64),
    "DeepSeek-V3": LatentAttentionModel(7168, 18432, 128, 128),
}
# The count of experts, top-k, the hidden size and an expert's intermediate size, of which some have one GPU's shard.
_TUNING_EXPERTS = {
    "qwen3": (128, 8, 2048, 768),  # Qwen3-30B-A3B
    "gpt_oss": (32, 4, 2880, 2880),  # gpt-oss-20b
    "deepseek": (256, 8, 7168, 2048 // 8),  # DeepSeek-V3
    "mixtral": (8, 2, 4096, 14336 // 2),  # Mixtral-8x7B
    "qwen3_next": (512, 10, 2048, 512 // 2),  # Qwen3-Next-80B-A3B
    "olmoe": (64, 8, 2048, 1024),  # OLMoE-1B-7B
}
_OTHER_EXPERTS = {
    "deepseek_v4": (256, 6, 4096, 2048 // 4),  # DeepSeek-V4-Flash
    "ernie": (64, 6, 2560, 1536),  # ERNIE-4.5-21B-A3B
    "glm_air": (128, 8, 4096, 1408),  # GLM-4.5-Air
    "jamba": (16, 2, 4096, 14336 // 4),  # Jamba-v0.1
    "kimi_linear": (256, 8, 2304, 1024 // 2),  # Kimi-Linear-48B-A3B
    "lfm2": (32, 4, 2048, 1792),  # LFM2-8B-A1B
    "minimax": (256, 8, 3072, 1536 // 4),  # MiniMax-M2
    "mistral4": (128, 4, 4096, 2048 // 2),  # Mistral-Small-4
    "phi": (16, 2, 4096, 6400 // 2),  # Phi-3.5-MoE
    "qwen1_5": (60, 4, 2048, 1408),  # Qwen1.5-MoE-A2.7B
    "qwen3_5": (256, 8, 2048, 512),  # Qwen3.5-35B-A3B
    "solar": (128, 8, 4096, 1280 // 2),  # Solar-Open-100B
}
EXPERTS = _TUNING_EXPERTS | _OTHER_EXPERTS


def draw_experts(seed: int) -> list[str]:
    """The tuning seed has the layers on which the choice of kernels is tuned, and any other as many of the rest."""
    return sorted(random.Random(seed).sample(list(_TUNING_EXPERTS if seed == TUNING_SEED else _OTHER_EXPERTS), 6))


def draw(seed: int | str, count: int, multiple: int = 16) -> list[tuple[int, int, int]]:
    """M, N and K. Each takes a layer at random of those whose N and K are such multiples, whole or sharded.

    M is log-uniform from 1 to MOST_TOKENS. Each has an equal stretch of that scale to itself, so that no draw lacks
    any range of M.
    """
    generator = random.Random(seed)
    layers = [layer for model in MODELS.values() for shards in SHARDS for layer in model.layers(shards)]
    layers = [(n, k) for n, k in layers if n % multiple == k % multiple == 0]
    tokens = (round(MOST_TOKENS ** ((index + generator.random()) / count)) for index in range(count))
    return [(m, *generator.choice(layers)) for m in tokens]
