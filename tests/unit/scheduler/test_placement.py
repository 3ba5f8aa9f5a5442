"""Fitting requests onto nodes, and what lists of resources ask for."""

from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torsion.model.resource_request import Chunk, ProcessLimits, ResourceRequest
from torsion.model.settings import Hardware, Node
from torsion.pbs import resources
from torsion.pbs.errors import PbsError
from torsion.scheduler.placement.fit import place
from torsion.scheduler.placement.node_resources import ClusterResources

GB = 1 << 30
properties = st.lists(st.sampled_from("abc"), unique=True, max_size=2).map(tuple)
clusters = st.lists(
    st.tuples(st.integers(1, 6), st.integers(0, 2), properties), min_size=1, max_size=5
)


def chunks(scattered):
    sizes = {"count": st.integers(1, 2), "slots": st.integers(1, 4), "gpus": st.integers(0, 1)}
    chunk = st.builds(Chunk, **sizes, names=properties, scattered=scattered)
    return st.lists(chunk, min_size=1, max_size=3).map(tuple)


def cluster_of(nodes) -> ClusterResources:
    cluster = ClusterResources()
    for number, (slots, gpus, names) in enumerate(nodes):
        hardware = Hardware(slots, 8 * GB, 1000, gpus=gpus)
        cluster.define(Node(f"n{number}", properties=names, hardware=hardware))
        cluster.set_in_service(f"n{number}", True)
    return cluster


def request_for(text):
    asked = dict(pair.split("=", 1) for pair in text.split(","))
    normal = {name: resources.normalize(name, value) for name, value in asked.items()}
    return resources.to_request(resources.completed(normal))


@given(clusters, chunks(st.just(True)))
def test_scattered_chunks_are_placed_whenever_there_is_any_way(nodes, wanted):
    cluster = cluster_of(nodes)
    pieces = [chunk for chunk in wanted for _ in range(chunk.count)]
    possible = any(
        all(
            node.names.issuperset(piece.names) and node.has_free(piece.slots, 0, piece.gpus)
            for piece, node in zip(pieces, chosen, strict=True)
        )
        for chosen in permutations(cluster.open, len(pieces))
    )
    assert (place(ResourceRequest(wanted), cluster.open, "alice") is not None) == possible


@given(
    clusters,
    st.lists(
        st.builds(
            ResourceRequest, chunks(st.booleans()), st.integers(0, 9 * GB), exclusive=st.booleans()
        )
    ),
)
def test_nothing_is_ever_given_twice_and_everything_comes_back(nodes, requests):
    cluster = cluster_of(nodes)
    given_out = []
    for request in requests:
        if allocations := place(request, cluster.open, "alice"):
            assert sum(len(allocation.slots) for allocation in allocations) == request.slots
            assert sum(len(allocation.gpus) for allocation in allocations) == request.gpus
            cluster.take(allocations)
            given_out += allocations
    for name, node in cluster.nodes.items():
        here = [allocation for allocation in given_out if allocation.node == name]
        slots = [slot for allocation in here for slot in allocation.slots]
        gpus = [gpu for allocation in here for gpu in allocation.gpus]
        assert len(slots) == len(set(slots) & set(range(node.slots)))
        assert len(gpus) == len(set(gpus) & set(range(node.gpus)))
        assert sum(allocation.memory_bytes for allocation in here) <= 8 * GB
        assert len(here) == 1 or not any(allocation.exclusive for allocation in here)
    for allocation in given_out:
        cluster.release(allocation)
    assert cluster.open == list(cluster.nodes.values())


def test_a_host_may_be_named_twice():
    (allocation,) = place(request_for("nodes=n0:ppn=2+n0"), cluster_of([(4, 0, ())]).open, "alice")
    assert allocation.slots == (0, 1, 2)


@pytest.mark.parametrize(
    ("text", "request_made"),
    [
        ("nodes=2:fast:ppn=8:gpus=1:shared", ResourceRequest((Chunk(2, 8, ("fast",), 1),))),
        ("nodes=1:ppn=2:mem=4gb", ResourceRequest((Chunk(1, 2, memory_bytes=4 * GB),))),
        ("nodes=2,gpus=2", ResourceRequest((Chunk(2, gpus=2),))),
        ("procs=24,pmem=1gb", ResourceRequest((Chunk(24, scattered=False),), 24 * GB)),
        ("ncpus=4,pmem=1gb,mem=9gb", ResourceRequest((Chunk(1, 4),), 9 * GB)),
        ("select=4", ResourceRequest((Chunk(4, ranks=1, scattered=False),))),
        (
            "select=2:ncpus=8:mpiprocs=4:ompthreads=2:mem=1gb:host=n1,place=scatter:excl",
            ResourceRequest((Chunk(2, 8, ("n1",), 0, GB, 4),), exclusive=True, spread=True),
        ),
        (
            "cput=1:00,vmem=1gb,file=1kb",
            ResourceRequest(process_limits=ProcessLimits(60, GB, file_bytes=1024)),
        ),
    ],
)
def test_what_resources_ask_for(text, request_made):
    assert request_for(text) == request_made


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("select=1,nodes=1", 4),
        ("procs=2,gpus=1", 4),
        ("nodes=2,ncpus=3", 4),
        ("select=1:ncpus=x", 27),
        ("nodes=1:cores=2", 27),
        ("nodes=1+", 27),
        ("place=group=rack", 168),
        ("procs=0", 168),
        ("procs=999999999,pmem=1000pb", 168),
    ],
)
def test_requests_that_make_no_sense_are_refused(text, code):
    with pytest.raises(PbsError) as refusal:
        request_for(text)
    assert refusal.value.code == code
