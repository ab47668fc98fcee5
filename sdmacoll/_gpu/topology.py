"""AMD GPUs as the driver lists them in sysfs, and which SDMA engine should serve a pair."""

import re
from dataclasses import dataclass
from pathlib import Path

from .errors import QueueError

NODES = Path("/sys/devices/virtual/kfd/kfd/topology/nodes")

GFX90A = 90010
TARGETS = {GFX90A: "gfx90a", 90402: "gfx942", 90500: "gfx950"}

_XGMI = 11
_PCI_ADDRESS = re.compile(r"([0-9a-f]+):([0-9a-f]{2}):([0-9a-f]{2})\.([0-7])", re.IGNORECASE)
_FIRST_DOORBELL = 0x800
_ENGINE_DOORBELL_BYTES = 0x50


@dataclass(frozen=True)
class Link:
    xgmi: bool
    recommended: int  # bit e: engine e


@dataclass(frozen=True)
class Node:
    index: int
    gpu_id: int
    domain: int
    location: int
    target: int
    general_engines: int
    xgmi_engines: int
    links: dict[int, Link]  # by the index of the node at the other end


def read_nodes(root: Path = NODES) -> list[Node]:
    """The GPUs that we may read. A container is denied those that it was not given."""
    nodes = []
    for folder in _numbered(root):
        try:
            gpu_id = int((folder / "gpu_id").read_text())
            values = _properties(folder)
        except (OSError, ValueError):
            continue
        if gpu_id:
            node = Node(
                index=int(folder.name),
                gpu_id=gpu_id,
                domain=values.get("domain", 0),
                location=values.get("location_id", -1),
                target=values.get("gfx_target_version", 0),
                general_engines=values.get("num_sdma_engines", 0),
                xgmi_engines=values.get("num_sdma_xgmi_engines", 0),
                links=_links(folder),
            )
            nodes.append(node)
    return nodes


def find_node(nodes: list[Node], pci_bus_id: str) -> Node:
    """Match by address, never by ordinal, which HIP_VISIBLE_DEVICES changes."""
    match = _PCI_ADDRESS.fullmatch(pci_bus_id)
    if not match:
        raise ValueError(f"{pci_bus_id!r} is not a PCI address such as 0000:0c:00.0")
    domain, bus, device, function = (int(part, 16) for part in match.groups())
    slot = bus << 5 | device
    package = [node for node in nodes if (node.domain, node.location >> 3) == (domain, slot)]
    # Some HIP releases report function 0 for every partition, and a queue on the wrong one would
    # end the process with a memory fault.
    if len(package) > 1 and function == 0:
        raise QueueError(
            f"the GPU at {pci_bus_id} has {len(package)} partitions, and that address may mean any "
            "of them. Hardware queues need an unpartitioned GPU (SPX mode)."
        )
    for node in package:
        if node.location & 7 == function:
            return node
    raise QueueError(
        f"none of the {len(nodes)} readable GPUs in {NODES} is at {pci_bus_id}. In a container, "
        "mount /sys and give every rank all of the job's GPUs."
    )


def engines_between(source: Node, target: Node) -> list[int]:
    """The engines of `source` that can reach `target`, best first."""
    general = list(range(source.general_engines))
    if source.target == GFX90A and len(general) > 1:
        general.remove(0)  # it may serve only copies from the host
    if source.index == target.index:
        return general
    link = source.links.get(target.index)
    if link is None:
        raise QueueError(
            f"the driver lists no link from GPU node {source.index} to node {target.index}. "
            "Use GPUs that `rocm-smi --showtopo` shows as connected."
        )
    first = source.general_engines
    usable = list(range(first, first + source.xgmi_engines)) if link.xgmi else []
    usable = usable or general
    allowed = [*general, *range(first, first + source.xgmi_engines)]
    recommended = [engine for engine in allowed if link.recommended >> engine & 1]
    turn = sorted(index for index, other in source.links.items() if other.xgmi == link.xgmi)
    others = [engine for engine in usable if engine not in recommended]
    # Half the queues of an odd engine may be deaf, but not on gfx90a, which has too few to spare.
    kinds = 1 if source.target == GFX90A else 2
    return [
        engine
        for group in (recommended, others)
        for kind in range(kinds)
        for engine in _rotated([e for e in group if e % kinds == kind], turn.index(target.index))
    ]


def is_deaf_to_shaders(doorbell_offset: int) -> bool:
    """A shader's store goes to the engine that owns the start of its 32-byte block."""
    offset = doorbell_offset % 4096
    engine_start = offset - (offset - _FIRST_DOORBELL) % _ENGINE_DOORBELL_BYTES
    return offset - offset % 32 < engine_start


def _rotated(engines: list[int], by: int) -> list[int]:
    """Spreads peers over engines that are equally good."""
    by %= len(engines) or 1
    return engines[by:] + engines[:by]


def _numbered(folder: Path) -> list[Path]:
    try:
        found = [path for path in folder.iterdir() if path.name.isdigit()]
    except OSError:
        return []
    return sorted(found, key=lambda path: int(path.name))


def _properties(folder: Path) -> dict[str, int]:
    pairs = re.findall(r"^(\w+) (\d+)$", (folder / "properties").read_text(), re.MULTILINE)
    return {name: int(value) for name, value in pairs}


def _links(node: Path) -> dict[int, Link]:
    links = {}
    for folder in _numbered(node / "p2p_links") + _numbered(node / "io_links"):
        try:
            values = _properties(folder)
            mask = values.get("recommended_sdma_engine_id_mask", 0)
            links[values["node_to"]] = Link(values["type"] == _XGMI, mask)
        except (OSError, KeyError):
            continue
    return links
