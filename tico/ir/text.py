"""The text form of a Graph, for people to read."""

from textwrap import indent

from tico.ir.graph import Graph, Value


def graph_text(graph: Graph) -> str:
    names = {value: f"%{value.name}" for value in (*graph.inputs, *graph.state_before.values())}

    def show(value: Value) -> str:
        if value.data is None:
            return names[value]
        return f"{value.name}<{value.type}>" if value.scalar is None else repr(value.scalar)

    lines = [f"input {names[value]}: {value.type}" for value in graph.inputs]
    lines += [f"state {names[value]}: {value.type}" for value in graph.state_before.values()]
    for node in graph.nodes:
        for value in node.outputs:
            names[value] = f"%{len(names)}"
        nested, plain = (node.attrs, {}) if node.op.nests else ({}, node.attrs)
        attrs = [f"{key}={item}" for key, item in plain.items() if item != node.op.defaults.get(key)]
        results = ", ".join(f"{names[value]}: {value.type}" for value in node.outputs)
        where = f"  # {node.source}" if node.source.file else ""
        lines.append(f"{results} = {node.op}({', '.join([*map(show, node.inputs), *attrs])}){where}")
        lines += [f"  {key}:\n{indent(graph_text(inner), '    ')}" for key, inner in nested.items()]
    lines += [f"store {name} = {show(value)}" for name, value in graph.state_after.items()]
    return "\n".join([*lines, f"return {', '.join(map(show, graph.outputs))}"])
