"""Context parallelism across two real processes, each with two devices, against one device."""

from unittest import mock

import jax
import pytest

from tests.cluster.plans import SETTINGS, assert_same_course

pytestmark = pytest.mark.cluster

FEATURES = {"model__num_layers": 2, "model__num_query_groups": 2, "model__position_embedding_type": "rope"}
FEATURES |= {"model__attention_dropout": 0.1, "data__reset_attention_mask": True, "data__reset_position_ids": True}
FEATURES |= {"data__eod_id": ord(" ")}  # so that every row has several documents
LAYOUTS = {
    "ring": {"parallel__context_method": "ring", "parallel__zero": 3, "parallel__zero_group": 2},
    "all_to_all": {"parallel__context_method": "all_to_all", "parallel__zero": 1},
}


@pytest.fixture(scope="module")
def job(new_plan):
    plan, common = new_plan(), FEATURES | {"parallel__context": 4}
    for name, layout in LAYOUTS.items():
        plan.add(name, **common, **layout)
    plan.add("half", workdir="switched", train__exit_at_iter=3, **common, **LAYOUTS["ring"])
    plan.add("switched", **common, **LAYOUTS["all_to_all"])
    return plan.launch(2, devices=2)


@pytest.fixture(scope="module")
def one_device(runner, tmp_path_factory):
    first = jax.devices()[:1]
    with mock.patch("jax.device_count", return_value=1), mock.patch("jax.devices", return_value=first):
        return runner(tmp_path_factory.mktemp("one_device"), **SETTINGS | FEATURES)


@pytest.mark.parametrize("name", [*LAYOUTS, "switched"])
def test_training_and_evaluation_follow_one_device(job, one_device, name):
    assert_same_course(job.succeeded(name), one_device)
    assert job.results(name, "rows") == [list(range(8))] * 2  # a sample's positions are on both processes
