"""Writes LLVM functions on the CPU's own registers. Each lane is one output, so their width cannot reach a result."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from baton.kernels.cpu.target import IntegerSet
from baton.kernels.cpu.vectors import F32, I8, I16, I32, I64, emit_call


class Emitter(ir.IRBuilder):
    """The builder of one function, whose arguments are `count` addresses and integers."""

    def __init__(self, module: ir.Module, name: str, count: int, target: IntegerSet) -> None:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * count), name)
        super().__init__(function.append_basic_block())
        self.args, self.target, self.lanes = function.args, target, target.lanes
        self.floats, self.words = ir.VectorType(F32, self.lanes), ir.VectorType(I32, self.lanes)
        self.shorts, self.bytes = ir.VectorType(I16, 2 * self.lanes), ir.VectorType(I8, 4 * self.lanes)

    def at(self, address: Any, index: Any, stride: Any = 1) -> Any:
        """Returns address + index * stride. The last two may be Python's integers."""
        index, stride = (I64(each) if isinstance(each, int) else each for each in (index, stride))
        return self.add(address, self.mul(index, stride))

    def pointer(self, address: Any, offset: int, kind: Any = I8) -> Any:
        return self.bitcast(self.gep(self.inttoptr(address, I8.as_pointer()), [I64(offset)]), kind.as_pointer())

    def read(self, kind: Any, address: Any, offset: int = 0) -> Any:
        return self.load(self.pointer(address, offset, kind), align=1)

    def write(self, value: Any, address: Any, offset: int = 0) -> None:
        self.store(value, self.pointer(address, offset, value.type), align=1)

    def pick(self, first: Any, second: Any, lanes: Any) -> Any:
        lanes = list(lanes)
        return self.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))

    def broadcast(self, element: Any, address: Any, offset: int) -> Any:
        one = self.insert_element(ir.VectorType(element, 1)(ir.Undefined), self.read(element, address, offset), I32(0))
        return self.pick(one, one, [0] * self.lanes)

    def intrinsic(self, name: str, result: Any, *args: Any) -> Any:
        return emit_call(self, f"llvm.{name}", result, *args)

    def prefetch(self, address: Any, offset: int, level: int) -> None:
        self.intrinsic("prefetch.p0", ir.VoidType(), self.pointer(address, offset), I32(0), I32(4 - level), I32(1))

    def multiply_add(self, x: Any, y: Any, z: Any) -> Any:
        return self.intrinsic(f"fma.v{x.type.count}f32", x.type, x, y, z)

    def x86(self, operation: str, result: Any, *args: Any) -> Any:
        return self.intrinsic(
            f"x86.avx512.{operation}.512" if self.lanes == 16 else f"x86.avx2.{operation}", result, *args
        )

    def pinned(self, value: Any) -> Any:
        """Returns `value`, hidden from LLVM, which would regroup integer sums until their terms spill."""
        return self.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0", [value], side_effect=True)

    @contextmanager
    def loop(self, count: Any) -> Iterator[Any]:
        """Repeats the block `count` times, which is at least once, and gives it the index."""
        entry, body = self.block, self.append_basic_block()
        self.branch(body)
        self.position_at_end(body)
        index = self.phi(I64)
        yield index
        following, done = self.add(index, I64(1)), self.append_basic_block()
        index.add_incoming(I64(0), entry)
        index.add_incoming(following, self.block)
        self.cbranch(self.icmp_signed("<", following, I64(count) if isinstance(count, int) else count), body, done)
        self.position_at_end(done)

    def cases(self, value: Any, numbers: range) -> Iterator[int]:
        """Yields each number while the code for `value` being that number is written. The function then returns."""
        otherwise = self.append_basic_block()
        switch = self.switch(value, otherwise)
        for number in numbers:
            switch.add_case(I64(number), case := self.append_basic_block())
            self.position_at_end(case)
            yield number
            self.branch(otherwise)
        self.position_at_end(otherwise)
