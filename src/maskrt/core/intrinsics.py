"""LLVM intrinsics that Numba does not expose."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def count_trailing_zeros(typing_context: Any, word: Any) -> Any:
    """The index of the lowest set bit of a nonzero `word`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.true_bit)

    return word(word), generate_code


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Prefetch `address` into the CPU cache. An invalid address is ignored."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        builder.call(function, [pointer, int32(0), int32(2), int32(1)])  # read, L2, data

    return types.void(types.uintp), generate_code
