"""Write api.md from the docstrings."""

import dataclasses
import inspect
import re
from pathlib import Path

import secant

FIRST = ["fit", "scipy_method", "SecantOptimizer", "QuasiNewton", "OnlineOptimizer", "OnlineQuasiNewton"]
METHODS = ["step", "report", "refresh", "add_param_group", "state_dict", "load_state_dict", "plot", "restore_best"]


def signature(name, function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return f"`{name}{found.replace(parameters=bare, return_annotation=found.empty)}`"


def description(thing):
    text, _, arguments = inspect.cleandoc(thing.__doc__).partition("Args:\n")
    entries = re.findall(r"^    ([*\w]+): (.*(?:\n {8}.*)*)", arguments, re.MULTILINE)
    rows = [f"| `{name}` | {' '.join(meaning.split())} |" for name, meaning in entries]
    return "\n".join([text.strip(), *(["", "| argument | meaning |", "|---|---|", *rows] if rows else [])])


def paragraphs(name):
    thing = getattr(secant, name)
    yield f"## `{name}`"
    if inspect.isfunction(thing) or thing is secant.SecantOptimizer:
        yield signature(name, thing)
    yield description(thing)
    if dataclasses.is_dataclass(thing):
        yield "Fields: " + ", ".join(f"`{field.name}`" for field in dataclasses.fields(thing)) + "."
    if hasattr(thing, "as_published"):
        yield "`as_published(params, **options)` gives the paper's settings."
    inherits = secant.SecantOptimizer in getattr(thing, "__mro__", ())[1:]  # torch copies `step` to each class
    members = vars(thing)
    for method in (method for method in METHODS if method in members and not inherits):
        member = members[method]
        title = f"`{method}`" if isinstance(member, property) else signature(method, member)
        yield f"- {title}: {' '.join(member.__doc__.split())}"


def page():
    names = [*FIRST, *(name for name in secant.__all__ if name not in FIRST)]
    parts = ["# API", "Built from the docstrings by `python docs/build_api.py`."]
    return "\n\n".join(parts + [part for name in names for part in paragraphs(name)]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
