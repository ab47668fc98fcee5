"""Writes the files that stand for sysfs on a board of eight GPUs with two CPU sockets."""

CPUS = 2
ARCHS = {"gfx942": 90402, "gfx950": 90500}
# By KFD order. The buses and the ids agree with native/hip_devices.cpp.
BUSES = [0x05, 0x26, 0x46, 0x65, 0x85, 0xA6, 0xC6, 0xE5]
GPU_IDS = [20000 + 1111 * gpu for gpu in range(8)]
PHYSICAL_IDS = [3, 0, 2, 1, 7, 4, 6, 5]
# By the physical ids of source and destination.
ENGINES = [
    [0, 14, 12, 2, 4, 8, 10, 6],
    [14, 0, 2, 10, 8, 4, 6, 12],
    [10, 2, 0, 12, 14, 6, 4, 8],
    [2, 12, 10, 0, 6, 14, 8, 4],
    [4, 8, 14, 6, 0, 10, 12, 2],
    [8, 4, 6, 14, 12, 0, 2, 10],
    [10, 6, 4, 8, 12, 2, 0, 14],
    [6, 12, 8, 4, 2, 10, 14, 0],
]
PCIE, XGMI = 2, 11


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def write_properties(folder, **values):
    write(folder / "properties", "\n".join(f"{name} {value}" for name, value in values.items()))


def write_node(nodes, number, gpu_id, links, masks, **properties):
    folder = nodes / str(number)
    write(folder / "gpu_id", gpu_id)
    write(folder / "name", "ip discovery" if gpu_id else "")
    write_properties(folder, io_links_count=len(links), **properties)
    for index, (kind, to, mask) in enumerate(links):
        extra = {"recommended_sdma_engine_id_mask": mask} if masks else {}
        link = folder / "io_links" / str(index)
        write_properties(link, type=kind, node_from=number, node_to=to, **extra)


def write_machine(root, version, masks):
    nodes = root / "kfd" / "kfd" / "topology" / "nodes"
    write(root / "dev" / "kfd", "")
    gpu_properties = {
        "simd_count": 1216,
        "gfx_target_version": version,
        "vendor_id": 0x1002,
        "device_id": 0x74A1,
        "domain": 0,
        "hive_id": 0x5EED5EED5EED5EED,
        "num_sdma_engines": 2,
        "num_sdma_xgmi_engines": 14,
        "num_sdma_queues_per_engine": 8,
    }
    for cpu in range(CPUS):
        links = [(PCIE, CPUS + gpu, 0) for gpu in range(4 * cpu, 4 * cpu + 4)]
        zeros = dict.fromkeys([*gpu_properties, "location_id", "drm_render_minor"], 0)
        write_node(nodes, cpu, 0, links, masks, cpu_cores_count=48, **zeros)
    for gpu, (bus, physical) in enumerate(zip(BUSES, PHYSICAL_IDS, strict=True)):
        links = [(PCIE, gpu // 4, 0b11)] + [
            (XGMI, CPUS + peer, 1 << ENGINES[physical][PHYSICAL_IDS[peer]])
            for peer in range(8)
            if peer != gpu
        ]
        own = {"cpu_cores_count": 0, "location_id": bus << 8, "drm_render_minor": 128 + 8 * gpu}
        write_node(nodes, CPUS + gpu, GPU_IDS[gpu], links, masks, **own, **gpu_properties)
        write(root / "pci" / f"0000:{bus:02x}:00.0" / "xgmi_physical_id", physical)


def write_machines(folder):
    for arch, version in ARCHS.items():
        write_machine(folder / f"{arch}-masks", version, masks=True)
        write_machine(folder / f"{arch}-no-masks", version, masks=False)
