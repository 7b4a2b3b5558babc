"""Where each step's work comes from, on either engine: from the data, or from completions that the policy samples."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from statistics import fmean
from typing import Any, Generic, TypeVar

from runner.core.errors import RunFailed, RunInterrupted
from runner.core.group import Group
from runner.engines.job import Job
from runner.engines.packed.collapse import CollapseWatch
from runner.engines.parallel.world import World
from runner.engines.steps import eval_batches
from runner.methods.online import OnlineMethod
from runner.rewards.samples import Sample, SignalWatch, append_samples, reward_metrics
from runner.rollout.limits import RolloutFailed, RolloutInterrupted

log = logging.getLogger(__name__)

T = TypeVar("T")
Work = TypeVar("Work")  # what an engine makes of a step's rows: packs, or padded batches
Metrics = dict[str, float]
TRAINING, EVALUATION = 0, 1


class Feed(ABC, Generic[Work]):
    def __init__(self, job: Job) -> None:
        self.job = job

    @abstractmethod
    def steps(self, done: int, state: Any = None) -> Iterator[tuple[Work, Metrics]]:
        """The work of each step after `done`, with metrics of what went into it."""

    @abstractmethod
    def evaluate(self) -> Metrics: ...

    def state(self) -> Any:
        """JSON, equal on every process, that `steps` needs in order to continue after the last step taken."""
        return None

    def check_step(self, step: int, metrics: Metrics) -> None:
        """Raise `RolloutFailed` if a finished step's metrics show that the run cannot learn from this feed."""

    def close(self) -> None:
        """Stops what the feed started. Every process calls it, also after an error."""

    def train_batches(self, done: int) -> Iterator[list[Group]]:
        return islice(self.job.data.batches(done), self.job.total_steps - done)

    def eval_batches(self) -> Iterator[list[Group]]:
        return eval_batches(self.job.data, self.job.run.steps.batch_size)


class OnlineFeed(Feed[Work]):
    """One rollout for every `num_iterations` steps. A subclass samples it and makes its engine's work of it."""

    def __init__(self, job: Job, method: OnlineMethod, reward_names: Sequence[str]) -> None:
        super().__init__(job)
        self.method, self.reward_names, self.done = method, reward_names, 0
        self._watch = SignalWatch(method)
        self._collapse = CollapseWatch(method)
        # The first step and the groups of the rollout after this one, for a feed that sets `looks_ahead`.
        self.looks_ahead = False
        self.upcoming: tuple[int, list[Group]] | None = None
        held_out = len(job.data.eval)
        self.eval_prompts, self.eval_size = method.evaluation_size(held_out)
        if held_out * (method.num_generations_eval or method.num_generations) > self.eval_prompts * self.eval_size:
            log.info(
                "Each evaluation takes %d of the %d held-out prompts, in groups of %d. "
                "rl_method.max_eval_completions=null lifts that limit.",
                *(self.eval_prompts, held_out, self.eval_size),
            )

    @abstractmethod
    def roll_out(self, groups: Sequence[Group]) -> tuple[Work, list[list[Sample]], Metrics]:
        """This process's work, and every group's rewarded samples."""

    @abstractmethod
    def sample_held_out(self) -> tuple[list[list[Sample]], Metrics]:
        """`eval_size` for each row of `eval_batches`, from the same random numbers every time."""

    @abstractmethod
    def stored_rollout(self) -> list[Any]:
        """The last rollout as JSON, with one item for each completion."""

    @abstractmethod
    def restored_rollout(self, stored: list[Any]) -> Work: ...

    def steps(self, done: int, state: Any = None) -> Iterator[tuple[Work, Metrics]]:
        self.done, updates = done, self.method.num_iterations
        batches = self.job.data.batches(-(-done // updates))
        if state:
            work, prompts = self.restored_rollout(state), len(state) // self.method.num_generations
        while True:
            metrics: Metrics = {}
            if self.done % updates == 0:
                groups = self.upcoming[1] if self.upcoming else next(batches)
                following = self.done + updates + 1
                is_wanted = self.looks_ahead and following <= self.job.total_steps
                self.upcoming = (following, next(batches)) if is_wanted else None
                work, samples, metrics = self.roll_out(groups)
                metrics, prompts = metrics | reward_metrics(self.method, self.reward_names, samples), len(groups)
                self._watch(self.done + 1, metrics)
                if self.job.world.is_first:
                    prompt = groups[0].extras["prompt"]
                    append_samples(self.job.folder.samples_file, self.done + 1, prompt, self.reward_names, samples[0])
            self.done += 1
            yield work, metrics | {"rows": prompts}

    def check_step(self, step: int, metrics: Metrics) -> None:
        self._collapse.check(step, metrics)

    def state(self) -> Any:
        """The rollout, while it has updates left: the policy that sampled it is gone."""
        return self.stored_rollout() if self.done % self.method.num_iterations else None

    def evaluate(self) -> Metrics:
        self.done = max(self.done, self.job.done)  # a resumed run may evaluate before its first step
        samples, metrics = self.sample_held_out()
        return metrics | reward_metrics(self.method, self.reward_names, samples)

    def eval_batches(self) -> Iterator[list[Group]]:
        """Each samples about as many completions as a step does."""
        size = self.job.run.steps.batch_size * max(self.method.num_generations // self.eval_size, 1)
        for start in range(0, self.eval_prompts, size):
            yield [self.job.data.eval[row] for row in range(start, min(start + size, self.eval_prompts))]

    def seeds(self, purpose: int, step: int, rows: Iterable[int]) -> list[list[int]]:
        return [[self.job.run.steps.seed, purpose, step, row] for row in rows]


def raise_on_any_rank(world: World, work: Callable[[], T]) -> T:
    """Every process calls it. If `work` fails or is stopped on any, all raise, and so can still save together."""
    error = None
    try:
        result = work()
    except RunFailed as caught:
        error = caught
    own = None if error is None else (isinstance(error, RunInterrupted), str(error))
    if failures := [failure for failure in world.gather(own) if failure]:
        was_stopped, message = min(failures)
        raise (RolloutInterrupted if was_stopped else RolloutFailed)(message) from error
    return result


def logged_means(per_process: Iterable[Mapping[str, list[float]]]) -> Metrics:
    """Of what the rewards passed to `log_metric`."""
    values: dict[str, list[float]] = defaultdict(list)
    for logged in per_process:
        for name, more in logged.items():
            values[f"logged/{name}"] += more
    return {name: fmean(value) for name, value in values.items()}
