"""Hold each Triton kernel's statement of its work to what the interpreter counts. Needs TRITON_INTERPRET=1."""

import contextlib
from collections import defaultdict
from unittest import mock

import numpy as np
from triton.runtime import interpreter

from benchmarks.cost.counter import stated_work


class Tally:
    """One launch. Accesses are noted for each program, since a byte counts as often as any one program visits it."""

    def __init__(self):
        self.flops = 0
        self.vector = 0
        self._visits = defaultdict(lambda: defaultdict(list))

    def visit(self, direction, pointers, mask):
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        addresses = pointers.data[np.broadcast_to(getattr(mask, "data", mask), pointers.data.shape).astype(bool)]
        self._visits[direction, size][interpreter.interpreter_builder.grid_idx].append(np.unique(addresses))

    @property
    def bytes(self):
        total = 0
        for (_, size), programs in self._visits.items():
            visited = [np.unique(np.concatenate(visits), return_counts=True) for visits in programs.values()]
            addresses, counts = map(np.concatenate, zip(*visited, strict=True))
            distinct, which = np.unique(addresses, return_inverse=True)
            most = np.zeros(len(distinct), int)
            np.maximum.at(most, which, counts)
            total += size * int(most.sum())
        return total


def _watch(stack, owner, name, note):
    original = getattr(owner, name)

    def watched(self, *args, **options):
        note(*args)
        return original(self, *args, **options)

    stack.enter_context(mock.patch.object(owner, name, watched))


@contextlib.contextmanager
def _tallied():
    tally = Tally()

    def dot(a, b, *_):
        tally.flops += 2 * a.data.size * b.data.shape[-1]

    def elementwise(x, *_):
        tally.vector += x.data.size

    builder = interpreter.InterpreterBuilder
    with contextlib.ExitStack() as stack:
        _watch(stack, builder, "create_masked_load", lambda at, mask, *_: tally.visit("read", at, mask))
        _watch(stack, builder, "create_masked_store", lambda at, _, mask, *__: tally.visit("write", at, mask))
        _watch(stack, builder, "create_atomic_rmw", lambda op, at, _, mask, *__: tally.visit("write", at, mask))
        _watch(stack, builder, "create_dot", dot)
        for name in ("binary_op", "ternary_op", "unary_op", "create_histogram"):
            _watch(stack, builder, name, elementwise)
        _watch(stack, interpreter.ReduceScanOpInterface, "apply", lambda x: elementwise(_first(x).handle))
        yield tally


def _first(values):
    return values[0] if isinstance(values, tuple) else values


@contextlib.contextmanager
def audited(slack=0.15):
    """Fail on a launch that does more than its kernel states, or less by over `slack`. Gives the kernels' names."""
    seen = set()
    launch = interpreter.InterpretedFunction.run

    def run(kernel, *args, grid, warmup, **options):
        stated, _ = stated_work(kernel, args, options, grid)
        with _tallied() as tally:
            launch(kernel, *args, grid=grid, warmup=warmup, **options)
        name = kernel.fn.__name__
        seen.add(name)
        for what in ("bytes", "flops"):
            said, counted = getattr(stated, what), getattr(tally, what)
            assert (1 - slack) * said <= counted <= said, f"{name} states {said} {what}, and does {counted}"
        if stated.vector:
            said, counted = stated.vector, tally.vector
            assert said / 2 <= counted <= said, f"{name} states {said} vector operations, and does {counted}"

    with mock.patch.object(interpreter.InterpretedFunction, "run", run):
        yield seen
