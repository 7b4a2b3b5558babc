"""A trained reward model as a reward function."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoTokenizer

from runner.config.schema import AdapterConfig, ModelConfig, RunConfig
from runner.data.packing import build_pack, common_prefix, split_into_packs
from runner.data.render import Renderer
from runner.data.tokenizer import leading_ids, stop_token_ids
from runner.errors import Refusal
from runner.methods.base import Branch, Row
from runner.methods.reward import Reward
from runner.models.loading import compute_dtype, load_base, settle_padding
from runner.models.probe import probe
from runner.models.scorer import Scorer
from runner.models.start import Start, read_json, trained_folder

log = logging.getLogger(__name__)

PACK_TOKENS = 4096


class RewardModel:
    """Loads on the quantized base that it was trained on, and reads text with its own tokenizer and template."""

    def __init__(self, folder: Path, config: RunConfig, device: torch.device) -> None:
        trained = trained_folder(str(folder), "rl_method.rewards")[1]
        is_adapter = (folder / "adapter_config.json").is_file()
        start = Start(str(folder), None)
        if is_adapter:
            stored = read_json(folder / "adapter_config.json")
            start = Start(stored["base_model_name_or_path"], stored.get("revision"))
        settings = RunConfig(
            model=ModelConfig(path=start.base, trust_remote_code=config.model.trust_remote_code),
            adapter=trained.adapter if trained and is_adapter else AdapterConfig(),
            rl_method=Reward(),
            hardware=config.hardware,
        )
        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.model.trust_remote_code)
        self._renderer = Renderer(self.tokenizer)
        self._leading, self._stops = leading_ids(self.tokenizer), stop_token_ids(self.tokenizer)
        with torch.random.fork_rng(devices=[]):
            model = load_base(settings, start, device, attention="eager")
            settle_padding(model, self.tokenizer)
            model = PeftModel.from_pretrained(model, str(folder)) if is_adapter else model
        self.scorer = Scorer(model.requires_grad_(False), device, compute_dtype(config)).eval()
        self.packs = True
        try:
            probe(self.scorer)
        except Refusal:
            log.warning("The reward model %s cannot be packed, so it scores one completion at a time.", folder)
            self.scorer.plain_model.set_attn_implementation("eager")
            self.packs = False

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **_: Any) -> list[float]:
        sequences = [self._encode(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
        if not self.packs:
            return [float(self.scorer(torch.tensor([ids], device=self.scorer.device))[0]) for ids in sequences]
        rows = []
        for index, ids in enumerate(sequences):
            shared = min(
                common_prefix(ids, other) for other, p in zip(sequences, prompts, strict=True) if p == prompts[index]
            )
            rows.append(Row(ids[:shared], [Branch("scored", ids[shared:], values={"index": index})]))
        scores = [0.0] * len(rows)
        for part in split_into_packs(rows, PACK_TOKENS, self.scorer.rope):
            pack = build_pack(part, pool_before=self.scorer.pool_before)
            role, values = pack.roles["scored"], self.scorer(pack)[0].tolist()
            for branch, target in zip(role.branches, role.target, strict=True):
                scores[int(branch.values["index"])] = values[target]
        return scores

    def _encode(self, prompt: Any, completion: Any) -> list[int]:
        """As the model's training data was: with one BOS, and a terminator."""
        is_chat = not isinstance(prompt, str)
        text = self._renderer.text(prompt + completion, {}) if is_chat else prompt + completion
        ids = self.tokenizer(text, add_special_tokens=False)["input_ids"]
        if not is_chat and ids[: len(self._leading)] != self._leading:
            ids = self._leading + ids
        is_terminated = any(token in self._stops for token in ids[-7 if is_chat else -1 :])
        return ids if is_terminated else [*ids, self.tokenizer.eos_token_id]
