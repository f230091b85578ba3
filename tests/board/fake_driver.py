"""A CUDA driver in host memory, under NVIDIA's real bindings. Work on a stream runs only when it is waited for."""

import ctypes
import os
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_void_p

#: The library that the bindings load. They ask it for each function by name.
SOURCE = """
void* (*find)(const char*);
int cuGetProcAddress_v2(const char* name, void** found, int version, unsigned long flags, void* status) {
  return (*found = find ? find(name) : 0) ? 0 : 500;
}
"""
INVALID, NOT_WHILE_CAPTURING, STREAM = 1, 900, 0x51

functions, memory, graphs, pending, captured = {}, {}, [], [], []
Out, IntOut = POINTER(c_void_p), POINTER(c_int)


def submit(stream, work):
    (captured[0] if captured else pending).append(work)
    return 0 if stream == STREAM else INVALID


def give(out, value):
    out[0] = value
    return 0


def allocate(out, size, flags=0):
    block = ctypes.create_string_buffer(b"\xff" * size, size)
    memory[ctypes.addressof(block)] = block
    return NOT_WHILE_CAPTURING if captured else give(out, ctypes.addressof(block))


def copy(target, source, size, stream):
    fits = all(len(memory.get(address, ())) == size for address in (target, source))
    return submit(stream, lambda: ctypes.memmove(target, source, size)) if fits else INVALID


def synchronise(stream):
    while pending:
        pending.pop(0)()
    return NOT_WHILE_CAPTURING if captured else 0


def end_capture(stream, out):
    graphs.append(captured.pop())
    return give(out, len(graphs))


def name(out, size, device):
    text = os.environ.get("FAKE_GPU", "Orin").encode() + b"\0"
    return 0 * ctypes.memmove(out, text, len(text))


for label, work, *types in [
    ("cuInit", lambda flags: 0, c_int),
    ("cuDeviceGet", give, IntOut, c_int),
    ("cuDeviceGetName", name, c_void_p, c_int, c_int),
    ("cuDeviceGetAttribute", lambda out, which, _: give(out, {16: 8, 75: 8, 76: 7}[which]), IntOut, c_int, c_int),
    ("cuDevicePrimaryCtxRetain", lambda out, device: give(out, 1), Out, c_int),
    ("cuCtxSetCurrent", lambda context: context != 1, c_void_p),
    ("cuStreamCreate", lambda out, flags: give(out, STREAM), Out, c_int),
    ("cuMemAlloc", allocate, Out, c_size_t),
    ("cuMemHostAlloc", allocate, Out, c_size_t, c_int),
    ("cuMemcpyHtoDAsync", copy, c_void_p, c_void_p, c_size_t, c_void_p),
    ("cuMemcpyDtoHAsync", copy, c_void_p, c_void_p, c_size_t, c_void_p),
    ("cuStreamSynchronize", synchronise, c_void_p),
    ("cuStreamBeginCapture", lambda stream, mode: captured.append([]) or 0, c_void_p, c_int),
    ("cuStreamEndCapture", end_capture, c_void_p, Out),
    ("cuGraphInstantiateWithFlags", lambda out, graph, flags: give(out, graph), Out, c_void_p, c_size_t),
    ("cuGraphLaunch", lambda graph, stream: sum(submit(stream, one) for one in graphs[graph - 1]), c_void_p, c_void_p),
    *((label, lambda address: memory.pop(address, None) is None, c_void_p) for label in ("cuMemFree", "cuMemFreeHost")),
    *((f"cu{kind}Destroy", lambda handle: 0, c_void_p) for kind in ("Stream", "Graph", "GraphExec")),
]:
    functions[label.encode()] = CFUNCTYPE(c_int, *types)(work)

find = CFUNCTYPE(c_void_p, c_char_p)(lambda label: ctypes.cast(functions.get(label), c_void_p).value)


def install():
    c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "find").value = ctypes.cast(find, c_void_p).value
