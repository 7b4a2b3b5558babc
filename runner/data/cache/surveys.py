"""Keeps the survey of a source's scores in the cache, so that the jobs of a race read the source for it only once."""

from dataclasses import asdict
from pathlib import Path

from runner.data.cache.store import load_or_build_entry
from runner.data.lists.survey import Survey, survey
from runner.data.sources import Source


def cached_survey(source: Source, cache_dir: Path) -> Survey:
    """Return the survey of a source. That of a stream is taken anew, as it covers only the first rows."""
    if source.spec.streaming:
        return survey(source)
    _, summary = load_or_build_entry(cache_dir, "survey", source.identity([]), lambda _: asdict(survey(source)))
    return Survey(**summary)
