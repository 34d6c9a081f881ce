"""A whole back end, on the public interface alone. It takes a few ops, and the compiler decomposes the rest."""

import numpy as np

from popxl.backends import Backend, Executable, Unsupported


def put_along_axis(t, indices, values, axis, **_):
    np.put_along_axis(t, np.broadcast_to(indices, values.shape), values, axis)


UFUNCS = {"sub": "subtract", "mul": "multiply", "div": "divide", "pow": "power", "negate": "negative"}
UFUNCS |= {"greatest": "maximum", "least": "minimum"}
UFUNCS |= {name: name for name in ("add", "fmod", "sqrt", "exp", "log", "tanh", "equal", "greater", "where")}
KERNELS = {
    "copy": lambda t, **_: t,
    "cast": lambda t, **_: t,
    "sum": lambda t, axis, keepdims: t.sum(axis, keepdims=keepdims),
    "max": lambda t, axis, keepdims: t.max(axis, keepdims=keepdims),
    "matmul": lambda lhs, rhs, **_: lhs @ rhs,
    "take_along_axis": lambda t, indices, axis: np.take_along_axis(t, indices, axis),
    "put_along_axis_": put_along_axis,
}


class TinyBackend(Backend):
    name = "tiny"

    def cost(self, query):
        if any(spec.dtype.name == "float16" for spec in query.specs):
            return Unsupported("it has no float16")
        if query.kind == "put_along_axis_" and query.attributes["combine"] != "assign":
            return Unsupported("it can only assign")
        known = query.kind in (*UFUNCS, *KERNELS, "host_load", "host_store")
        return query.elements if known else Unsupported("it has no such kernel")

    def load(self, program, options):
        return TinyExecutable(program)


class TinyExecutable(Executable):
    def __init__(self, program):
        self.program, self.variables = program, {}

    def memory(self, buffer, frame):
        if buffer.role == "constant":
            return buffer.tensor.data.reshape(-1)
        home = frame if buffer.role in ("temporary", "parameter") else self.variables
        return home.setdefault(buffer, np.zeros(buffer.size, buffer.dtype.as_numpy()))

    def array(self, view, frame):
        memory = self.memory(view.buffer, frame)[view.offset :]
        return np.lib.stride_tricks.as_strided(
            memory, view.shape, [s * memory.itemsize for s in view.strides]
        )

    def write(self, buffer, replica, start, data):
        self.memory(buffer, {})[start : start + data.size] = data

    def read(self, buffer, replica, start, out):
        out[...] = self.memory(buffer, {})[start : start + out.size]

    def run(self, inputs, outputs, transfers):
        streams = zip((*self.program.inputs, *self.program.outputs), (*inputs, *outputs), strict=True)
        self.slots = {stream: array.reshape(transfers, *stream.shape) for stream, array in streams}
        self.counts = dict.fromkeys(self.slots, 0)
        self.call(self.program.main, {})
        return list(self.counts.values())

    def call(self, function, frame):
        for step in function.body:
            kind, arrays = step.kind.name, [self.array(view, frame) for view in step.operands]
            if step.callees:
                callee, arguments = step.calls()[kind == "conditional" and not arrays[0].item()]
                flat = [self.array(view, frame).reshape(-1) for view in arguments]
                for _ in range(step.attributes.get("count", 1)):
                    self.call(callee, dict(zip(callee.parameters, flat, strict=True)))
            elif kind in UFUNCS:
                arrays[-1][...] = getattr(np, UFUNCS[kind])(*arrays[:-1])
            elif kind in KERNELS:
                result = KERNELS[kind](**dict(zip(step.names, arrays, strict=False)), **step.attributes)
                if step.results:
                    arrays[-1][...] = result
            else:
                slots = self.slots[stream := step.attributes["stream"]]
                slot = slots[self.counts[stream], ...]
                np.copyto(*((arrays[0], slot) if kind == "host_load" else (slot, arrays[0])))
                self.counts[stream] += 1
