"""The user's `if` or `while` on a tensor, written again with `torch.cond` or `torch.while_loop`, for an error."""

import ast
import linecache
import traceback
from collections.abc import Sequence
from textwrap import indent

from tico.support.user_code import is_library

_MOST_LINES = 24


def _names(nodes: Sequence[ast.AST], kind: type) -> list[str]:
    found = [part for node in nodes for part in ast.walk(node)]
    names = [part.id for part in found if isinstance(part, ast.Name) and isinstance(part.ctx, kind)]
    updated = [part.target for part in found if isinstance(part, ast.AugAssign)]
    return list(dict.fromkeys([*names, *(part.id for part in updated if isinstance(part, ast.Name))]))


def _predicate(test: ast.expr) -> str:
    """`and`, `or` and `not` ask a tensor for its value, so they become operators."""
    match test:
        case ast.BoolOp(op=op, values=values):
            return (" & " if isinstance(op, ast.And) else " | ").join(f"({_predicate(part)})" for part in values)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return f"torch.logical_not({_predicate(operand)})"
        case ast.Call(func=ast.Name(id="bool"), args=[operand]):
            return _predicate(operand)
    return ast.unparse(test).replace(".item()", "")


class _OutOfPlace(ast.NodeTransformer):
    """A branch may not change its operands, which `x += 1` would."""

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if not isinstance(node.target, ast.Name):
            return node
        value = ast.BinOp(ast.Name(node.target.id, ast.Load()), node.op, node.value)
        return ast.copy_location(ast.Assign([node.target], value), node)


def _returned(value: ast.expr) -> str:
    """A branch may not return an operand as it is."""
    if isinstance(value, ast.Tuple):
        return ", ".join(map(_returned, value.elts))
    return ast.unparse(value) + ".clone()" * isinstance(value, ast.Name)


def _function(name: str, operands: Sequence[str], body: Sequence[ast.stmt], results: Sequence[str]) -> str:
    lines = [ast.unparse(ast.fix_missing_locations(_OutOfPlace().visit(statement))) for statement in body]
    changed = _names(body, ast.Store)
    if body and isinstance(last := body[-1], ast.Return) and last.value is not None:
        is_computed = isinstance(last.value, ast.Name) and last.value.id in changed
        lines[-1] = lines[-1] if is_computed else f"return {_returned(last.value)}"
    else:
        returned = ", ".join(each if each in changed else f"{each}.clone()" for each in results)
        lines.append(f"return {returned}" + "," * (name == "step" and len(results) == 1))
    return f"def {name}({', '.join(operands)}):\n" + indent("\n".join(lines), "    ")


def _tuple(names: Sequence[str]) -> str:
    return f"({', '.join(names)}{',' * (len(names) == 1)})"


def _known_before(statement: ast.stmt, function: ast.AST) -> set[str]:
    """The function's arguments, and the variables that earlier lines assign."""
    parts = [part for part in ast.walk(function) if getattr(part, "lineno", statement.lineno) < statement.lineno]
    assigned = {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
    return assigned | {part.arg for part in parts if isinstance(part, ast.arg)}


def _as_cond(statement: ast.If, following: Sequence[ast.stmt], known: set[str]) -> str:
    returns = isinstance(statement.body[-1], ast.Return)
    goes_on = returns and not (statement.orelse and isinstance(statement.orelse[-1], ast.Return))
    sides = [statement.body, [*statement.orelse, *(following if goes_on else ())]]
    first, second = (_names(side, ast.Store) for side in sides)
    changed = list(dict.fromkeys([*first, *second]))
    operands = [name for name in changed if name in known]
    results = [name for name in changed if name in known or (name in first and name in second)]
    functions = [_function(name, operands, side, results) for name, side in zip(("if_true", "if_false"), sides)]
    target = "return " if returns else f"{', '.join(results)} = " * bool(results)
    call = f"torch.cond({_predicate(statement.test)}, if_true, if_false, {_tuple(operands)})"
    return "\n".join([*functions, target + call])


def _as_while_loop(statement: ast.While, known: set[str]) -> str:
    carried = [name for name in _names(statement.body, ast.Store) if name in known]
    condition = f"lambda {', '.join(carried)}: {_predicate(statement.test)}"
    call = f"{_tuple(carried)} = torch.while_loop({condition}, step, {_tuple(carried)})"
    return f"{_function('step', carried, statement.body, carried)}\n{call}"


def _can_be_a_function(statements: Sequence[ast.stmt]) -> bool:
    leaves = ast.Break | ast.Continue | ast.Raise | ast.Yield
    return not any(isinstance(part, leaves) for statement in statements for part in ast.walk(statement))


def _rewritten(tree: ast.AST, line: int) -> str | None:
    def is_tested(node: ast.If | ast.IfExp | ast.While) -> bool:
        return node.test.lineno <= line <= (node.test.end_lineno or line)

    functions = [part for part in ast.walk(tree) if isinstance(part, ast.FunctionDef)]
    function = next((f for f in reversed(functions) if f.lineno <= line <= (f.end_lineno or line)), tree)
    for node in ast.walk(function):
        if isinstance(node, ast.IfExp) and is_tested(node):
            sides = ", ".join(f"lambda: {_returned(side)}" for side in (node.body, node.orelse))
            return f"torch.cond({_predicate(node.test)}, {sides})"
        for block in (getattr(node, field, None) for field in ("body", "orelse")):
            for place, statement in enumerate(block if isinstance(block, list) else ()):
                if isinstance(statement, ast.If | ast.While) and is_tested(statement):
                    if not _can_be_a_function([statement]):
                        return None
                    known = _known_before(statement, function)
                    if isinstance(statement, ast.While):
                        return _as_while_loop(statement, known)
                    return _as_cond(statement, block[place + 1 :], known)  # type: ignore[index]
    return None


def with_control_flow(error: BaseException) -> str | None:
    """The statement that raised `error` in the user's code, rewritten. None if it is no plain branch or loop."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_library(frame.filename)]
    if not frames:
        return None
    try:
        tree = ast.parse("".join(linecache.getlines(frames[-1].filename)))
    except SyntaxError:  # the file has changed since it was imported
        return None
    text = _rewritten(tree, frames[-1].lineno or 0)
    return indent(text, "    ") if text and text.count("\n") < _MOST_LINES else None
