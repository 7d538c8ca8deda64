"""Token sequences laid out as one row, in which every shared prefix appears once."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class PrefixTree:
    """Nodes in depth-first order, so that j precedes i in some sequence iff j ≤ i < ends[j]."""

    tokens: list[int]
    positions: list[int]  # each node's place in its sequences
    ends: list[int]
    paths: list[list[int]]  # the nodes of each sequence, in the order given
    branches: list[tuple[list[int], int]]  # in node order: a path, and where it leaves the others

    @staticmethod
    def of(sequences: Sequence[list[int]]) -> "PrefixTree":
        tree = PrefixTree([], [], [], [[] for _ in sequences], [])
        previous: list[int] = []
        path: list[int] = []
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[index]
            shared, first = common_prefix(previous, sequence), len(tree.tokens)
            tree.tokens.extend(sequence[shared:])
            tree.positions.extend(range(shared, len(sequence)))
            tree.ends.extend([0] * (len(sequence) - shared))
            path = tree.paths[index] = path[:shared] + list(range(first, len(tree.tokens)))
            for node in path:
                tree.ends[node] = len(tree.tokens)
            if shared < len(sequence):
                tree.branches.append((path, shared))
            previous = sequence
        return tree


def common_prefix(a: list[int], b: list[int]) -> int:
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))
