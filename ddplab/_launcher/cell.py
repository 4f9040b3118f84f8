"""The body of a `%%ranks` cell as a function of the rank, with the variables that it uses."""

import ast
import os
import sys
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from ddplab._launcher.pickling import global_names


@dataclass
class Cell:
    body: CodeType
    last: CodeType | None  # a closing expression, whose value is the rank's result
    variables: dict[str, Any]
    anchor: FunctionType

    @classmethod
    def compile(cls, source: str, file: str, namespace: dict[str, Any]) -> "Cell":
        tree = ast.parse(source, file)
        last = None
        if tree.body and isinstance(closing := tree.body[-1], ast.Expr):
            last = compile(ast.Expression(closing.value), file, "eval", dont_inherit=True)
        used = global_names(compile(tree, file, "exec", dont_inherit=True))
        del tree.body[len(tree.body) - bool(last) :]
        variables = {
            name: namespace[name]
            for name, is_read_first in used.items()
            if name in namespace and name not in ("rank", "world_size")
            # The cell's own `with open(...) as file` must not fail over an old `file`.
            if is_read_first or _can_pickle(namespace[name])
        }
        # Functions that share globals here share them in a rank. An empty one thus leads to the
        # globals of the notebook's functions, so that they and the body see the same variables.
        anchor = FunctionType(compile("", file, "exec"), namespace, "anchor")
        return cls(compile(tree, file, "exec", dont_inherit=True), last, variables, anchor)

    def __call__(self, rank: int) -> Any:
        namespace = self.anchor.__globals__
        namespace.update(self.variables, rank=rank, world_size=int(os.environ["WORLD_SIZE"]))

        def look_up(name: str) -> Any:
            if name not in namespace:
                raise AttributeError(f"module '__main__' has no attribute {name!r}")
            return namespace[name]

        vars(sys.modules["__main__"])["__getattr__"] = look_up  # for plain pickle
        exec(self.body, namespace)
        return eval(self.last, namespace) if self.last else None


def _can_pickle(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
