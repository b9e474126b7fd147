"""Placing, moving and rerunning jobs. The replicas are real engines, in this process instead of Ray's."""

from collections import Counter
from contextlib import closing

import pytest

from network.serving import follow, results_of
from treadle import OptionError, Request
from treadle.events import Failed, Finished, Generated, Placed, Queued, Ready, Waiting
from treadle.network.replicas import source
from treadle.network.replicas.actor import Actor
from treadle.network.replicas.cluster import share_of
from treadle.network.replicas.routing import Router, prefix_of
from treadle.network.replicas.source import Replicas
from treadle.options import Options


class InProcess:
    def __init__(self):
        self.dead = set()
        self._actors = []

    def start(self, model, options, count):
        self._actors = [Actor(model, options) for _ in range(count)]
        return [self._link(number, actor) for number, actor in enumerate(self._actors, 1)]

    def stop(self):
        for actor in self._actors:
            actor.exchange([("close", ())])

    def _link(self, number, actor):
        async def link(commands):
            if number in self.dead:
                raise ConnectionError("killed")
            return actor.exchange(commands)

        return link


@pytest.fixture(autouse=True)
def quick_exchanges(monkeypatch):
    monkeypatch.setattr(source, "EXCHANGE_S", 0.002)


def replicas(model, cluster, **options):
    return closing(Replicas(model, Options(threads=1, **options), 2, cluster))


def about(topic, question):
    return Request(prompt=f"Here is a long document about {topic}. " * 12 + f"Question {question}?")


def test_groups_stay_together_however_the_file_mixes_them():
    prefixes = [prefix_of(about(topic, question)) for question in range(8) for topic in "ABCD"]
    places = Router().place(prefixes, {1: 0, 2: 0})
    assert all(len(set(places[group::4])) == 1 for group in range(4))
    assert Counter(places) == {1: 16, 2: 16}


def test_a_later_job_follows_its_prefix_unless_that_replica_has_far_more_than_its_share():
    router = Router()
    (home,) = router.place([prefix_of(about("A", 0))], {1: 5, 2: 0})
    assert router.place([prefix_of(about("A", 1))], {1: 0, 2: 3}) == [home] == [2]
    assert router.place([prefix_of(about("B", 1))], {1: 0, 2: 3}) == [1]
    assert router.place([prefix_of(about("A", 2))], {1: 0, 2: 30}) == [1]


def test_one_replica_dies_and_each_job_ends_once_with_the_tokens_of_a_local_run(tiny_model, engine):
    requests = [Request(prompt=f"Dying {index % 3}", max_new_tokens=60, n=2) for index in range(6)]
    cluster, homes, texts = InProcess(), {}, {}

    def watch(event):
        if type(event) is Placed:
            homes[event.job] = event.replica
        elif type(event) is Waiting and event.restarted:
            texts.pop(event.job, None)
        elif type(event) is Generated:
            texts[event.job] = texts.get(event.job, "") + event.text
            if homes[event.job] == 2:
                cluster.dead.add(2)

    with replicas(tiny_model, cluster, max_batch=2) as both:
        for request in requests:
            both.submit(request)
        events = follow(both, 12, watch)
    results, local = results_of(events), engine.generate(requests)
    for kind in (Queued, Finished):
        assert sorted(event.job for event in events if type(event) is kind) == list(range(1, 13))
    assert [each.token_ids for each in results] == [each.token_ids for each in local]
    assert [texts[job] for job in range(1, 13)] == [each.text for each in local]
    rerun = [each for each in results if each.retries]
    assert rerun and all((each.replica, each.faults) == (1, ["replica"]) for each in rerun)
    assert [event.replicas for event in events if type(event) is Ready] == [2]


def test_an_idle_replica_takes_waiting_work(tiny_model, engine):
    lengths = [("Slow", 40)] * 6 + [("Quick", 1)] * 6
    requests = [
        Request(id=str(index), prompt=about(topic, index).prompt, max_new_tokens=length)
        for index, (topic, length) in enumerate(lengths)
    ]
    with replicas(tiny_model, InProcess(), max_batch=1) as both:
        for request in requests:
            both.submit(request)
        events = follow(both, 12)
    first_homes = {event.job: event.replica for event in reversed(events) if type(event) is Placed}
    assert len({first_homes[job] for job in range(1, 7)}) == 1
    assert {result.replica for result in results_of(events)[:6]} == {1, 2}
    assert [each.token_ids for each in results_of(events)] == [
        each.token_ids for each in engine.generate(requests)
    ]


def test_a_pause_goes_with_a_job_to_its_next_replica(tiny_model):
    cluster, homes = InProcess(), []

    def watch(event):
        if type(event) is Placed:
            homes.append(event.replica)
        elif type(event) is Waiting and event.paused:
            cluster.dead.add(homes[0])
            if len(homes) > 1:
                both.cancel(1)

    with replicas(tiny_model, cluster) as both:
        both.pause(both.submit(Request(prompt="Hi", max_new_tokens=2000, ignore_eos=True)))
        (result,) = results_of(follow(both, 1, watch))
    assert (result.finish_reason, result.new_tokens, sorted(homes)) == ("cancelled", 0, [1, 2])


def test_the_source_fails_with_its_last_replica_or_a_bad_model(tiny_model, tmp_path):
    cluster = InProcess()
    cluster.dead = {1, 2}
    with replicas(tiny_model, cluster) as both:
        failure = follow(both, 1)[-1]
    assert type(failure) is Failed and not failure.bad_input and "every replica has died" in failure.message
    with replicas(str(tmp_path), InProcess()) as both:
        failure = follow(both, 1)[-1]
    assert failure.bad_input and "config.json" in failure.message


def test_a_clusters_cores_or_gpus_are_shared_out():
    nodes = [{"CPU": 16.0}, {"CPU": 8.0}]
    assert [share_of(nodes, count, Options()) for count in (1, 3, 24)] == [(16, 0), (8, 0), (1, 0)]
    assert share_of(nodes, 2, Options(threads=4)) == (4, 0)
    with pytest.raises(OptionError, match="only 24 cores"):
        share_of(nodes, 25, Options())
    nodes[0]["GPU"] = 2.0
    assert [share_of(nodes, count, Options()) for count in (2, 3)] == [(0, 1), (0, 0.5)]
    assert share_of(nodes, 3, Options(device="cpu")) == (8, 0)
