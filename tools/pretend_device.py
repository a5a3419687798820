"""An accelerator for machines that have none. Its tensors hold real values, in CPU tensors.

Like a GPU, it refuses an operation that mixes its tensors with the host's. It also counts the operations that a GPU
would launch, and the moments when the host would have to wait for one. It takes over torch's one spare device type
through private calls, so it needs a process of its own, and is no part of the product.
"""

import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree, backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

backend_registration._setup_privateuseone_for_python_backend("pretend")
DEVICE = torch.device("pretend", 0)

# Their results, or the shapes of those, depend on values.
_READING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


@dataclass
class Tally:
    """The operations on the device by name, the count of those on the host, and the line of each wait."""

    operations: Counter[str] = field(default_factory=Counter)
    on_host: int = 0
    waits: list[str] = field(default_factory=list)


_tallies: list[Tally] = []


@contextmanager
def counting() -> Iterator[Tally]:
    """Count the block's work."""
    _tallies.append(tally := Tally())
    try:
        yield tally
    finally:
        _tallies[:] = [each for each in _tallies if each is not tally]


class PretendTensor(torch.Tensor):
    values_on_host: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values: torch.Tensor) -> "PretendTensor":
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        made = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        made.values_on_host = values
        return made

    def __repr__(self) -> str:
        return f"PretendTensor({self.values_on_host})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self) -> Any:
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(operation, args, kwargs or {})


def _is_wait(name: str, args: Any, kwargs: Any, crosses: bool) -> bool:
    if name in _INDEXING:  # a mask is counted first, and indices from the host are copied
        indices = [index for index in args[1] if index is not None]
        return any(index.dtype == torch.bool or index.is_cpu for index in indices)
    return name in _READING or (crosses and not kwargs.get("non_blocking"))


def _dispatch(operation: Any, args: Any, kwargs: Any) -> Any:
    name = operation.overloadpacket.__name__
    tensors = [leaf for leaf in _pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    reads_device = any(isinstance(tensor, PretendTensor) for tensor in tensors)
    writes_device = kwargs["device"].type == DEVICE.type if kwargs.get("device") else reads_device
    if not (reads_device or writes_device):
        for tally in _tallies:
            tally.on_host += not operation.is_view
        return operation(*args, **kwargs)

    from_host = [tensor for tensor in tensors if not isinstance(tensor, PretendTensor)]
    if name == "copy_":
        writes_device = isinstance(args[0], PretendTensor)
    elif reads_device and any(tensor.ndim for tensor in from_host):
        is_indexed_from_host = name in _INDEXING and isinstance(args[0], PretendTensor)
        if not is_indexed_from_host:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got two.")
    crosses = name in ("copy_", "_to_copy") and (bool(from_host) or not writes_device)
    for tally in _tallies:
        if not operation.is_view:
            tally.operations[name] += 1
        if _is_wait(name, args, kwargs, crosses):
            ours = [frame for frame in traceback.extract_stack() if "/dltoolkit/" in frame.filename]
            tally.waits.append(f"{name}: {ours[-1].line if ours else ''}")

    host_args, host_kwargs = _pytree.tree_map_only(PretendTensor, lambda each: each.values_on_host, (args, kwargs))
    if kwargs.get("device"):
        host_kwargs["device"] = torch.device("cpu")
    result = operation(*host_args, **host_kwargs)
    if not writes_device:
        return result
    wrapped = _pytree.tree_map_only(torch.Tensor, PretendTensor, result)
    return return_and_correct_aliasing(operation, args, kwargs, wrapped)


class _Factories(TorchDispatchMode):
    """Sees the operations that take no tensor of ours, such as `torch.zeros(3, device=DEVICE)`."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(operation, args, kwargs or {})


@contextmanager
def pretending() -> Iterator[None]:
    """Run the block with the pretend device as the one that dltoolkit picks, whatever is asked for."""
    from dltoolkit.data import batches

    send = batches.to_device
    make_tensor = torch.tensor

    def tensor(data: Any, *, device: Any = None, **settings: Any) -> torch.Tensor:
        return make_tensor(data, **settings).to(device)  # torch fills these in where no mode can see it

    def without_waiting(data: Any, device: torch.device) -> Any:
        """As CUDA's branch of `to_device` does, from pinned memory."""
        return data.to(device, non_blocking=True) if isinstance(data, torch.Tensor) else send(data, device)

    with (
        _Factories(),
        mock.patch("torch.tensor", tensor),
        mock.patch("dltoolkit.runs.devices.place", return_value=[str(DEVICE)]),
        mock.patch("dltoolkit.data.batches.to_device", without_waiting),
        mock.patch("dltoolkit.data.augment.to_device", without_waiting),
    ):
        yield
