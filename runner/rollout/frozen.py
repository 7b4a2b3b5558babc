"""A generator for a model that is not being trained."""

import math
from typing import Any

from runner.models.adapters.attaching import virtual_tokens
from runner.models.fusion.linear import fuse_lora
from runner.rollout.generator import Generator
from runner.rollout.native.fallback import verified_generator
from runner.rollout.native.generator import NativeGenerator
from runner.scoring.frozen import PACK_TOKENS, FrozenScorer


def frozen_generator(model: Any) -> Generator:
    """Return a generator for any language model that transformers and peft can run.

    Pass the model's `FrozenScorer` instead, if it has one already.
    """
    frozen = model
    if not isinstance(model, FrozenScorer):
        frozen = FrozenScorer(model, model.dtype, "The model")
    scorer = frozen.scorer
    fuse_lora(scorer.model)  # so that its adapter can be prepared for decoding

    generator = verified_generator(NativeGenerator(scorer, PACK_TOKENS))
    positions = getattr(scorer.plain_model.config.get_text_config(), "max_position_embeddings", None)
    generator.context = (positions or math.inf) - virtual_tokens(scorer.model)
    return generator
