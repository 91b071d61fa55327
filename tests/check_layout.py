#!/usr/bin/env python3
"""Checks that docs/architecture.md lists the modules in src, and that imports run one way.

A module may import only those below it in that page's table. Within a folder, no files
may import each other in a cycle. A folder's mod.rs and its own files may use each other.
Test code is left out.
"""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TEST_MODULES = {"tests", "properties", "simulation"}

Module = tuple[str, ...]


def read_modules() -> dict[Module, str]:
    """Each module's code, without comments and inline tests."""
    modules = {}
    for file in sorted((ROOT / "src").rglob("*.rs")):
        path = file.relative_to(ROOT / "src").with_suffix("").parts
        code = re.sub(r"//.*", "", file.read_text())
        code = re.sub(r"#\[cfg\(test\)\]\nmod \w+ \{.*?\n\}", "", code, flags=re.DOTALL)
        if path not in [("lib",), ("main",)]:
            modules[path[:-1] if path[-1] == "mod" else path] = code
    return modules


def paths_in(code: str) -> Iterator[list[str]]:
    """Every path that begins with `crate` or `super`, with `use` groups expanded."""
    group = re.compile(r"([\w:]+::)\{([^{}]*)\}")
    while group.search(code):
        code = group.sub(
            lambda it: ",".join(it[1] + name.strip() for name in it[2].split(",")), code
        )
    for path in re.findall(r"\b(?:crate|super)(?:::\w+)+", code):
        yield path.split("::")


def resolve(user: Module, path: list[str], modules: dict[Module, str]) -> Module:
    """The module that defines what `path` names, through any re-export."""
    module = () if path[0] == "crate" else user
    for name in path[path[0] == "crate" :]:
        if name == "super":
            module = module[:-1]
        elif (*module, name) in modules:
            module = (*module, name)
        else:
            kinds = "struct|enum|trait|type|const|static|fn"
            item = re.compile(rf"^(pub\S* )?(async )?({kinds}) {name}\b", re.MULTILINE)
            inside = (
                it for it in sorted(modules, key=len) if it[: len(module)] == module
            )
            return next((it for it in inside if item.search(modules[it])), module)
    return module


def problems() -> Iterator[str]:
    modules = read_modules()
    page = (ROOT / "docs/architecture.md").read_text()
    listed = re.findall(r"^\| `src/(\w+)(?:/|\.rs)` \|", page, re.MULTILINE)
    for name in sorted({it[0] for it in modules} ^ set(listed)):
        yield f"src/{name} is in only one of src and docs/architecture.md"

    modules = {it: code for it, code in modules.items() if not TEST_MODULES & set(it)}
    imports: dict[Module, set[Module]] = defaultdict(set)
    for user, code in modules.items():
        for path in paths_in(code):
            used = resolve(user, path, modules)
            # Where the two part ways, they are files or folders of one folder.
            depth = next(
                (n for n, it in enumerate(zip(user, used)) if it[0] != it[1]), None
            )
            if depth is not None:
                imports[user[: depth + 1]].add(used[: depth + 1])
    for place, name in enumerate(listed):
        for (above,) in sorted(imports[(name,)] & {(it,) for it in listed[:place]}):
            yield f"src/{name} imports src/{above}, which is above it"
    while True:
        try:
            graphlib.TopologicalSorter(imports).prepare()
            return
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            yield "cycle: " + " imports ".join("/".join(it) for it in cycle)
            imports[cycle[0]].remove(cycle[1])


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or 0)
