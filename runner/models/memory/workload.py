"""How many tokens a process holds at once, from the run's own first steps where they can be read."""

import math
from dataclasses import dataclass, field
from itertools import islice

from runner.config.schema import RunConfig
from runner.data.base import PreparedData
from runner.data.packing import lay_out, share_out, split_into_packs
from runner.methods.base import Row
from runner.methods.online import OnlineMethod

SAMPLED_ROWS = 1000
SAMPLED_STEPS = 50


@dataclass(frozen=True)
class Pass:
    """The largest forward pass with gradients."""

    tokens: int
    certain_tokens: int  # 0 where the rows are not known in advance


def sequences_per_row(config: RunConfig) -> int:
    return 2 if config.rl_method.row_kind == "pairs" else 1


def share_of_step(config: RunConfig) -> int:
    """A process's rows; for a method that samples, its completions."""
    method = config.rl_method
    samples = method.num_generations if isinstance(method, OnlineMethod) else 1
    return math.ceil(config.train.batch_size * samples / config.hardware.data_parallel_size)


@dataclass
class Workload:
    longest_row: int
    longest_sequence: int
    total_steps: int | None = None
    steps: list[list[Row]] = field(default_factory=list)
    _largest: dict[tuple[int, int], int] = field(default_factory=dict)

    @classmethod
    def of(cls, config: RunConfig, data: PreparedData | None) -> "Workload":
        """Without `data`, every row is taken to be as long as allowed."""
        method, limit, total = config.rl_method, config.data.max_length, config.train.max_steps
        if data is None:
            return cls(limit * sequences_per_row(config), limit, total)
        if total is None and data.steps_per_epoch:
            total = math.ceil(round(config.train.epochs * data.steps_per_epoch, 6)) * method.updates_per_batch
        steps = []
        if total and not config.data.streaming and not isinstance(method, OnlineMethod):
            count = min(total, SAMPLED_STEPS, math.ceil(SAMPLED_ROWS / config.train.batch_size))
            steps = [method.rows(groups, limit) for groups in islice(data.batches(), count)]
        reserved = method.reserved_tokens
        return cls(data.longest_row + reserved, data.longest_sequence + reserved, total, steps)

    def whole_step(self, config: RunConfig) -> int:
        """A bound on a process's tokens in one step. KTO adds a second completion to each row."""
        method = config.rl_method
        if isinstance(method, OnlineMethod):
            prompts = math.ceil(config.train.batch_size / config.hardware.data_parallel_size)
            return prompts * (self.longest_row + (method.num_generations - 1) * method.max_completion_length)
        return share_of_step(config) * self.longest_row * (2 if method.has_statistic else 1)

    def largest_pass(self, config: RunConfig) -> Pass:
        budget = config.train.pack_tokens
        if config.engine.name == "trl":
            return self._padded(config)
        assert isinstance(budget, int)
        if not self.steps:
            return Pass(min(budget, self.whole_step(config)), 0)
        seen = self._largest_pack(budget, config.hardware.data_parallel_size)
        return Pass(seen if len(self.steps) == self.total_steps else max(seen, self.longest_row), seen)

    def _largest_pack(self, budget: int, processes: int) -> int:
        if (budget, processes) not in self._largest:
            shares = (share for rows in self.steps for share in share_out(rows, processes))
            packs = (pack for share in shares for pack in split_into_packs(share, budget))
            self._largest[budget, processes] = max(len(lay_out(pack)[0]) for pack in packs)
        return self._largest[budget, processes]

    def _padded(self, config: RunConfig) -> Pass:
        """TRL pads a micro-batch to its longest sequence, and repeats the prompt for each completion."""
        budget, per_row = config.train.pack_tokens, sequences_per_row(config)
        rows = share_of_step(config)
        if config.engine.micro_batch:
            rows = min(rows, config.engine.micro_batch)
        elif isinstance(budget, int):
            rows = min(rows, max(budget // (per_row * self.longest_sequence), 1 + config.rl_method.has_statistic))
        live = [row.keeping(lambda branch: not branch.detached) for step in self.steps for row in step]
        lengths = [row.longest for row in live if row.branches]
        longest = max(lengths) if len(self.steps) == self.total_steps else self.longest_sequence
        certain_rows = min(rows, min(map(len, self.steps[:1]), default=0) // config.hardware.world_size)
        return Pass(rows * per_row * longest, certain_rows * per_row * min(lengths, default=0))
