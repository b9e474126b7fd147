"""Drives an engine step by step."""

from collections import Counter

from treadle.events import Finished, Generated


def drain(engine):
    events = []
    while engine.busy:
        events += engine.step()
    return events


def results_of(events):
    return [event.result for event in events if isinstance(event, Finished)]


def run(engine, requests):
    """The results in order, each checked against the text that was streamed."""
    for request in requests:
        engine.submit(request)
    events = drain(engine)
    results = {event.job: event.result for event in events if isinstance(event, Finished)}
    streamed = dict.fromkeys(results, "")
    for event in events:
        if isinstance(event, Generated):
            streamed[event.job] += event.text
    assert streamed == {job: result.text for job, result in results.items()}
    assert_no_page_is_held(engine)
    return [results[job] for job in sorted(results)]


def audit_pages(pool, sequences):
    """Each page is exactly one of free, cached and held, and knows how many hold it."""
    held = Counter(page for sequence in sequences for page in sequence.pages)
    assert sorted([*pool.free, *pool.cached, *held]) == list(range(pool.size))
    assert pool.holders == [held[page] for page in range(pool.size)]
    assert all(page in pool.index for page in pool.cached)
    assert not any(page in pool.index for page in pool.free)


def assert_no_page_is_held(engine):
    pool = engine._generator.scheduler.pool
    assert pool.available == pool.size and not any(pool.holders)
