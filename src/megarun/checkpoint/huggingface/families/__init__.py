"""What each of transformers' model classes reads from config.json, and what its code fixes.

Reading and exporting both follow these tables.
"""

from megarun.checkpoint.huggingface.families import (
    deepseek,
    deepseek_v4,
    dense,
    forks,
    hybrids,
    moe,
    muse_spark,
    qwen4,
    varied,
)

# An export becomes the first of these that computes the same thing.
_IN_ORDER = (
    *(dense.GPT2, dense.LLAMA, dense.MISTRAL, dense.QWEN2, dense.QWEN3, dense.MINISTRAL),
    *(dense.NEMOTRON, dense.GEMMA, dense.GEMMA2, dense.STARCODER2, moe.MIXTRAL),
    *(moe.QWEN2_MOE, moe.QWEN3_MOE, deepseek.DEEPSEEK_V2, deepseek.DEEPSEEK_V3),
    *(dense.GEMMA3, dense.MINISTRAL3, dense.EXAONE4, dense.ERNIE, dense.BLOOM, dense.FALCON),
    *(deepseek.GLM4_MOE, deepseek.GLM4_MOE_LITE, deepseek.HY_V3, deepseek.EXAONE_MOE),
    *(moe.ERNIE_MOE, moe.OLMOE, moe.MINIMAX_M2, moe.GPT_OSS, moe.LLAMA4),
    *(hybrids.QWEN3_5, hybrids.QWEN3_NEXT, hybrids.QWEN3_5_MOE, hybrids.NEMOTRON_H),
    *(forks.SEED_OSS, forks.SMOLLM3, forks.OLMO3, forks.PHI3, forks.GLM4, forks.GRANITE),
    *(forks.GPT_BIGCODE, forks.GPT_NEOX, deepseek.DEEPSEEK_V32, deepseek.GLM_MOE_DSA),
    *(hybrids.FALCON_H1, varied.MIMO_V2_FLASH, varied.GEMMA4, varied.BEAM, varied.STEP3P5),
    *(forks.APERTUS, hybrids.KIMI_LINEAR, deepseek_v4.DEEPSEEK_V4),
    *(qwen4.QWEN4_EXP, qwen4.QWEN4_MOE, qwen4.QWEN4),
    *(dense.MIMO, dense.BAICHUAN, deepseek.KIMI_K2, deepseek.SARVAM_MLA, deepseek.SARVAM_MOE),
    *(deepseek.BAILING_MOE_V2, deepseek.BAILING_MOE, muse_spark.MUSE_SPARK),
)
FAMILIES = {family.model_type: family for family in _IN_ORDER}
FAMILIES["falcon, two norms"] = dense.FALCON_TWO_NORMS
