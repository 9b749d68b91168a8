"""Fails if the top-level modules of a Rust crate import each other in a cycle, and prints a shortest one.

It follows `crate::` paths, `super::` paths that reach the crate's root, and names that the root re-exports. Unit tests
(`#[cfg(test)] mod NAME { ... }` and files named tests.rs) may import anything.
"""

import argparse
import re
import sys
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

# For each module, the modules that it imports and the first place where it does.
Graph = dict[str, dict[str, str]]

TOKEN = re.compile(
    r"""
      (?P<skipped> //[^\n]* | /\*.*?\*/
                 | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes) | "(?:\\.|[^"\\])*" | '(?:\\.[^']*|[^'\\])' )
    | \w+ | :: | \S
    """,
    re.VERBOSE | re.DOTALL,
)
TEST_MODULE = ["#", "[", "cfg", "(", "test", ")", "]", "mod"]


class GlobImportError(Exception):
    """A glob hides which module a name comes from."""


def tokenize(file: Path) -> tuple[list[str], list[int]]:
    """The tokens outside comments and literals, and the line of each."""
    text, tokens, lines = file.read_text(), [], []
    line, position = 1, 0
    for match in TOKEN.finditer(text):
        line, position = line + text.count("\n", position, match.start()), match.start()
        if not match["skipped"]:
            tokens.append(match[0])
            lines.append(line)
    return [*tokens, ";"], lines


def parse_tree(tokens: list[str], at: int) -> tuple[list[tuple[list[str], str]], int]:
    """Reads a path or a `use` tree. Returns each path in it with the name that it binds, and where the tree ends."""
    if tokens[at] == "{":
        paths, at = [], at + 1
        while tokens[at] != "}":
            inner, at = parse_tree(tokens, at)
            paths += inner
            at += tokens[at] == ","
        return paths, at + 1
    first = tokens[at]
    if tokens[at + 1] == "::":
        inner, end = parse_tree(tokens, at + 2)
        return [([first, *path], first if name == "self" else name) for path, name in inner], end
    return ([([first], tokens[at + 2])], at + 3) if tokens[at + 1] == "as" else ([([first], first)], at + 1)


def root_names(root: Path, modules: set[str]) -> dict[str, str]:
    """The top-level module behind each name at the crate's root."""
    tokens, lines = tokenize(root)
    names = {module: module for module in modules}
    for at in (at for at, token in enumerate(tokens) if token == "use"):
        for path, name in parse_tree(tokens, at + 1)[0]:
            source = path[1] if path[0] in ("crate", "self") else path[0]
            if source in modules and name == "*":
                raise GlobImportError(f"{root}:{lines[at]}")
            if source in modules:
                names[name] = source
    return names


def names_used(file: Path, depth: int) -> Iterator[tuple[str, str]]:
    """Each name at the crate's root that a file uses, and where. `depth` counts the modules from the root to it."""
    tokens, lines = tokenize(file)
    # For each open brace: "test" or "module" if it starts an inline module.
    braces: list[str] = []
    for at, token in enumerate(tokens):
        if token == "{":
            is_test = tokens[max(at - 9, 0) : at - 1] == TEST_MODULE
            braces.append("test" if is_test else "module" if tokens[at - 2] == "mod" else "other")
        elif token == "}":
            braces.pop()
        elif token in ("crate", "super") and tokens[at + 1] == "::" and tokens[at - 1] != "::" and "test" not in braces:
            to_root = ["crate"] if token == "crate" else ["super"] * (depth + braces.count("module"))
            for path, _ in parse_tree(tokens, at)[0]:
                if path[: len(to_root)] == to_root and len(path) > len(to_root):
                    yield path[len(to_root)], f"{file}:{lines[at]}"


def read_graph(source: Path) -> Graph:
    root = source / "lib.rs"
    files = [file for file in sorted(source.rglob("*.rs")) if file != root and file.name != "tests.rs"]
    paths = {file: file.relative_to(source).with_suffix("").parts for file in files}
    graph: Graph = {path[0]: {} for path in paths.values()}
    names = root_names(root, set(graph))
    for file, path in paths.items():
        for name, place in names_used(file, len(path) - (path[-1] == "mod")):
            if name == "*":
                raise GlobImportError(place)
            if names.get(name, path[0]) != path[0]:
                graph[path[0]].setdefault(names[name], f"{place} uses {name}")
    return graph


def shortest_cycle_through(graph: Graph, start: str) -> list[str] | None:
    """Its first and last module are both `start`."""
    paths, seen = deque([[start]]), set[str]()
    while paths:
        path = paths.popleft()
        if start in graph[path[-1]]:
            return [*path, start]
        paths.extend([*path, module] for module in graph[path[-1]] if module not in seen)
        seen.update(graph[path[-1]])
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the directory that holds lib.rs")
    try:
        graph = read_graph(parser.parse_args().source)
    except GlobImportError as place:
        print(f"{place}: a glob at the crate's root hides what depends on what: import each name")
        return 1
    cycles = [cycle for module in graph if (cycle := shortest_cycle_through(graph, module))]
    if not cycles:
        return 0
    shortest = min(cycles, key=len)
    print("import cycle: " + " -> ".join(shortest))
    for importer, imported in pairwise(shortest):
        print(f"    {graph[importer][imported]}")
    print("modules on a cycle: " + ", ".join(cycle[0] for cycle in cycles))
    return 1


if __name__ == "__main__":
    sys.exit(main())
