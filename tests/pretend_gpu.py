"""Two GPUs that are not there, so that whole runs can take the CUDA path on any machine.

A tensor is on one of them when its storage is labelled so. Values and gradients are the CPU's, and every torch call
in this thread is held to CUDA's rules: devices do not mix, NumPy cannot see a GPU, each has its own random numbers,
and recurrent layers are as strict as cuDNN's. This shows where tensors are, and nothing of kernels, streams or graphs.
"""

import contextlib
import warnings
from unittest import mock

import torch
import torch._dynamo  # imported now, because it would keep hold of the patches
from torch.utils._pytree import tree_leaves

HOST, COUNT = torch.device("cpu"), 2
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_DRAWS = ("rand", "normal", "uniform", "exponential", "dirichlet", "dropout", "bernoulli", "multinomial")
_MAY_MIX = ("copy_", "_foreach_copy_", "view_as", "reshape_as", "expand_as", "new_tensor", "fill_")
_BYSTANDERS = ("_has_compatible_shallow_copy_type", "_parse_to", "broadcast_tensors", "backward", "device")


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _label(tensor):
    return vars(tensor.untyped_storage()).get("gpu", HOST) if torch._C._has_storage(tensor) else HOST


def _labelled(result, device):
    for tensor in _tensors(result) if device != HOST else ():
        if torch._C._has_storage(tensor):
            tensor.untyped_storage().gpu = device
    return result


def _device_of_call(name, args, kwargs):
    tensors = _tensors(args, kwargs)
    if name in ("tensor", "as_tensor") and not isinstance(args[0], torch.Tensor):
        return HOST
    if name in ("__getitem__", "__setitem__"):  # the host may supply the index, and a value for a plain slice
        if any(_label(index) not in (HOST, _label(args[0])) for index in _tensors(args[1])):
            raise RuntimeError("The indices are not on the same device as the tensor, nor on the CPU")
        tensors = tensors[:1]
    places = {_label(x) for x in (tensors[:1] if name in _MAY_MIX else tensors)}
    if name not in ("cat", "stack") and not any(x.ndim and _label(x) == HOST for x in tensors) and len(places) > 1:
        is_written = name.endswith("_") and not name.endswith("__") and _label(tensors[0]) == HOST
        places -= set() if is_written else {HOST}  # a single number on the host goes with anything
    if len(places) > 1:
        raise RuntimeError(f"{name} needs all its tensors on the same device, not on {sorted(map(str, places))}")
    return places.pop() if places else HOST


def _in_cudnn_order(weights):
    return [x for x in weights if x.ndim == 2] + [x for x in weights if x.ndim == 1]


def _flatten_parameters(rnn):
    weights = _in_cudnn_order(rnn._flat_weights)
    if all(weight.is_cuda for weight in weights):
        block = torch.cat([weight.detach().reshape(-1) for weight in weights])
        for weight, piece in zip(weights, block.split([weight.numel() for weight in weights])):
            weight.data = piece.view_as(weight)


def _act_as_cudnn(outputs, _inputs, state, weights, _biases, _layers, _dropout, is_training, *_):
    if not all(part.is_contiguous() for part in _tensors(state)):
        raise RuntimeError("cuDNN needs a contiguous state")
    address = weights[0].untyped_storage().data_ptr()
    for weight in _in_cudnn_order(weights):
        if weight.data_ptr() != address:
            warnings.warn("cuDNN has to copy RNN weights that are not one contiguous chunk.", stacklevel=1)
        address += weight.nbytes

    def refuse(_gradient):
        raise RuntimeError("cuDNN back-propagates an RNN only in training mode")

    for output in outputs:
        if output.requires_grad and not is_training:
            output.register_hook(refuse)


class PretendGPUs(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.current, self.generators = 0, [torch.Generator() for _ in range(COUNT)]

    def named(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
        if device.type != "cuda":
            return HOST if device.type == "cpu" else device
        if (index := self.current if device.index is None else device.index) >= COUNT:
            raise RuntimeError("invalid device ordinal")
        return torch.device("cuda", index)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__" and (device := _label(args[0])) != HOST:
            answers = {"device": device, "is_cuda": True, "is_cpu": False}
            attribute = function.__self__.__name__
            return answers[attribute] if attribute in answers else _labelled(function(*args), device)
        if name in ("__get__", "__set__", *_BYSTANDERS):
            return function(*args, **kwargs)
        if name in ("numpy", "__array__") and _label(args[0]) != HOST:
            raise TypeError("NumPy cannot read a tensor on a GPU")
        if name == "pin_memory":
            return args[0].clone()
        if name in ("to", "cpu", "cuda"):
            return self._moved(name, *args, **kwargs)
        if function is torch.autograd.grad:
            return tuple(map(_labelled, function(*args, **kwargs), map(_label, _tensors(args[1]))))
        device = _device_of_call(name, args, kwargs)
        if kwargs.get("device") is not None and (wanted := self.named(kwargs["device"])).type in ("cpu", "cuda"):
            if name == "as_tensor" and wanted != device:
                args = (torch.as_tensor(args[0]).clone(), *args[1:])
            device, kwargs["device"] = wanted, HOST
        with self._drawing_on(device) if any(word in name for word in _DRAWS) else contextlib.nullcontext():
            result = _labelled(function(*args, **kwargs), device)
        if name in _RECURRENT and device != HOST:
            _act_as_cudnn(result, *args)
        return result

    def _moved(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype = name, None
        if name == "to" and args and isinstance(args[0], torch.Tensor):
            device, dtype = _label(args[0]), args[0].dtype
        elif name == "to":
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        elif args:
            device = args[0]
        device = _label(tensor) if device is None and name == "to" else self.named(device)
        real = HOST if device.type == "cuda" else device
        return _labelled(tensor.to(real, dtype, copy=copy or device != _label(tensor)), device)

    @contextlib.contextmanager
    def _drawing_on(self, device):
        if device == HOST:
            yield
            return
        generator, of_host = self.generators[device.index], torch.get_rng_state()
        torch.set_rng_state(generator.get_state())
        yield
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_host)

    @contextlib.contextmanager
    def _making_current(self, device):
        before, self.current = self.current, self.named(device).index
        try:
            yield
        finally:
            self.current = before

    def cuda_functions(self):
        def generator(device="cuda"):
            return self.generators[self.named(device).index]

        return {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "is_current_stream_capturing": lambda: False,
            "device_count": lambda: COUNT,
            "current_device": lambda: self.current,
            "device": self._making_current,
            "mem_get_info": lambda device=None: (2**33, 2**33),
            "get_rng_state": lambda device="cuda": generator(device).get_state(),
            "set_rng_state": lambda state, device="cuda": generator(device).set_state(state),
            "manual_seed_all": lambda seed: [each.manual_seed(seed + 1) for each in self.generators],
        }


@contextlib.contextmanager
def pretend_gpus():
    machine = PretendGPUs()
    with (
        mock.patch.multiple(torch.cuda, **machine.cuda_functions()),
        mock.patch.object(torch.nn.RNNBase, "flatten_parameters", _flatten_parameters),
        mock.patch.object(torch.jit, "trace", lambda module, *_, **__: module),  # its calls would bypass the mode
        machine,
    ):
        yield
