"""Compiles a format's routines, keeps their machine code on disk, and calls them from kernels."""

import functools
import hashlib
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from baton.files import write_atomically
from baton.kernels.cpu import jit
from baton.kernels.cpu.quantized.amx import AmxProducts
from baton.kernels.cpu.quantized.emitter import Emitter
from baton.kernels.cpu.quantized.inputs import emit_stage
from baton.kernels.cpu.quantized.products import Products
from baton.kernels.cpu.target import CPU_FEATURES, CPU_NAME, TRIPLE, IntegerSet
from baton.kernels.cpu.vectors import I64
from baton.kernels.quantized import BLOCK, QuantFormat

_NAMES = "stage", "few", "decode", "tile", "finish", "look_up"


def products_for(form: QuantFormat, target: IntegerSet) -> Products:
    """A group of 16 leaves AMX too little to do between two scales."""
    suits_amx = target.has_amx and form.group == BLOCK and form.levels != "fp8"
    return AmxProducts(form, target) if suits_amx else Products(form, target)


def write_routines(form: QuantFormat, target: IntegerSet) -> ir.Module:
    module, products = ir.Module(), products_for(form, target)
    stage = functools.partial(emit_stage, dot=products.dot, group=form.group)
    emitters: tuple[Any, ...] = (
        stage,
        products.emit_few,
        products.emit_decode,
        products.emit_tile,
        products.emit_finish,
        products.emit_look_up,
    )
    for name, emit, arguments in zip(_NAMES, emitters, (2, 7, 5, 8, 0, 4), strict=True):
        emit(b := Emitter(module, name, arguments, target))
        b.ret_void()
    return module


def target_machine(triple: str = TRIPLE, cpu: str = CPU_NAME, features: str = CPU_FEATURES) -> Any:
    return binding.Target.from_triple(triple).create_target_machine(cpu, features, opt=3, jit=True)


@functools.cache
def _engine(form: QuantFormat, target: IntegerSet) -> Any:
    """Returns what holds a format's machine code. The IR is already as it should be, so no optimizer runs on it."""
    path = jit.CACHE_DIRECTORY / f"quantized-{hashlib.sha256(repr((form, target)).encode()).hexdigest()[:16]}.o"
    with jit.compile_lock():
        if not path.exists():
            module = binding.parse_assembly(str(write_routines(form, target)))
            write_atomically(path, target_machine().emit_object(module))
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())
    engine.add_object_file(str(path))
    engine.finalize_object()
    return engine


def routine_addresses(form: QuantFormat, target: IntegerSet) -> dict[str, Any]:
    return {name: _engine(form, target).get_function_address(name) for name in _NAMES}


@intrinsic
def call(typing_context: Any, routine: Any, arguments: Any) -> Any:
    """Calls the routine at an address with a tuple of integers."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        values = [context.cast(b, b.extract_value(args[1], at), kind, types.int64) for at, kind in enumerate(arguments)]
        b.call(b.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [I64] * len(values)).as_pointer()), values)

    return types.none(types.int64, arguments), emit
