from dataclasses import replace

import torch

from grpo_frontier.worker.types import Rollouts, Scores
from tests.models import fixed_rollouts


def test_selected_groups_keep_their_tokens_and_rewards_and_join_up_again():
    plain = fixed_rollouts(range(12))
    whole = replace(plain, scores=Scores(plain.scores.total, {"a": [*range(100, 112)]}))
    chosen = whole.select([2, 0])
    assert chosen.rewards.tolist() == [[8, 9, 10, 11], [0, 1, 2, 3]]
    assert chosen.scores.parts == {"a": [108, 109, 110, 111, 100, 101, 102, 103]}
    assert chosen.lengths.tolist() == [8, 2, 4, 5, 3, 3, 8, 1]
    assert [prompt.ids[0] for prompt in chosen.prompts] == [20] * 4 + [5] * 4

    nothing = whole.select([])
    assert (nothing.starts, nothing.sequence_of_token.tolist()) == ([0], [])
    assert Rollouts.concat([whole.select([0]), nothing, whole.select([1, 2])]) == whole
    assert torch.equal(Rollouts.concat([chosen, chosen]).rewards, chosen.rewards.repeat(2, 1))


def test_a_reward_that_one_piece_lacks_is_missing_there_and_stays_in_line():
    joined = Scores.concat([Scores([1], {"a": [1]}), Scores([2, 3], {"b": [2, 3]})])
    assert joined == Scores([1, 2, 3], {"a": [1, None, None], "b": [None, 2, 3]})
