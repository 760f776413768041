"""Sends every `torch.ops.kvstore` call to a runner process. runner.cpp describes the wire format."""

import builtins
import struct
import subprocess

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.op_calls import CPU_ONLY, FUSED, OPERATORS

# As the C++ Dtype.
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.uint8, torch.bool, torch.float64)
MAX_DIMS = 4


def span_bytes(x):
    """The memory from a tensor's first element to its last, as a view."""
    elements = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((elements if x.numel() else 0,), (1,)).view(torch.uint8)


class Runner(TorchDispatchMode):
    """While entered, operators run in the process that `command` starts."""

    def __init__(self, command):
        super().__init__()
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.calls = 0

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0

    def send_numbers(self, *numbers):
        self.process.stdin.write(struct.pack(f"{len(numbers)}q", *numbers))

    def send_bytes(self, data):
        self.send_numbers(len(data))
        self.process.stdin.write(data)

    def receive(self, size):
        data = self.process.stdout.read(size)
        if len(data) != size:
            raise RuntimeError(f"the runner ended with status {self.process.wait()}")
        return data

    def receive_number(self):
        return struct.unpack("q", self.receive(8))[0]

    def receive_bytes(self):
        return self.receive(self.receive_number())

    def receive_into(self, x):
        span_bytes(x).numpy().data[:] = self.receive_bytes()
        return x

    def send_value(self, value, kind, written):
        if value is None:
            self.send_numbers(0)
        elif "Tensor" in kind:
            dtype = DTYPES.index(value.dtype) if value.dtype in DTYPES else len(DTYPES)
            sizes, strides = ([*each, *[0] * MAX_DIMS][:MAX_DIMS] for each in (value.shape, value.stride()))
            self.send_numbers(1, dtype, value.ndim, *sizes, *strides, written)
            self.send_bytes(span_bytes(value.detach()).numpy().data)
        elif "float" in kind:
            self.process.stdin.write(struct.pack("qd", 3, value))
        elif "str" in kind:
            self.send_numbers(5)
            self.send_bytes(value.encode())
        else:
            self.send_numbers(4 if "bool" in kind else 2, value)

    def receive_result(self):
        dtype = DTYPES[self.receive_number()]
        return self.receive_into(
            torch.empty([self.receive_number() for _ in range(self.receive_number())], dtype=dtype)
        )

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "kvstore" or op._opname not in (*OPERATORS, FUSED, CPU_ONLY):
            return op(*args, **kwargs or {})
        self.calls += 1
        self.send_bytes(op._opname.encode())
        written = []
        for index, parameter in enumerate(op._schema.arguments):
            value = args[index] if index < len(args) else (kwargs or {}).get(parameter.name, parameter.default_value)
            self.send_value(value, str(parameter.type), parameter.is_write)
            if parameter.is_write and value is not None:
                written.append(value)
        self.process.stdin.flush()

        error, message = self.receive_bytes().decode(), self.receive_bytes().decode()
        results = tuple(self.receive_result() for _ in range(self.receive_number()))
        for x in written:
            # Element by element, since the keys' and the values' pools may be interleaved in one allocation.
            copy = self.receive_into(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype))
            distinct = tuple(slice(1 if stride == 0 else None) for stride in x.stride())
            x[distinct] = copy[distinct]
        if error:
            raise getattr(builtins, error)(message)
        return results[0] if len(results) == 1 else results or None
