"""Tells PyTorch which tensors a user's kernel may write.

PyTorch finds that out by walking Triton's MLIR. smalti has none, but it knows the answer, so it presents a function
with one store for each such tensor. The methods here are those that the walk calls.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence


class _Node:
    def id(self) -> int:
        return id(self)


class _Body(_Node):
    """A function's one block, which also stands for its region."""

    def __init__(self, arguments: Sequence[_Node]) -> None:
        self.arguments = arguments

    def get_num_arguments(self) -> int:
        return len(self.arguments)

    def get_argument(self, index: int) -> _Node:
        return self.arguments[index]

    def get_parent(self) -> _Body:
        return self


class _Operation:
    def __init__(self, name: str, block: _Body | None, operands: Sequence[_Node] = ()) -> None:
        self.name, self.block, self.operands = name, block, operands

    def get_name(self) -> str:
        return self.name

    def get_block(self) -> _Body | None:
        return self.block

    def get_num_operands(self) -> int:
        return len(self.operands)

    def get_operand(self, index: int) -> _Node:
        return self.operands[index]

    def get_num_results(self) -> int:
        return 0

    def get_num_regions(self) -> int:
        return 0


class Writes(_Operation):
    """A function, which also stands for its module. `written` has a flag for each of its arguments."""

    def __init__(self, symbol: str, written: Sequence[bool]) -> None:
        super().__init__("tt.func", None)
        self.symbol, self.written = symbol, written
        self.body = _Body([_Node() for _ in written])

    def get_num_regions(self) -> int:
        return 1

    def get_region(self, index: int) -> _Body:
        return self.body

    def get_str_attr(self, name: str) -> str:
        return self.symbol

    def verify(self) -> bool:
        return True

    def walk(self, visit: Callable[[_Operation], object]) -> None:
        for argument, is_written in zip(self.body.arguments, self.written, strict=True):
            if is_written:
                visit(_Operation("tt.store", self.body, [argument]))
        visit(_Operation("tt.return", self.body))
        visit(self)
