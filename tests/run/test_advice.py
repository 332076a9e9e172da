"""What a run that is out of memory is told to try."""

import pytest

from jaxgpt.errors import UserError
from jaxgpt.run.out_of_memory import explaining_out_of_memory
from jaxgpt.train.strategy import strategy_from_config
from tests.support import small_config


@pytest.mark.parametrize(
    ("settings", "offered"),
    [
        ({"train__micro_batch_size": 2, "train__global_batch_size": 16}, {"zero=1"}),
        ({"parallel__zero": 3, "parallel__zero_group": 4}, {"zero_group", "context"}),
        ({"parallel__context": 8, "train__micro_batch_size": 1}, {"zero=1"}),
    ],
)
def test_only_remedies_that_the_layout_leaves_open_are_offered(settings, offered):
    config = small_config(**settings)
    with pytest.raises(UserError) as error, explaining_out_of_memory(config, strategy_from_config(config, 8)):
        raise MemoryError
    assert {key for key in ("zero=1", "zero_group", "context") if f"parallel.{key}" in str(error.value)} == offered
