"""Stands in for `python`, with a driver that miscompiles GEMMs on matrix cores, and every norm of rows."""

import runpy
import sys

from vk_runtime.driver.compiler import Compiler

MISTAKES = {
    "coopMatMulAdd(a[i], b, accumulators[i][j])": "coopMatMulAdd(a[i], b, Accumulator(Sum(0)))",
    "inversesqrt(": "1.5 * inversesqrt(",
}
compile_rightly = Compiler.compile


def compile_wrongly(compiler, source):
    for right, wrong in MISTAKES.items():
        source = source.replace(right, wrong)
    return compile_rightly(compiler, source)


if __name__ == "__main__":
    Compiler.compile = compile_wrongly
    sys.argv[:3] = [sys.argv[2]]  # this file, -m and the module
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
