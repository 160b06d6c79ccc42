"""A SIMD type for Numba kernels: a vector of `LANES` or `LANES // 2` float32 values.

LLVM splits the vector across the CPU's registers. An explicit vector type keeps accumulators in registers across loops
of unknown length, which the auto-vectoriser does not.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, overload, register_model

# Numba keys its cache by the same features, so one cache can serve CPUs of both widths.
_CPU_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
REGISTER_LANES = 16 if "+avx512f" in _CPU_FEATURES.split(",") else 8  # float32 values in one register
LANES = 4 * REGISTER_LANES  # saved formats must not depend on it
CACHED_COLUMNS = 24 * 1024 // (4 * LANES)  # columns of a tile that fit a 32 kB L1 cache with room to spare

_INDEX = ir.IntType(32)
_REGISTER_VECTOR = ir.VectorType(ir.FloatType(), REGISTER_LANES)
_FMA_FLAGS = ("contract",)  # allows fused multiply-add, and still propagates NaN
_CACHE_LINE = 64
_READ_INTO_L1 = (0, 3, 1)  # llvm.prefetch arguments: read, maximum locality, data cache


class _LanesType(types.Type):
    def __init__(self, count: int) -> None:
        super().__init__(name=f"Lanes{count}")
        self.count = count


_FULL, _HALF = _LanesType(LANES), _LanesType(LANES // 2)


def _get_vector_type(lanes: _LanesType) -> ir.VectorType:
    return ir.VectorType(ir.FloatType(), lanes.count)


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _get_vector_type(numba_type))


def _build_index_vector(values: list[int]) -> ir.Constant:
    return ir.Constant(ir.VectorType(_INDEX, len(values)), values)


def _broadcast(context: Any, builder: Any, lanes: _LanesType, numba_type: Any, value: Any) -> Any:
    if numba_type == lanes:
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    first = builder.insert_element(ir.Constant(_get_vector_type(lanes), ir.Undefined), scalar, _INDEX(0))
    return builder.shuffle_vector(first, first, _build_index_vector([0] * lanes.count))


def _emit_address(context: Any, builder: Any, signature: Any, args: Any, vector: ir.VectorType) -> Any:
    """Emit the address of vector number `args[1]` in the contiguous float32 array `args[0]`."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    index = context.cast(builder, args[1], signature.args[1], types.intp)
    start = builder.gep(data, [builder.mul(index, index.type(vector.count))])
    return builder.bitcast(start, vector.as_pointer())


def _split_into_registers(builder: Any, vector: Any) -> list[Any]:
    spans = (list(range(start, start + REGISTER_LANES)) for start in range(0, vector.type.count, REGISTER_LANES))
    return [builder.shuffle_vector(vector, vector, _build_index_vector(span)) for span in spans]


def _emit_add(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b)


def _emit_max(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


def _emit_reduction(builder: Any, vector: Any, emit: Callable[[Any, Any, Any], Any]) -> Any:
    while (half := vector.type.count // 2) > 0:
        low = builder.shuffle_vector(vector, vector, _build_index_vector(list(range(half))))
        high = builder.shuffle_vector(vector, vector, _build_index_vector(list(range(half, 2 * half))))
        vector = emit(builder, low, high)
    return builder.extract_element(vector, _INDEX(0))


def _define_elementwise(emit: Callable[[Any, Any, Any], Any]) -> Any:
    """Define a binary intrinsic on vectors. Either operand may be a scalar."""

    @intrinsic
    def operation(_: Any, left: Any, right: Any) -> Any:
        lanes = left if isinstance(left, _LanesType) else right

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            operands = (_broadcast(context, builder, lanes, *pair) for pair in zip(signature.args, args, strict=True))
            return emit(builder, *operands)

        return lanes(left, right), generate

    return operation


def _overload_operator(instruction: str, *symbols: Any) -> None:
    operation = _define_elementwise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=_FMA_FLAGS))
    for symbol in symbols:
        overload(symbol)(lambda a, b: (lambda a, b: operation(a, b)) if {a, b} & {_FULL, _HALF} else None)


_overload_operator("fadd", operator.add, operator.iadd)
_overload_operator("fsub", operator.sub)
_overload_operator("fmul", operator.mul)
_overload_operator("fdiv", operator.truediv)

# A NaN in the first operand propagates, so that divergence is detected.
maximum = _define_elementwise(_emit_max)
minimum = _define_elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a))
greater = _define_elementwise(lambda builder, a, b: builder.uitofp(builder.fcmp_ordered(">", a, b), a.type))


def _define_splat(lanes: _LanesType) -> Any:
    @intrinsic
    def splat(_: Any, scalar: Any) -> Any:
        return lanes(scalar), lambda context, builder, signature, args: _broadcast(
            context, builder, lanes, scalar, args[0]
        )

    return splat


splat, splat_half = _define_splat(_FULL), _define_splat(_HALF)


def _define_llvm_intrinsic(name: str) -> Any:
    @intrinsic
    def operation(_: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            prototype = ir.FunctionType(args[0].type, [args[0].type])
            function = cgutils.get_or_insert_function(builder.module, prototype, f"llvm.{name}.v{value.count}f32")
            return builder.call(function, args)

        return value(value), generate

    return operation


sqrt = _define_llvm_intrinsic("sqrt")
rint = _define_llvm_intrinsic("rint")


def _define_reduction(emit: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def reduce(_: Any, value: Any) -> Any:
        return types.float32(value), lambda context, builder, signature, args: _emit_reduction(builder, args[0], emit)

    return reduce


reduce_sum = _define_reduction(_emit_add)
reduce_max = _define_reduction(_emit_max)


@intrinsic
def mask_greater(_: Any, value: Any, limit: Any) -> Any:
    """Return a bit mask whose bit `i` is set if lane `i` of `value` exceeds the scalar `limit`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        above = builder.fcmp_ordered(">", args[0], _broadcast(context, builder, value, limit, args[1]))
        return builder.zext(builder.bitcast(above, ir.IntType(value.count)), ir.IntType(64))

    return types.uint64(value, limit), generate


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    return types.int64(word), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def count_trailing_zeros(_: Any, word: Any) -> Any:
    return word(word), lambda context, builder, signature, args: builder.cttz(args[0], cgutils.true_bit)


def _define_load(lanes: _LanesType) -> Any:
    @intrinsic
    def load(_: Any, array: Any, index: Any) -> Any:
        """Load vector number `index` of a contiguous float32 array, without a bounds check."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vector = _get_vector_type(lanes)
            return builder.load(_emit_address(context, builder, signature, args, vector), align=4, typ=vector)

        return lanes(array, index), generate

    return load


load, load_half = _define_load(_FULL), _define_load(_HALF)


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _emit_address(context, builder, signature, args, args[2].type), align=4)

    return types.void(array, index, value), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch what `load(array, index)` would read. An out-of-bounds `index` is safe."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = builder.bitcast(
            _emit_address(context, builder, signature, args, _get_vector_type(_FULL)), cgutils.voidptr_t
        )
        prototype = ir.FunctionType(ir.VoidType(), [start.type, *[_INDEX] * 3])
        function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        for offset in range(0, 4 * LANES, _CACHE_LINE):
            builder.call(function, [builder.gep(start, [_INDEX(offset)]), *map(_INDEX, _READ_INTO_L1)])

    return types.void(array, index), generate


@intrinsic
def add_dot(_: Any, sums: Any, index: Any, left: Any, right: Any) -> Any:
    """Accumulate `left · right` into `sums[index]`, a row of `REGISTER_LANES` partial sums. See `take_sum`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _emit_address(context, builder, signature, args, _REGISTER_VECTOR)
        accumulator = builder.load(address, align=4, typ=_REGISTER_VECTOR)
        for a, b in zip(_split_into_registers(builder, args[2]), _split_into_registers(builder, args[3]), strict=True):
            accumulator = builder.fadd(accumulator, builder.fmul(a, b, flags=_FMA_FLAGS), flags=_FMA_FLAGS)
        builder.store(accumulator, address, align=4)

    return types.void(sums, index, left, right), generate


@intrinsic
def take_sum(_: Any, sums: Any, index: Any) -> Any:
    """Return the total of the partial sums that `add_dot` left in `sums[index]`, and reset them to zero."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _emit_address(context, builder, signature, args, _REGISTER_VECTOR)
        partials = builder.load(address, align=4, typ=_REGISTER_VECTOR)
        builder.store(ir.Constant(_REGISTER_VECTOR, None), address, align=4)
        return _emit_reduction(builder, partials, _emit_add)

    return types.float32(sums, index), generate
