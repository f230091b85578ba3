"""Code for other x86 chips, run on this one: their own instructions are replaced by portable ones."""

import re

from helpers import native

from edgesod.native import compile as compiler
from edgesod.runtime.executable import Cpu, this_cpu

AVX2 = "+avx2,+fma"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl,+avx512dq"
CPUS = {
    "AVX2": Cpu("haswell", AVX2),
    "AVX-VNNI": Cpu("alderlake", f"{AVX2},+avxvnni"),
    "AVX-512": Cpu("skylake-avx512", AVX512),
    "AVX-512 VNNI": Cpu("znver5", f"{AVX512},+avx512vnni"),
}


def _sums(lanes, group, item, first, second, widen):
    """%sum: for each lane, the products of a group of neighbours, added up in 32 bits."""
    wide, kind = f"<{lanes * group} x i32>", f"<{lanes} x i32>"
    lines = [f"%x = {widen} <{lanes * group} x {item}> {first} to {wide}"]
    lines += [f"%y = sext <{lanes * group} x {item}> {second} to {wide}", f"%p = mul {wide} %x, %y"]
    for at in range(group):
        mask = ", ".join(f"i32 {lane * group + at}" for lane in range(lanes))
        lines.append(f"%p{at} = shufflevector {wide} %p, {wide} poison, {kind} <{mask}>")
        lines.append(f"%s{at} = add {kind} %p{at}, {f'%s{at - 1}' if at else 'zeroinitializer'}")
    return [*lines, f"%sum = add {kind} %s{group - 1}, zeroinitializer"]


def _definition(found):
    result, name, args = found.groups()
    lanes = int(result[1:].split()[0])
    if name.startswith("vpdpbusd"):
        body = [*_sums(lanes, 4, "i8", "%a1", "%a2", "zext"), f"%r = add {result} %sum, %a0"]
    elif name.startswith("pmaddw.d"):
        body = [*_sums(lanes, 2, "i16", "%a0", "%a1", "sext"), f"%r = add {result} %sum, zeroinitializer"]
    elif name.startswith("pmaddubs"):  # it would saturate where this wraps, and both are wrong
        body = [*_sums(lanes, 2, "i8", "%a0", "%a1", "zext"), f"%r = trunc <{lanes} x i32> %sum to {result}"]
    else:
        assert name == "mask.cvtps2dq.512"
        body = [f"%r = call {result} @llvm.lrint.v16i32.v16f32(<16 x float> %a0)"]
    named = ", ".join(f"{kind} %a{index}" for index, kind in enumerate(args.split(", ")))
    return "\n".join([f"define internal {result} @imitated.{name}({named}) {{", *body, f"ret {result} %r", "}"])


def imitated(graph, cpu, monkeypatch):
    write, machine = compiler.write_module, compiler.target_machine

    def portable(kernels, cpu):
        text = re.sub(r"declare (.+) @llvm\.x86\.avx512\.(.+)\((.+)\)", _definition, write(kernels, cpu))
        return text.replace("@llvm.x86.avx512.", "@imitated.")

    with monkeypatch.context() as patch:
        patch.setattr(compiler, "write_module", portable)
        patch.setattr(compiler, "target_machine", lambda cpu: machine(this_cpu()))
        return native(graph, cpu=cpu)
