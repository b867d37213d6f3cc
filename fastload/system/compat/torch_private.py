"""All uses of private torch APIs, so that a new torch release affects only this module."""

import contextlib
import ctypes
import functools
import importlib
import inspect
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

ArgumentT = TypeVar("ArgumentT")
ResultT = TypeVar("ResultT")

_DATA_MODULE = "torch.utils.data"
_CPU = torch.device("cpu")
_missing_names: list[str] = []
AtenOperator = Any  # one of torch.ops.aten's overloads


def _find_attribute(module: str, path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


def _require_attributes(module: str, *paths: str) -> Any:
    """Returns the attribute at `paths[0]`, and records any of `paths` that `module` lacks.

    A missing name does not fail the import. Loaders then fall back to torch's iterator.
    """
    _missing_names.extend(f"{module}.{path}" for path in paths if _find_attribute(module, path) is None)
    return _find_attribute(module, paths[0])


if TYPE_CHECKING:
    from torch._utils import ExceptionWrapper as ExceptionWrapper
    from torch.utils.data import dataloader

    TorchIterator = dataloader._BaseDataLoaderIter
else:
    ExceptionWrapper = _require_attributes("torch._utils", "ExceptionWrapper") or object
    _ITERATOR_CLASS_NAME = "_BaseDataLoaderIter"
    _ITERATOR_METHOD_PATHS = f"{_ITERATOR_CLASS_NAME}._next_index", f"{_ITERATOR_CLASS_NAME}._reset"
    TorchIterator = (
        _require_attributes(f"{_DATA_MODULE}.dataloader", _ITERATOR_CLASS_NAME, *_ITERATOR_METHOD_PATHS)
        or object
    )

_collate_module = _require_attributes(
    f"{_DATA_MODULE}._utils", "collate", "collate.collate", "collate.default_collate_fn_map"
)
pin_batch: Callable[[Any], Any] = _require_attributes(f"{_DATA_MODULE}._utils.pin_memory", "pin_memory")
create_torch_iterator: Callable[[Any], TorchIterator] = _require_attributes(
    _DATA_MODULE, "DataLoader._get_iterator"
)
_require_attributes(_DATA_MODULE, "DataLoader._index_sampler")
is_profiling: Callable[[], bool] = _require_attributes("torch", "_C._autograd._profiler_enabled")
_DatasetKind = _require_attributes(_DATA_MODULE, "_DatasetKind", "_DatasetKind.create_fetcher")
_worker_module, _worker_loop = (
    _require_attributes(_DATA_MODULE, "_utils.worker"),
    _require_attributes(_DATA_MODULE, "_utils.worker._worker_loop"),
)
_WORKER_PARAMETERS = set(inspect.signature(_worker_loop).parameters) if _worker_loop else set()
if not {"worker_id", "num_workers", "base_seed", "init_fn"} <= _WORKER_PARAMETERS or not (
    {"dataset", "dataset_holder"} & _WORKER_PARAMETERS
):
    _missing_names.append("the known parameters of _worker_loop")
_require_attributes("torch.nn.modules.module", "_global_forward_hooks", "_global_forward_pre_hooks")
_require_attributes("torch", "_tensor._rebuild_from_type_v2", "UntypedStorage._cdata")
_ITERATOR_ATTRIBUTES = ["_base_seed", "_pin_memory", "_num_yielded", "_sampler_iter"]
_ITERATOR_ATTRIBUTES += ["_IterableDataset_len_called"]
# Keyed by the iterator's __init__, which a library may wrap.
_missing_iterator_attributes: dict[object, list[str]] = {}


def get_missing_names(loader: DataLoader[Any]) -> list[str]:
    """Returns the required private names that the installed torch lacks. Consumes no random numbers."""
    if not _missing_names and (iterator_init := TorchIterator.__init__) not in _missing_iterator_attributes:
        probe_loader: Any = _LoaderWithSampler(loader, (), torch.Generator(torch.get_default_device()))
        probe_loader.pin_memory = False  # avoids a duplicate warning
        iterator = TorchIterator(probe_loader)
        _missing_iterator_attributes[iterator_init] = [
            name for name in _ITERATOR_ATTRIBUTES if not hasattr(iterator, name)
        ]
    return _missing_names or _missing_iterator_attributes[TorchIterator.__init__]


def get_collate_functions() -> tuple[Callable[..., Any], dict[Any, Any], tuple[Any, ...]]:
    """Returns the `collate`, `default_collate_fn_map` and tensor functions of `default_collate`."""
    tensor_functions = torch.stack, torch.as_tensor, torch.tensor
    return _collate_module.collate, _collate_module.default_collate_fn_map, tensor_functions


def get_loader_index_sampler(loader: DataLoader[Any]) -> Any:
    return loader._index_sampler


def has_custom_iterator(loader_class: type[DataLoader[Any]]) -> bool:
    return loader_class._get_iterator is not DataLoader._get_iterator


# Only the setter is safe. In torch 2.6, each call of the getter drops a reference, which eventually crashes
# Python.
_swap_compiler_callback = _find_attribute("torch._C", "_dynamo.eval_frame.set_eval_frame") or (lambda _: None)
_disable_compiler = _find_attribute("torch", "_disable_dynamo") or (lambda function: function)
_call_uncompiled = _disable_compiler(lambda function, argument: function(argument))


def disable_compile(function: Callable[[ArgumentT], ResultT]) -> Callable[[ArgumentT], ResultT]:
    """Disables `torch.compile` for `function` and its callees, without importing the compiler."""

    @functools.wraps(function)
    def wrapper(argument: ArgumentT) -> ResultT:
        if is_dynamo_compiling():
            return _call_uncompiled(function, argument)  # type: ignore[no-any-return]
        callback = _swap_compiler_callback(None)
        try:
            return function(argument)
        finally:
            _swap_compiler_callback(callback)

    return wrapper


class _LoaderWithSampler:
    """A proxy for `loader` that gives torch's iterator a different sampler and generator."""

    def __init__(self, loader: DataLoader[Any], sampler: Any, generator: Any) -> None:
        self._loader = loader
        self.generator = generator or loader.generator
        self._index_sampler = sampler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _clear_internal_frames(error: BaseException) -> None:
    """Clears loader frames in the traceback, so that `error` does not keep the iterator and workers alive.

    Frames of user code keep their local variables for post-mortem debugging.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith(
            ("fastload.", "torch._utils", f"{_DATA_MODULE}.dataloader")
        ):
            with contextlib.suppress(RuntimeError):  # the frame is still executing
                frame.clear()


class BaseIterator(TorchIterator):
    """Inherits torch's per-epoch setup: generating the base seed, iterating the sampler, and warnings."""

    def __init__(self, loader: DataLoader[Any], sampler: Any, generator: Any) -> None:
        uses_loader_order = generator is None and sampler is loader._index_sampler
        super().__init__(loader if uses_loader_order else _LoaderWithSampler(loader, sampler, generator))  # type: ignore[arg-type]
        self.sampler_iterator = self._sampler_iter
        self.base_seed = int(self._base_seed)
        self.should_pin_memory = bool(self._pin_memory)

    def __next__(self) -> Any:
        # This inlines `disable_compile`, whose frame would keep the iterator alive after an exception.
        if is_dynamo_compiling():
            return _call_uncompiled(BaseIterator.__next__, self)
        callback = _swap_compiler_callback(None)
        try:
            # torch's __next__ opens a profiler range, which costs as much as fetching a small batch.
            if self._IterableDataset_len_called is not None or is_profiling():
                return super().__next__()
            batch = self.get_next_batch()
        except BaseException as error:
            if type(error) is not StopIteration:
                _clear_internal_frames(error)
            del self
            raise
        finally:
            _swap_compiler_callback(callback)
        self._num_yielded += 1
        return batch

    def get_next_indices(self) -> Any:
        return self._next_index()  # type: ignore[no-untyped-call]

    def get_next_batch(self) -> Any:
        raise NotImplementedError

    def restart(self, loader: DataLoader[Any]) -> None:
        """Starts another epoch. `iter(loader)` calls it when `persistent_workers=True`."""
        raise NotImplementedError

    def reset_sampler(self, loader: DataLoader[Any], sampler: Any) -> None:
        self._index_sampler = sampler
        super()._reset(loader)
        self.sampler_iterator = self._sampler_iter

    def shut_down(self) -> None:
        raise NotImplementedError

    def _shutdown_workers(self) -> None:
        self.shut_down()

    def _next_data(self) -> Any:
        return self.get_next_batch()

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        disable_compile(self.restart)(loader)


class _WorkerInitialized(BaseException):
    """Raised to exit torch's worker loop at the point where it calls `worker_init_fn`."""


def init_worker_state(worker_id: int, num_workers: int, base_seed: int, dataset: object) -> None:
    """Runs the start of torch's own worker loop, which seeds the RNGs and sets `get_worker_info()`."""

    def exit_worker_loop(_: int) -> None:
        raise _WorkerInitialized(get_worker_info())

    arguments = {
        "worker_id": worker_id,
        "num_workers": num_workers,
        "base_seed": base_seed,
        "init_fn": exit_worker_loop,
    }
    arguments |= {"dataset": dataset, "dataset_holder": [dataset]}
    try:
        _worker_loop(**{name: arguments.get(name) for name in _WORKER_PARAMETERS})
    except _WorkerInitialized as initialized:
        (_worker_module._worker_info,) = initialized.args  # some torch versions clear it when the loop exits


def create_torch_fetcher(dataset: object, drop_last: bool) -> Callable[..., object]:
    """Returns torch's fetch function for `dataset`, which maps indices to a list of samples."""
    dataset_kind = _DatasetKind.Iterable if isinstance(dataset, IterableDataset) else _DatasetKind.Map
    return _DatasetKind.create_fetcher(dataset_kind, dataset, True, list, drop_last).fetch  # type: ignore[no-any-return]


def reraise_error(error: BaseException | ExceptionWrapper) -> None:
    if isinstance(error, BaseException):
        raise error
    error.reraise()


def count_gpus_without_driver() -> int | None:
    """Returns the GPU count, using NVML if possible, or None if counting would initialize CUDA."""
    count_with_nvml = _find_attribute("torch.cuda", "_device_count_nvml")
    if (
        torch.version.cuda
        and not torch.cuda.is_initialized()
        and not (count_with_nvml and count_with_nvml() >= 0)
    ):
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            pass  # no driver is installed, so counting initializes nothing
        else:
            return None
    return torch.cuda.device_count()


def is_operator(value: object) -> bool:
    """Returns whether `value` is an operator from `torch.ops`, as opposed to a replacement for one."""
    return type(value).__module__ == "torch._ops"


def is_dense_cpu_tensor(tensor: torch.Tensor) -> bool:
    """Returns whether `tensor` is fully described by a dtype, a shape and strides over CPU memory."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def get_dense_components(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the strided tensors that hold a tensor's memory."""
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.layout is torch.jagged:
        return [tensor.offsets(), tensor.values()]  # type: ignore[attr-defined]
    return [tensor]


def get_storage_id(storage: torch.UntypedStorage) -> int:
    """Returns an ID that differs even for storages that alias memory, which torch sends as two copies."""
    return int(storage._cdata)


def unwrap_storage(storage: Any) -> tuple[torch.UntypedStorage, torch.dtype | None]:
    if isinstance(storage, torch.TypedStorage):
        return storage._untyped_storage, storage.dtype
    return storage, None


def wrap_storage(data: torch.Tensor, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return data.untyped_storage()
    return torch.TypedStorage(wrap_storage=data.untyped_storage(), dtype=dtype, _internal=True)


def _return_unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def reduce_tensor_subclass(tensor: torch.Tensor, protocol: int) -> Any:
    """Pickles a Tensor subclass as its type, its attributes and a plain tensor, not a whole storage."""
    reduced: Any = tensor.__reduce_ex__(protocol)
    if reduced[0] is not torch._tensor._rebuild_from_type_v2:
        return reduced
    _, subclass, _, attributes = reduced[1]
    return reduced[0], (_return_unchanged, subclass, (tensor.as_subclass(torch.Tensor),), attributes)


def get_forward_hook_dicts(transform: object) -> list[dict[Any, Any]]:
    """Returns the dicts (not copies) of the forward hooks that calling `transform` would run."""
    if not isinstance(transform, torch.nn.Module):
        return []
    torch_module = torch.nn.modules.module
    module_hooks: list[dict[Any, Any]] = [transform._forward_hooks, transform._forward_pre_hooks]
    return [*module_hooks, torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]


# Tensors without storage. `get_missing_names` does not cover the private names below: the self-tests of the
# tracing hooks do.

_UNMATERIALIZED_ACCESS_MESSAGE = (
    "fastload has not computed this image tensor yet, and an extension is reading its memory directly. "
    "Call tensor.data_ptr() first."
)
_TensorBase: Any = torch.Tensor.__base__


class _UnallocatedTensor(torch.Tensor):
    __torch_function__ = _find_attribute("torch", "_C._disabled_torch_function_impl")

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


def create_unallocated_tensor(
    tensor_type: type[torch.Tensor],
    dispatch: Callable[..., Any],
    layout: tuple[Any, Any, int],
    dtype: torch.dtype,
) -> torch.Tensor:
    """Returns a CPU tensor of exactly `tensor_type`, without memory. `layout` is (shape, strides, offset).

    Every operator on it calls `dispatch`. This works because torch enables Python dispatch when a tensor is
    created, but looks up the handler on the instance.
    """
    tensor: Any = _TensorBase._make_wrapper_subclass(_UnallocatedTensor, *layout, dtype=dtype, device=_CPU)
    storage = _TensorBase.untyped_storage(tensor)
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _UNMATERIALIZED_ACCESS_MESSAGE)
    tensor.__class__ = tensor_type
    tensor.__torch_dispatch__ = dispatch
    return tensor  # type: ignore[no-any-return]


def disable_python_dispatch() -> Any:
    return torch._C._DisableTorchDispatch()


def disable_torch_function() -> Any:
    """Turns off `__torch_function__`."""
    return torch._C.DisableTorchFunction()


def _create_storage_alias(values: torch.Tensor, template: torch.Tensor) -> torch.Tensor:
    layout = template.storage_offset(), template.shape, template.stride()
    return torch.empty(0, dtype=template.dtype, device=_CPU).set_(
        _TensorBase.untyped_storage(values), *layout
    )


def attach_storage(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Makes `tensor` use the storage of `values`, bypassing autograd. It still dispatches to Python."""
    with disable_torch_function(), disable_python_dispatch(), torch.inference_mode(tensor.is_inference()):
        # `set_` would access the unallocated storage.
        _TensorBase.data.__set__(tensor, _create_storage_alias(values, tensor))


def remove_python_dispatch(tensor: torch.Tensor) -> None:
    """Converts `tensor` to an ordinary tensor after `attach_storage`. Do not call it from `dispatch`."""
    with disable_torch_function(), disable_python_dispatch(), torch.inference_mode(tensor.is_inference()):
        if tensor.grad_fn is not None:
            plain_tensor = _TensorBase.as_subclass(tensor, torch.Tensor)
        else:
            plain_tensor = _create_storage_alias(tensor, tensor)
            plain_tensor.requires_grad = tensor.requires_grad
    # The old implementation remains the base of existing views, and another thread may be calling an operator
    # on it, so it needs the handler from the moment of the swap.
    plain_tensor.__torch_dispatch__ = vars(tensor)["__torch_dispatch__"]
    torch._C._swap_tensor_impl(tensor, plain_tensor)
    vars(tensor).pop("__torch_dispatch__")
