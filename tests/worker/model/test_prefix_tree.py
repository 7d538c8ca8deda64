import random

from grpo_frontier.worker.model.prefix_tree import PrefixTree


def test_prefix_trees_hold_each_prefix_once():
    stream = random.Random(0)
    for _ in range(200):
        sequences = [
            stream.choices(range(3), k=stream.randint(1, 6)) for _ in range(stream.randint(1, 9))
        ]
        tree = PrefixTree.of(sequences)
        assert len(tree.tokens) == len(
            {tuple(s[: i + 1]) for s in sequences for i in range(len(s))}
        )
        for sequence, path in zip(sequences, tree.paths, strict=True):
            assert [(tree.positions[n], tree.tokens[n]) for n in path] == list(enumerate(sequence))
            assert [j for j, end in enumerate(tree.ends) if j <= path[-1] < end] == path
