"""What a user can do when a runtime refuses, by vendor."""

_EXPANDABLE = (
    "Memory from PyTorch's expandable_segments:True or a stream-ordered pool cannot be exported; "
    'turn that off, or use sdmacoll.empty(..., device="gpu").'
)
_LEGACY = (
    "With a mainline Linux driver, start every rank with HSA_ENABLE_IPC_MODE_LEGACY=0; with AMD's "
    "own driver, try 1."
)
_NEIGHBOURS = "Ranks must see each other's GPUs, and share process and network namespaces."

EXPORT = {"amd": f"{_EXPANDABLE} {_LEGACY}", "nvidia": _EXPANDABLE}
OPEN = {"amd": f"{_LEGACY} {_NEIGHBOURS}", "nvidia": _NEIGHBOURS}

KFD_PERMISSION = (
    "Join the group that owns /dev/kfd and /dev/dri/renderD* (usually render) and log in again; "
    "give a container --device=/dev/kfd --device=/dev/dri. Root is not needed."
)
INSTALL = {
    "amd": "For an AMD GPU, install ROCm 6 or later and set ROCM_PATH to its folder.",
    "nvidia": "For an NVIDIA GPU, install its driver.",
}
NO_DEVICE = {
    "amd": f"Check HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES. {KFD_PERMISSION}",
    "nvidia": "Check CUDA_VISIBLE_DEVICES, and that nvidia-smi lists a GPU.",
}
COMPILER = {
    "amd": "Set ROCM_PATH to a ROCm installation that has libhiprtc and supports this GPU.",
    "nvidia": "Install the nvidia-cuda-nvrtc package for the driver's CUDA version, or set "
    "CUDA_PATH to such a toolkit.",
}
