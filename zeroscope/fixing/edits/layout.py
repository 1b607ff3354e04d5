"""Moves code to another depth. Comments and continuation lines go along, and the insides of strings do not."""

from __future__ import annotations

# libcst is imported by each function, as that takes longer than the analysis of a small run.


def indented(code: str, indent: str) -> str:
    import libcst as cst

    class BareBlankLines(cst.CSTTransformer):
        def leave_EmptyLine(self, original_node: cst.EmptyLine, updated_node: cst.EmptyLine) -> cst.EmptyLine:
            return updated_node if updated_node.comment else updated_node.with_changes(indent=False)

    module = cst.parse_module(f"pass\n{code}").visit(BareBlankLines())
    block = cst.IndentedBlock(module.body, indent=indent, footer=module.footer)
    return module.code_for_node(block).split("\n", 2)[2]


def dedented(code: str, indent: str) -> str:
    import libcst as cst

    module = cst.parse_module(f"if 1:\n{indent}pass\n{code}")
    block = cst.ensure_type(cst.ensure_type(module.body[0], cst.If).body, cst.IndentedBlock)
    return module.with_changes(body=block.body[1:], footer=[*block.footer, *module.footer]).code
