"""A pretend T4, for finding the mistakes that only show on a GPU.

Everything still runs on the CPU. But a tensor that was sent to ``"cuda"`` is marked, says that it
is there, and may not be mixed with the others or handed to NumPy. Each breach is noted in
``FAULTS`` and the run goes on, so that one run finds them all. This says nothing about CUDA's own
kernels, speed, memory or graphs.
"""

import traceback
from functools import partial

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

CUDA, MEMORY = torch.device("cuda"), 14 * 2**30
FAULTS: dict[str, None] = {}
#: Operations that take tensors from both devices.
CROSSING = ("copy_", "__set__", "expand_as", "view_as", "_has_compatible", "_fused", "_foreach")
CROSSING += ("_amp", "backward", "__deepcopy__")
#: A CPU is slow at these in float16. A GPU, too, sums them in float32.
PRODUCTS = {"linear", "addmm", "matmul", "__matmul__", "scaled_dot_product_attention"}
real_scaler = torch.GradScaler


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def mark(result):
    for tensor in tensors_in(result):
        tensor.untyped_storage().on_gpu = True
    return result


def tensors_in(*values):
    """This runs twice for every operation, and ``tree_leaves`` is several times slower."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found += [] if value.is_meta else [value]
        elif isinstance(value, tuple | list | dict):
            found += tensors_in(*(value.values() if isinstance(value, dict) else value))
    return found


def is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def fault(text):
    frames = [f for f in traceback.extract_stack() if f.filename != __file__]
    ours = [f for f in frames if "dspark_mini" in f.filename or "ipykernel_" in f.filename]
    FAULTS[f"{text}, in " + " < ".join(f.line for f in (ours or frames)[:-4:-1])] = None


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_gpu = is_cuda(device)
        return generator


class PretendGPU(TorchFunctionMode):
    autocast = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return self.attribute(func, args[0])
        if name in ("device", "_parse_to", "untyped_storage"):
            return func(*args, **kwargs)
        if name in ("to", "cpu", "type_as"):
            return self.move(func, name, args, kwargs)

        inputs = tensors_in(args, kwargs)
        there = any(map(on_gpu, inputs))
        if there and not name.startswith(CROSSING):
            self.check(name, args, kwargs, inputs)
        if name in ("copy_", "expand_as", "view_as", "__getitem__", "__setitem__"):
            there = not args[0].is_meta and on_gpu(args[0])
        if kwargs.get("device") is not None:
            there = is_cuda(kwargs["device"])
            kwargs = kwargs | {"device": "cpu"} if there else kwargs
        generator = kwargs.get("generator")
        if generator is not None and getattr(generator, "on_gpu", False) != there:
            fault(f"{name} with a generator of the other device")

        half = there and (self.autocast or any(t.dtype == torch.float16 for t in inputs))
        if half and name in PRODUCTS:
            if not self.autocast and any(t.dtype == torch.float32 for t in inputs):
                fault(f"{name} of float16 with float32")
            args, kwargs = tree_map(self.widened, (args, kwargs))
            return mark(func(*args, **kwargs).half())
        result = func(*args, **kwargs)
        return mark(result) if there else result

    @staticmethod
    def widened(value):
        floating = isinstance(value, Tensor) and value.is_floating_point()
        return value.half().float() if floating else value

    @staticmethod
    def check(name, args, kwargs, inputs):
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            fault("NumPy is given a tensor on the GPU")
        elif name in ("__getitem__", "__setitem__"):
            indexed = tensors_in(args[1])
            if not on_gpu(args[0]) and any(on_gpu(t) and t.ndim for t in indexed):
                fault("a tensor on the CPU has an index on the GPU")
            values = [t for t in tensors_in(args[2:]) if t.ndim]
            if indexed and any(on_gpu(t) != on_gpu(args[0]) for t in values):
                fault("indexed assignment from the other device")
        elif any(t.ndim and not on_gpu(t) for t in inputs):
            fault(f"{name} mixes the GPU and the CPU")

    @staticmethod
    def attribute(func, tensor):
        name, value = func.__self__.__name__, func(tensor)
        if tensor.is_meta or not on_gpu(tensor):
            return value
        return {"device": CUDA, "is_cuda": True, "is_cpu": False}.get(name, mark(value))

    @staticmethod
    def move(func, name, args, kwargs):
        source, options = args[0], [*args[1:], *kwargs.values()]
        if source.is_meta:
            return func(*args, **kwargs)
        there = on_gpu(source) and name != "cpu"
        for option in options:
            if isinstance(option, Tensor | str | torch.device):
                there = on_gpu(option) if isinstance(option, Tensor) else is_cuda(option)
        args, kwargs = tree_map(lambda value: "cpu" if is_cuda(value) else value, (args, kwargs))
        result = func(*args, **kwargs)
        if there != on_gpu(source) and result.data_ptr() == source.data_ptr():
            result = result.clone()
        return mark(result) if there else result


class Autocast:
    """Only the products are cast, which is where float16 can overflow."""

    def __init__(self, device_type, dtype=None, enabled=True, cache_enabled=None):
        self.enabled = enabled and device_type == "cuda"

    def __enter__(self):
        self.before, PretendGPU.autocast = PretendGPU.autocast, self.enabled

    def __exit__(self, *error):
        PretendGPU.autocast = self.before


def start():
    """From now on, this process has a T4."""
    import torch._dynamo  # noqa: F401  (it inspects the real torch.cuda as it loads)

    answers = {"is_available": True, "device_count": 1, "get_device_capability": (7, 5)}
    answers |= {"get_device_name": "pretend T4", "mem_get_info": (MEMORY, MEMORY)}
    answers |= {"memory_reserved": 0, "memory_allocated": 0, "max_memory_reserved": 0}
    answers |= {"synchronize": None, "is_current_stream_capturing": False}
    for name, answer in answers.items():
        setattr(torch.cuda, name, partial(lambda answer, *_, **__: answer, answer))
    torch.accelerator.current_accelerator = lambda *_, **__: None  # optimisers ask for its stream
    torch.Generator, torch.autocast = Generator, Autocast
    torch.GradScaler = lambda device, **options: real_scaler("cpu", **options)
    PretendGPU().__enter__()
