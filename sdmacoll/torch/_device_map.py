"""A group whose tensors on some devices go to another backend, as in "cpu:gloo,cuda:sdmacoll".

torch takes a backend that is written in Python for the whole group, so this one does the routing.
"""

import functools
import re
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._api.comm import Comm
from ._group import Group

_BACKENDS = {"gloo": "ProcessGroupGloo", "nccl": "ProcessGroupNCCL"}
_TENSOR_METHODS = re.compile("broadcast|gather|recv|reduce|scatter|send|to_?all")


class MappedGroup(Group):
    def __init__(
        self, comm: Comm, store: dist.Store, timeout: timedelta, backends: dict[str, str]
    ) -> None:
        super().__init__(comm)
        self.others = dist.ProcessGroup(store, comm.rank, comm.size)
        self.other_devices = set(backends)
        for device, name in backends.items():
            if not hasattr(dist, _BACKENDS.get(name, name)):
                raise ValueError(
                    f"a device map can put sdmacoll beside {' or '.join(_BACKENDS)}, where torch "
                    f"has them, but not beside {device}:{name}; use new_group(backend={name!r})"
                )
            own_keys, make = dist.PrefixStore(device, store), getattr(dist, _BACKENDS[name])
            backend = make(own_keys, comm.rank, comm.size, timeout=timeout)
            kind = dist.Backend.backend_type_map[name]
            self.others._register_backend(torch.device(device), kind, backend)
            self.others._set_default_backend(kind)

    def _get_backend(self, device: torch.device) -> Any:
        return self.others._get_backend(device) if device.type in self.other_devices else self

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        self.others.set_timeout(timeout)

    def shutdown(self) -> None:
        self.others.shutdown()
        super().shutdown()

    def abort(self) -> None:
        self.others.abort()
        super().abort()


def _device_of(values: Iterable[Any]) -> str | None:
    for value in values:
        if isinstance(value, torch.Tensor):
            return str(value.device.type)
        if isinstance(value, list | tuple) and (device := _device_of(value)):
            return device
    return None


def _routed(name: str) -> Callable[..., Any]:
    @functools.wraps(ours := getattr(Group, name))
    def method(self: MappedGroup, *arguments: Any, **keywords: Any) -> Any:
        if _device_of(arguments) in self.other_devices:
            return getattr(self.others, name)(*arguments, **keywords)
        return ours(self, *arguments, **keywords)

    return method


for _name in filter(_TENSOR_METHODS.search, vars(Group)):
    setattr(MappedGroup, _name, _routed(_name))
