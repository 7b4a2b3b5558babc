"""The packed engine's training loop, for every method."""

import logging
import math
import time
from contextlib import closing

from runner.core.errors import RunFailed
from runner.core.signals import stop
from runner.engines.job import Job
from runner.engines.packed.feed import PackedDataFeed
from runner.engines.packed.images import log_image_counts
from runner.engines.packed.setup import Engine, build_engine
from runner.engines.packed.shrinking import ShrinkingPacks
from runner.engines.schedule import schedule_factor

log = logging.getLogger(__name__)


def train(job: Job) -> None:
    """Build the engine, take the run's steps, and save the model."""
    engine = build_engine(job)
    with closing(engine.feed):
        _take_steps(job, engine)
    log_image_counts(engine.strategy.scorer, job.world)
    job.save_final(engine.strategy.scorer.model, engine.strategy.state, engine.strategy.gather_weights)


def _take_steps(job: Job, engine: Engine) -> None:
    """Resume from the newest checkpoint, and take the steps that are left."""
    feed = engine.feed
    state = engine.strategy.state
    optimizer = job.run.optimizer
    factor = schedule_factor(optimizer.schedule, job.total_steps)
    passes = engine.strategy.passes
    # One process repeats a step in place. Several are started again, by way of `job.recovery`.
    shrinks_in_place = job.run.packed.shrinks_packs and job.world.size == 1
    backward = ShrinkingPacks(engine.stepper, engine.planner, job.run.recompute, may_shrink=shrinks_in_place)

    passes.begin_phase()
    done, feed_state = job.resume(state)
    job.recovery.track(state, done, feed.state_after)
    precompute_metrics = {}
    passes.begin_phase(may_sample=True)
    with stop.interruptible():
        if job.run.packed.precompute_reference and isinstance(feed, PackedDataFeed) and done < job.total_steps:
            precompute_metrics = feed.precompute(done)
        if done:
            engine.before_step(done)
        has_updated = any(factor(earlier) for earlier in range(done))
        engine.set_policy_at_start(not has_updated)
        job.evaluate_start_if_due(lambda: job.recorder.evaluation(done, feed.evaluate()))

    plans = feed.steps(done, feed_state)
    with job.recorder.progress():
        for step in job.steps(done):
            started = time.perf_counter()
            lr = optimizer.learning_rate * factor(step - 1)
            engine.before_step(step)
            passes.begin_phase(may_sample=True)
            with job.saving_if_rollout_fails(step - 1, state, feed.state):
                plan, feed_metrics = next(plans)

            job.seed_step(step)
            passes.begin_phase()
            metrics = backward(plan)
            passes.begin_phase()
            grad_norm = engine.strategy.clip()
            _check_finite(engine, step, metrics["loss"], grad_norm)
            feed.before_update(step)
            job.recovery.begin_update()
            engine.strategy.update(lr)
            if lr:  # a warm-up begins at 0
                engine.set_policy_at_start(False)

            update_metrics = {"grad_norm": grad_norm, "lr": lr, "seconds": time.perf_counter() - started}
            rows = round(plan.counts["rows"])  # the fractions of a list's pairs add up to one row
            metrics_line = {"rows": rows, **metrics, **update_metrics, **feed_metrics, **precompute_metrics}
            job.recovery.record_step(step, metrics_line)
            precompute_metrics = {}
            with job.saving_if_rollout_fails(step, state, feed.state):
                feed.check_step(step, metrics)
                if job.should_evaluate(step):
                    passes.begin_phase(may_sample=True)
                    job.recorder.evaluation(step, feed.evaluate())
                    passes.begin_phase()
            job.finish_step(step, state, feed.state)


def _check_finite(engine: Engine, step: int, loss: float, grad_norm: float) -> None:
    """Raise RunFailed if the loss or the gradient is not finite, unless fp16's loss scaling will skip the step."""
    if math.isfinite(loss) and math.isfinite(grad_norm):
        return
    if math.isfinite(loss) and engine.strategy.skips_overflows:
        log.warning("Step %d overflowed in fp16 and is skipped, and the loss scale is halved.", step)
        return
    raise RunFailed(
        f"Step {step} is not finite (loss {loss}, gradient norm {grad_norm}), so the run stopped before its update. "
        "Try a lower train.lr, or a wider hardware.dtype."
    )
