"""The packed engine's training loop, for every method."""

import logging
import math
import time

from runner.engines.job import Job
from runner.engines.optimizers import learning_rates
from runner.engines.packed.feed import DataFeed
from runner.engines.packed.setup import Engine, build_engine
from runner.errors import RunFailed
from runner.runs.stopping import stop

log = logging.getLogger(__name__)


def train(job: Job) -> None:
    config, engine = job.config, build_engine(job)
    rate_of = learning_rates(config, job.total_steps)
    done, feed_state = job.resume(engine.strategy.state)
    before_first_step = {}
    with stop.at_once():
        if config.precompute_reference and isinstance(engine.feed, DataFeed) and done < job.total_steps:
            before_first_step = engine.feed.precompute(done)
        if done == 0 and job.evaluates_at(0):
            job.recorder.evaluation(0, engine.feed.evaluate(engine.stepper))

    plans = engine.feed.steps(done, feed_state)
    with job.recorder.progress():
        for step in range(done + 1, job.total_steps + 1):
            started = time.perf_counter()
            engine.before_step(step)
            plan, preparation = next(plans)
            job.seed_step(step)
            metrics = engine.stepper.backward(plan)
            grad_norm = engine.strategy.clip()
            _check_finite(engine, step, metrics["loss"], grad_norm)
            engine.strategy.update(rate_of(step))
            timing = {"grad_norm": grad_norm, "lr": rate_of(step), "seconds": time.perf_counter() - started}
            job.recorder.step(
                step, {"rows": plan.counts["rows"], **metrics, **timing, **preparation, **before_first_step}
            )
            before_first_step = {}
            if job.evaluates_at(step):
                job.recorder.evaluation(step, engine.feed.evaluate(engine.stepper))
            job.finish_step(step, engine.strategy.state, engine.feed.state)
    job.save_final(engine.strategy.scorer.model, engine.strategy.final_weights())


def _check_finite(engine: Engine, step: int, loss: float, grad_norm: float) -> None:
    if math.isfinite(loss) and math.isfinite(grad_norm):
        return
    if math.isfinite(loss) and engine.strategy.skips_overflows:
        log.warning("Step %d overflowed in fp16 and is skipped, and the loss scale is halved.", step)
        return
    raise RunFailed(
        f"Step {step} is not finite (loss {loss}, gradient norm {grad_norm}), so the run stopped before its update. "
        "Try a lower train.lr, or a wider hardware.dtype."
    )
