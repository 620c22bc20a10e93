"""A flame graph that needs no script: each bar is a radio button, and the page's style widens the chosen one."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from gpualloc._base.sizes import format_size
from gpualloc._base.stacks import Stack, file_of, is_library, shorten
from gpualloc._base.stats import format_blocks
from gpualloc.traces._report.markup import Markup, tag

_NARROWEST = 1 / 2000  # of the whole
_MOST_FORKS = 100  # browsers stop nesting elements at a depth of 512
_LONGEST_CHAIN = 5  # of bars that are all of one width


@dataclass
class _Node:
    frame: str
    color: str
    nbytes: int = 0
    blocks: int = 0
    children: dict[str, "_Node"] = field(default_factory=dict)


def draw_flame(stacks: Iterable[tuple[Stack, str, int, int]]) -> Markup:
    """Each stack comes with its color, blocks and bytes."""
    root = _Node("everything", "#9aa7b6")
    for stack, color, blocks, nbytes in stacks:
        path = [root]
        for frame in stack:
            path.append(path[-1].children.setdefault(frame, _Node(frame, color)))
        for node in path:
            node.nbytes += nbytes
            node.blocks += blocks
    return tag("div", _draw(root, root.nbytes, root.nbytes, 0), class_="flame")


def _draw(node: _Node, parent_bytes: int, whole: int, forks: int) -> Markup:
    chain = [node]
    while len(chain[-1].children) == 1 and (only := next(iter(chain[-1].children.values()))).nbytes == node.nbytes:
        chain.append(only)
    children = sorted(chain[-1].children.values(), key=lambda child: -child.nbytes)
    shown = [child for child in children if child.nbytes >= whole * _NARROWEST and forks < _MOST_FORKS]
    bars = [_bar(each, whole) for each in _worth_showing(chain)]
    return tag(
        "div",
        tag("label", tag("input", type="radio", name="flame"), *bars),
        tag("div", *(_draw(child, node.nbytes, whole, forks + 1) for child in shown), class_="callees"),
        style=f"width: {node.nbytes / max(parent_bytes, 1):.3%}",
    )


def _worth_showing(chain: list[_Node]) -> list[_Node]:
    """Of a long chain: where it starts, the program's own last lines, the last line of all, and the first operators."""
    if len(chain) <= _LONGEST_CHAIN:
        return chain
    lines = [index for index, node in enumerate(chain) if file_of(node.frame)]
    own = [index for index in lines if not is_library(chain[index].frame)]
    operators = [index for index, node in enumerate(chain) if index and not file_of(node.frame)]
    return [chain[index] for index in sorted({0, *own[-3:], *lines[-2:], *operators[:2]})]


def _bar(node: _Node, whole: int) -> Markup:
    return tag(
        "span",
        f"{shorten(node.frame)} ",
        tag("small", format_size(node.nbytes)),
        title=f"{node.frame}\n{format_blocks(node.nbytes, node.blocks)}, {node.nbytes / max(whole, 1):.1%}",
        style=f"background: {node.color}55",
    )
