"""Chooses the sizes of a run that are `auto`: its packs, recomputed layers and held tokens."""

from bisect import bisect_right
from dataclasses import dataclass

from runner.check.memory.estimate import MemoryEstimate, estimate
from runner.check.memory.host import NO_HOST_LIMIT, HostLimit, estimate_host
from runner.check.memory.loading import including_loading
from runner.check.memory.workload import PassSize, Workload, expected_detached_pass
from runner.config.schema import RunConfig
from runner.models.shape import ModelShape

# A CPU gains nothing from long packs; a GPU needs them to keep busy.
PREFERRED_PACK_TOKENS = {"cpu": 1024, "cuda": 16384}
# A GPU is still busy with packs of this size, so they shrink to it before a layer is recomputed.
SMALLEST_BUSY_PACK_TOKENS = 4096
# How much of the memory `auto` may plan to fill. Other programs share a CPU's.
AUTO_SHARE = {"cpu": 0.6, "cuda": 0.9}
# And how much to fill with activations that could be computed again. A miss here would end a run that had room.
SPARE_SHARE = {"cpu": 0.5, "cuda": 0.8}


def default_pack_tokens(config: RunConfig, workload: Workload) -> int:
    """Return the pack size for a run whose memory cannot be estimated."""
    return max(workload.smallest_pack(config), PREFERRED_PACK_TOKENS[config.hardware.device])


def _is_free_to_recompute(config: RunConfig) -> bool:
    """True if the number of layers that checkpointing recomputes is still to be chosen."""
    return config.train.recomputed_layers == "auto" and config.chooses_recomputed_layers


@dataclass(frozen=True)
class Sizer:
    """Chooses the sizes that are `auto`, and estimates a run's memory with them."""

    shape: ModelShape
    workload: Workload
    available: float  # bytes for one process; 0: not known
    other_models: float = 0  # bytes of the reward models, the teacher and vLLM on the same device
    host_limit: HostLimit = NO_HOST_LIMIT

    def resolve_sizes(self, config: RunConfig) -> RunConfig:
        """Return the config with its `auto` pack size, recomputed layers and held tokens chosen, in that order.

        Each gets the memory that the earlier ones leave.
        """
        if config.train.pack_tokens == "auto" and config.engine.name == "packed":
            config = config.with_train(pack_tokens=self._auto_pack_tokens(config))
        if _is_free_to_recompute(config):
            config = config.with_train(recomputed_layers=self._auto_recomputed_layers(config))
        if config.train.held_tokens == "auto" and config.holds_packs:
            config = config.with_train(held_tokens=self._auto_held_tokens(config))
        return config

    def estimate(self, config: RunConfig) -> MemoryEstimate:
        """Resolve the config's `auto` sizes, and return its memory estimate."""
        config = self.resolve_sizes(config)
        largest = self.workload.largest_pass(config, expected_detached_pass(config, self.shape))
        training = estimate(config, self.shape, self.workload, largest, self.other_models)
        return including_loading(training, config, self.shape, self.other_models)

    def exceeds_machine(self, config: RunConfig) -> bool:
        """True if a GPU run needs more host memory than this machine has."""
        host = estimate_host(config, self.shape, self.workload)
        return host is not None and host.total > self.host_limit.present

    def _auto_pack_tokens(self, config: RunConfig) -> int:
        """Return the preferred pack size, or the largest that fits, and at least the longest row.

        Only a list of answers may be longer than the pack, and only if it does not fit, since its parts run twice.
        """
        device = config.hardware.device
        workload = self.workload
        preferred = PREFERRED_PACK_TOKENS[device] * config.hardware.context_parallel
        if not self.available:
            return default_pack_tokens(config, workload)

        def total(tokens: int) -> float:
            """Return the peak bytes with packs of this size."""
            return estimate(config, self.shape, workload, PassSize(tokens, 0), self.other_models).total

        # The estimate is linear in the tokens, but for the parts that take turns.
        step_tokens = workload.step_tokens(config)
        fitting = bisect_right(
            range(1, max(preferred, step_tokens) + 1), AUTO_SHARE[device] * self.available, key=total
        )
        if config.rl_method.has_statistic:  # one pack a step spares KTO a second pass over its prompts
            whole_step = workload.largest_pass(config.with_train(pack_tokens=step_tokens)).tokens
            would_recompute = config.holds_packs and self._would_recompute(config, whole_step)
            if whole_step <= fitting and not would_recompute:
                wanted = step_tokens  # no step could fill a larger pack
                if preferred <= fitting:
                    wanted = max(step_tokens, preferred)
                return max(workload.longest_row, min(wanted, fitting))
        tokens = min(preferred, fitting)
        if device == "cuda" and tokens:  # FlexAttention pads to a power of two
            tokens = 1 << (tokens.bit_length() - 1)
        if config.hardware.strategy == "ddp":  # a sharded model's weights or gradients would travel for each pack
            smallest = SMALLEST_BUSY_PACK_TOKENS * config.hardware.context_parallel
            while tokens // 2 >= smallest and self._would_recompute(config, min(tokens, step_tokens)):
                tokens //= 2
        return max(workload.smallest_pack(config), min(workload.longest_row, fitting), tokens)

    def _would_recompute(self, config: RunConfig, tokens: int) -> bool:
        """True if `recomputed_layers=auto` would have to recompute a layer in a pass of this many tokens."""
        return _is_free_to_recompute(config) and not self._has_room(config.with_train(recomputed_layers=0), tokens)

    def _has_room(self, config: RunConfig, tokens: int) -> bool:
        """True if a pass of this many tokens stays within `SPARE_SHARE` of the available memory."""
        total = estimate(config, self.shape, self.workload, PassSize(tokens, 0), self.other_models).total
        return total <= SPARE_SHARE[config.hardware.device] * self.available

    def _fitting_tokens(self, config: RunConfig) -> int:
        """Return the most tokens of a step whose activations leave memory to spare."""
        sizes = range(1, self.workload.step_tokens(config) + 1)
        return bisect_right(sizes, False, key=lambda tokens: not self._has_room(config, tokens))

    def _auto_held_tokens(self, config: RunConfig) -> int:
        """Return the most tokens whose autograd graphs fit while KTO's KL is computed, or 0 if one pack or fewer."""
        fitting = self._fitting_tokens(config)
        pack_tokens = int(config.train.pack_tokens)
        if fitting > pack_tokens:
            return fitting
        if expected_detached_pass(config, self.shape) and pack_tokens < self.workload.step_tokens(config):
            return pack_tokens  # the memory of one pack holds the trained tokens of several
        return 0

    def _auto_recomputed_layers(self, config: RunConfig) -> int | str:
        """Return the number of recomputed layers that leaves memory to spare for the least arithmetic, or "all"."""
        held = 0
        if config.holds_packs and isinstance(config.train.held_tokens, int):
            held = config.train.held_tokens
        tokens = min(max(int(config.train.pack_tokens), held), self.workload.step_tokens(config))
        count = self._fewest_recomputed_layers(config, tokens)

        if config.holds_packs and config.train.held_tokens == "auto":
            # More recomputed layers make room to hold more of KTO's step, which spares its prompts a second pass.
            # Each further layer makes more room than the one before, so the best number is at one of the two ends.
            unlimited = config.with_train(held_tokens=self.workload.step_tokens(config))
            whole_step = self.workload.largest_pass(unlimited, expected_detached_pass(config, self.shape)).tokens
            to_hold_all = max(self._fewest_recomputed_layers(config, whole_step), count)
            count = min(count, to_hold_all, key=lambda layers: self._repeated_share(config, layers, whole_step))
        if count == self.shape.layers:
            return "all"
        return count

    def _fewest_recomputed_layers(self, config: RunConfig, tokens: int) -> int:
        """Return the fewest recomputed layers with which this many tokens leave memory to spare, or else all."""
        for count in range(self.shape.layers):
            if self._has_room(config.with_train(recomputed_layers=count), tokens):
                return count
        return self.shape.layers

    def _repeated_share(self, config: RunConfig, layers: int, whole_step: int) -> float:
        """Return the share of its forward pass that a KTO step repeats: these layers, and the prompts not held."""
        held = self._fitting_tokens(config.with_train(recomputed_layers=layers))
        return layers / self.shape.layers + self.workload.prompt_share * max(1 - held / whole_step, 0)
