"""Users' text in the formats that tables are written in."""

import re

_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$"},
}


def for_spreadsheets(cell: str) -> str:
    """One would otherwise run it as a formula."""
    return f"'{cell}" if re.match(r"[-=+@\t\r]", cell) else cell


def for_markdown(cell: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(cell.split()))


def for_latex(cell: str) -> str:
    return "".join(_LATEX.get(sign, sign) for sign in " ".join(cell.split()))
