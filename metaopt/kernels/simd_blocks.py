"""The inner loops of matrix products: blocks of sums that stay in registers.

An *operand* is (array, start, across, along): its element [i, k] lies at start + i·across + k·along. The loops are
written as LLVM code, since numba cannot unroll over a block's size.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from metaopt.kernels.simd import (
    HALF,
    LANES,
    Array,
    aligned,
    allocating,
    compiled,
    emit_prefetch,
    first_number,
    inlined,
    load_some,
    pasted,
    store_some,
)

Operand = tuple[Array, int, int, int]
Matrix = tuple[Array, int, int]  # An array, a start, and the distance between rows.
# AVX-512 has 32 registers and AVX2 has 16. They must hold a block's sums, SUM_ROWS factors and one more.
TALL, SUM_ROWS, SUM_COLUMNS = (8, 4, 6) if HALF == 16 else (6, 3, 4)
SUMS = -(-SUM_ROWS * SUM_COLUMNS // HALF) * HALF  # The room that a block of `add_lane_sums` takes.

_BAND = 48  # A multiple of either TALL.
_REGISTER = ir.VectorType(ir.FloatType(), HALF)


class Emitter:
    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder

    def fields(self, kind: Any, operand: Any) -> list[Any]:
        """A pointer to its array, then its numbers."""
        context, builder = self.context, self.builder
        array, *numbers = cgutils.unpack_tuple(builder, operand)
        numbers = [context.cast(builder, x, t, types.intp) for x, t in zip(numbers, kind[1:], strict=True)]
        return [first_number(context, builder, kind[0], array), *numbers]

    def pointers(self, kind: Any, operand: Any) -> Callable[..., Any]:
        """(i, k) → the address of element [i, k]."""
        builder, (array, start, across, along) = self.builder, self.fields(kind, operand)
        first = builder.gep(array, [start])

        def pointer(i: int, k: Any) -> Any:
            row = builder.gep(first, [builder.mul(across, across.type(i))])
            return builder.gep(row, [builder.mul(along, k)])

        return pointer

    def held(self, pointer: Any) -> Any:
        """Keeps it in a register. Empty assembly hides its origin from LLVM, which would work it out in every round."""
        return self.builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)

    def load(self, pointer: Any) -> Any:
        return self.builder.load(self.builder.bitcast(pointer, _REGISTER.as_pointer()), align=4)

    def store(self, pointer: Any, vector: Any) -> None:
        self.builder.store(vector, self.builder.bitcast(pointer, _REGISTER.as_pointer()), align=4)

    def shuffle(self, x: Any, y: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(x, y, ir.Constant(ir.VectorType(ir.IntType(32), HALF), lanes))

    def broadcast(self, pointer: Any) -> Any:
        vector = self.builder.insert_element(_REGISTER(None), self.builder.load(pointer), ir.IntType(32)(0))
        return self.shuffle(vector, vector, [0] * HALF)

    def sums(self, count: int) -> list[Any]:
        return [cgutils.alloca_once_value(self.builder, _REGISTER(None)) for _ in range(count)]

    def multiply_add(self, total: Any, x: Any, y: Any) -> None:
        builder = self.builder
        product = builder.fmul(x, y, flags=["contract"])
        builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)

    def combine(self, factors: Sequence[float], vectors: Sequence[Any]) -> Any:
        """Σ factor·vector. It starts from a factor of 1 if there is one, which LLVM then need not multiply by."""
        terms = sorted((pair for pair in zip(factors, vectors, strict=True) if pair[0]), key=lambda pair: pair[0] != 1)
        products = (self.builder.fmul(x, _REGISTER([float(k)] * HALF), flags=["contract"]) for k, x in terms)
        return reduce(partial(self.builder.fadd, flags=["contract"]), products)

    def across_lanes(self, vectors: list[Any]) -> list[Any]:
        """Each vector's sum, as one lane of the result. Every round folds two vectors into one."""
        gap = HALF // 2
        while gap:
            low = [lane for lane in range(2 * HALF) if not lane & gap]
            pairs = zip(vectors[::2], [*vectors[1::2], _REGISTER(None)], strict=False)
            vectors = [
                self.builder.fadd(self.shuffle(x, y, low), self.shuffle(x, y, [lane + gap for lane in low]))
                for x, y in pairs
            ]
            gap //= 2
        return vectors


def _product_block(rows: int) -> Any:
    @intrinsic
    def block(_: Any, a: Any, b: Any, depth: Any, out: Any, add: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            code = Emitter(context, builder)
            left, right, result = (code.pointers(signature.args[n], args[n]) for n in (0, 1, 3))
            sums = [code.sums(2) for _ in range(rows)]
            places = [(sums[i][half], result(i, args[2].type(half))) for i in range(rows) for half in range(2)]
            with builder.if_then(args[4]):
                for total, place in places:
                    builder.store(code.load(place), total)

            def add_products(factor_at: Callable[..., Any]) -> None:
                with cgutils.for_range(builder, args[2]) as loop:
                    halves = [code.load(right(half, loop.index)) for half in range(2)]
                    for i in range(rows):
                        factor = code.broadcast(factor_at(i, loop.index))
                        for total, half in zip(sums[i], halves, strict=True):
                            code.multiply_add(total, factor, half)

            along = builder.extract_value(args[0], 3)
            with builder.if_else(builder.icmp_signed("==", along, along.type(1))) as (row_major, otherwise):
                with row_major:
                    starts = [code.held(left(i, args[2].type(0))) for i in range(rows)]
                    add_products(lambda i, k: builder.gep(starts[i], [k]))
                with otherwise:
                    add_products(left)
            for total, place in places:
                code.store(place, builder.load(total))

        return types.void(a, b, types.intp, out, types.boolean), emit

    return block


_tall_block, _short_block, _one_row = map(_product_block, (TALL, 4, 1))


@compiled
def product(a: Operand, rows: int, depth: int, b: Operand, out: Operand, add: bool) -> None:
    """Sets out[i, j] to Σ_k a[i, k]·b[j, k] for two j, or adds that. Elements of `b` and `out` are half vectors."""
    done = 0
    while done < rows:
        rest = rows - done
        fours_fit = rest == 8 and TALL < 8
        size = TALL if rest >= TALL and not fours_fit else 4 if rows - add * done >= 4 else 1
        top = min(done, rows - size)  # A last block that does not add may overlap the one before.
        left, result = (a[0], a[1] + top * a[2], a[2], a[3]), (out[0], out[1] + top * out[2], out[2], out[3])
        if size == TALL:
            _tall_block(left, b, depth, result, add)
        elif size == 4:
            _short_block(left, b, depth, result, add)
        else:
            _one_row(left, b, depth, result, add)
        done += size


@intrinsic
def _bare(_: Any, operand: Any) -> Any:
    """With a pointer for its array. numba would compile a function anew for each kind of array, and each constant."""
    kind = types.Tuple([types.CPointer(types.float32), *[types.intp] * (len(operand) - 1)])
    return kind(operand), lambda c, b, _, a: c.make_tuple(b, kind, Emitter(c, b).fields(operand, a[0]))


@pasted
def multiply(a: Operand, rows: int, depth: int, b: Matrix, out: Matrix, columns: int, add: bool) -> None:
    """out = a·b, or adds that."""
    _multiply(_bare(a), rows, depth, _bare(b), _bare(out), columns, np.bool_(add))


@compiled
def _multiply(a: Operand, rows: int, depth: int, b: Matrix, out: Matrix, columns: int, add: bool) -> None:
    """A band of rows is finished before the next, so that it stays in the cache."""
    whole = columns - columns % HALF
    for top in range(0, rows, _BAND):
        band, first = (a[0], a[1] + top * a[2], a[2], a[3]), out[1] + top * out[2]
        for column in range(0, whole, LANES):
            gap = HALF if column + LANES <= whole else 0  # A lone half vector is done twice over.
            right, result = (b[0], b[1] + column, gap, b[2]), (out[0], first + column, out[2], gap)
            product(band, min(_BAND, rows - top), depth, right, result, add)
    for row in range(rows if whole < columns else 0):
        at = out[1] + row * out[2] + whole
        total = load_some(out[0], at, add * (columns - whole))
        for k in range(depth):
            factor = a[0][a[1] + row * a[2] + k * a[3]]
            total = total + factor * load_some(b[0], b[1] + k * b[2] + whole, columns - whole)
        store_some(out[0], at, columns - whole, total)


@pasted
def add_product(a: Operand, rows: int, depth: int, b: Matrix, out: Matrix, columns: int) -> None:
    multiply(a, rows, depth, b, out, columns, True)


@inlined
def times_rows(a: Operand, rows: int, depth: int, source: Array, first: int, target: Array, top: int) -> None:
    """`product` on rows of lanes: target[top + i] = Σ_k a[i, k]·source[first + k]."""
    product(a, rows, depth, (source, first * LANES, HALF, LANES), (target, top * LANES, LANES, HALF), False)


@intrinsic
def add_lane_sums(_: Any, a: Any, b: Any, depth: Any, gap: Any, out: Any, at: Any) -> Any:
    """out[at + i·SUM_COLUMNS + j] += Σ_k a[i, k]·b[j, k], summed over the lanes of those elements.

    An element is two half vectors, `gap` apart.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code = Emitter(context, builder)
        left, right = (code.pointers(signature.args[n], args[n]) for n in (0, 1))
        sums = code.sums(SUM_ROWS * SUM_COLUMNS)
        for half in args[3].type(0), args[3]:  # In one loop, LLVM would load both halves early and spill the sums.
            with cgutils.for_range(builder, args[2]) as loop:
                factors = [code.load(builder.gep(left(i, loop.index), [half])) for i in range(SUM_ROWS)]
                for i in range(SUM_ROWS if half is args[3] else 0):  # The next block's, as this one's are here by now.
                    emit_prefetch(builder, left(SUM_ROWS + i, loop.index), nearest=True)
                for j in range(SUM_COLUMNS):
                    x = code.load(builder.gep(right(j, loop.index), [half]))
                    for total, factor in zip(sums[j::SUM_COLUMNS], factors, strict=True):
                        code.multiply_add(total, factor, x)
        first = builder.gep(context.make_array(out)(context, builder, args[4]).data, [args[5]])
        for index, vector in enumerate(code.across_lanes([builder.load(total) for total in sums])):
            pointer = builder.gep(first, [args[5].type(index * HALF)])
            code.store(pointer, builder.fadd(code.load(pointer), vector))

    return types.void(a, b, types.intp, types.intp, out, types.intp), emit


@allocating
def add_dot_products(a: Array, rows: int, b: Array, out: Array) -> None:
    """out += a·bᵀ, for a matrix `b`, and an `a` that begins with `rows` rows as long as its."""
    (columns, depth), sums = b.shape, aligned((np.intp(SUMS),))
    whole, across, down = depth // LANES, depth * (rows >= SUM_ROWS), depth * (columns >= SUM_COLUMNS)
    height, width = SUM_ROWS if across else 1, SUM_COLUMNS if down else 1  # Too few are taken one by one.
    for top in range(0, rows, height):
        for left in range(0, columns, width):
            i, j = min(top, rows - height), min(left, columns - width)  # The last blocks overlap the ones before.
            sums.fill(0)
            add_lane_sums((a, i * depth, across, HALF), (b, j * depth, down, HALF), whole, whole * HALF, sums, 0)
            for row in range(top, i + height):
                for column in range(left, j + width):
                    out[row, column] += sums[(row - i) * SUM_COLUMNS + column - j]
    rest, zero = depth - whole * LANES, np.intp(0)
    if rest:
        tails, a_tails = aligned((rest, columns)), (a, depth - rest, depth, np.intp(1))
        for column in range(columns):
            for k in range(rest):
                tails[k, column] = b[column, depth - rest + k]
        add_product(a_tails, rows, rest, (tails, zero, columns), (out, zero, columns), columns)


@intrinsic
def _transpose_block(_: Any, source: Any, target: Any) -> Any:
    """Transposes HALF × HALF numbers, whose rows are the operands' elements [i, 0]."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code, zero = Emitter(context, builder), context.get_constant(types.intp, 0)
        old, new = (code.pointers(signature.args[n], args[n]) for n in (0, 1))
        rows = [code.load(old(i, zero)) for i in range(HALF)]
        woven = [lane // 2 + lane % 2 * HALF for lane in range(2 * HALF)]
        for _ in range(HALF.bit_length() - 1):
            pairs = zip(rows[: HALF // 2], rows[HALF // 2 :], strict=True)
            rows = [code.shuffle(x, y, lanes) for x, y in pairs for lanes in (woven[:HALF], woven[HALF:])]
        for i, row in enumerate(rows):
            code.store(new(i, zero), row)

    return types.void(source, target), emit


@compiled
def transpose(source: Matrix, rows: int, columns: int, target: Matrix) -> None:
    """Both sizes are at least HALF."""
    for top in range(0, rows, HALF):
        for left in range(0, columns, HALF):
            i, j = min(top, rows - HALF), min(left, columns - HALF)  # The last blocks overlap the ones before.
            old, new = source[1] + i * source[2] + j, target[1] + j * target[2] + i
            _transpose_block((source[0], old, source[2], 0), (target[0], new, target[2], 0))
