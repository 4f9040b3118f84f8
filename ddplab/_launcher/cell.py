"""The body of a `%%ranks` cell as a function of the rank, with the variables that it uses."""

import ast
import os
import sys
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from ddplab._launcher.pickling import global_names

_RESULT = "<result>"  # a variable that no cell can name


@dataclass
class Cell:
    body: CodeType
    variables: dict[str, Any]
    anchor: FunctionType

    @classmethod
    def compile(cls, source: str, file: str, namespace: dict[str, Any]) -> "Cell":
        tree = ast.parse(source, file)
        if tree.body and isinstance(closing := tree.body[-1], ast.Expr):
            keep = ast.Assign([ast.Name(_RESULT, ast.Store())], closing.value)
            tree.body[-1] = ast.fix_missing_locations(ast.copy_location(keep, closing))
        body = compile(tree, file, "exec", dont_inherit=True)
        variables = {
            name: namespace[name]
            for name, is_read_first in global_names(body).items()
            if name in namespace and name not in ("rank", "world_size")
            # The cell's own `with open(...) as file` must not fail over an old `file`.
            if is_read_first or _can_pickle(namespace[name])
        }
        # Functions that share globals here share them in a rank. An empty one thus leads to the
        # globals of the notebook's functions, so that they and the body see the same variables.
        anchor = FunctionType(compile("", file, "exec"), namespace, "anchor")
        return cls(body, variables, anchor)

    def __call__(self, rank: int) -> Any:
        namespace = self.anchor.__globals__
        namespace.update(self.variables, rank=rank, world_size=int(os.environ["WORLD_SIZE"]))

        def look_up(name: str) -> Any:
            if name not in namespace:
                raise AttributeError(f"module '__main__' has no attribute {name!r}")
            return namespace[name]

        vars(sys.modules["__main__"])["__getattr__"] = look_up  # for plain pickle
        exec(self.body, namespace)
        return namespace.pop(_RESULT, None)


def _can_pickle(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
