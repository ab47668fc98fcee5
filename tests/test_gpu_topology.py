"""Reading sysfs, choosing an SDMA engine, and the doorbell erratum."""

import pytest

from sdmacoll._gpu import topology
from sdmacoll._gpu.errors import QueueError
from sdmacoll._gpu.topology import Link, Node

XGMI_ENGINES = 0xFFFC


def write(folder, **values):
    folder.mkdir(parents=True)
    (folder / "properties").write_text("".join(f"{k} {v}\n" for k, v in values.items()))


def node(index=0, links=None, target=90402, xgmi_engines=14, location=0x500):
    return Node(index, 100 + index, 0, location, target, 2, xgmi_engines, links or {})


def test_nodes_are_matched_by_address_and_unreadable_ones_skipped(tmp_path):
    engines = {"num_sdma_engines": 2, "num_sdma_xgmi_engines": 14, "gfx_target_version": 90402}
    for index, gpu_id, domain in [(0, 0, 0), (2, 77, 0), (3, 88, 0), (10, 99, 1)]:
        write(tmp_path / str(index), domain=domain, location_id=0xC5 << 8 | 3 << 3, **engines)
        (tmp_path / str(index) / "gpu_id").write_text(f"{gpu_id}\n")
    (tmp_path / "3" / "properties").unlink()
    write(tmp_path / "2/io_links/0", node_to=10, type=11, recommended_sdma_engine_id_mask=64)
    write(tmp_path / "2/p2p_links/0", node_to=3, type=2)
    (tmp_path / "2/io_links/1").mkdir()

    nodes = topology.read_nodes(tmp_path)
    assert [found.gpu_id for found in nodes] == [77, 99]
    assert topology.find_node(nodes, "0001:C5:03.0").index == 10
    links = {10: Link(True, 64), 3: Link(False, 0)}
    assert topology.find_node(nodes, "0000:c5:03.0") == Node(2, 77, 0, 0xC518, 90402, 2, 14, links)
    with pytest.raises(QueueError, match=r"none of the 2 readable GPUs .* is at 0000:c6:03.0"):
        topology.find_node(nodes, "0000:c6:03.0")
    with pytest.raises(ValueError, match="not a PCI address"):
        topology.find_node(nodes, "3")
    assert topology.read_nodes(tmp_path / "absent") == []


def test_an_address_that_may_mean_any_partition_is_refused():
    partitions = [node(index, location=0x500 | index) for index in range(4)]
    assert topology.find_node(partitions, "0000:05:00.2").index == 2
    with pytest.raises(QueueError, match="4 partitions"):
        topology.find_node(partitions, "0000:05:00.0")


def test_the_recommended_engine_comes_first_then_even_ones():
    engines = topology.engines_between(node(links={1: Link(True, 1 << 7)}), node(1))
    assert engines == [7, 2, 4, 6, 8, 10, 12, 14, 3, 5, 9, 11, 13, 15]


@pytest.mark.parametrize("mask", [0, XGMI_ENGINES])
def test_without_a_single_recommendation_peers_get_an_even_engine_each(mask):
    source = node(links={peer: Link(True, mask) for peer in range(1, 8)} | {9: Link(False, 3)})
    firsts = [topology.engines_between(source, node(peer))[0] for peer in range(1, 8)]
    assert sorted(firsts) == [2, 4, 6, 8, 10, 12, 14]


def test_general_engines_serve_what_is_not_xgmi():
    assert topology.engines_between(node(), node()) == [0, 1]
    assert topology.engines_between(node(links={1: Link(False, 0)}), node(1)) == [0, 1]
    assert topology.engines_between(node(0, {1: Link(True, 0)}, xgmi_engines=0), node(1)) == [0, 1]
    assert topology.engines_between(node(target=topology.GFX90A), node()) == [1]
    with pytest.raises(QueueError, match="no link from GPU node 0 to node 1"):
        topology.engines_between(node(), node(1))


def test_gfx90a_keeps_engine_0_for_the_host_and_uses_all_its_link_engines():
    over_pcie = node(links={1: Link(False, 0b11)}, target=topology.GFX90A)
    assert topology.engines_between(over_pcie, node(1)) == [1]
    links = {peer: Link(True, 0) for peer in (1, 2, 3)}
    source = node(links=links, target=topology.GFX90A, xgmi_engines=3)
    assert {topology.engines_between(source, node(peer))[0] for peer in links} == {2, 3, 4}


def test_the_first_four_queues_of_odd_engines_are_deaf():
    for engine in range(16):
        for queue in range(8):
            offset = 4096 * (queue % 2) + 0x800 + 0x50 * engine + 8 * (queue // 2)
            assert topology.is_deaf_to_shaders(offset) == (engine % 2 == 1 and queue < 4)
