"""Drives an engine step by step."""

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


def assert_no_page_is_held(engine):
    pool = engine._generator.scheduler.pool
    assert pool.available == pool.size and not any(pool.holders)
