"""`train.fp8` beside layouts, accumulation and resuming."""

import jax
import numpy as np
import pytest

from jaxgpt.errors import UserError
from jaxgpt.model.fp8 import require_fp8_hardware, require_fp8_matmuls
from tests.layouts import LLAMA, loss_and_gradients, make_trainer
from tests.run.runs import assert_same_state, column, rewound
from tests.support import small_config


@pytest.mark.long
def test_a_layout_moves_the_gradients_less_than_fp8_itself_does():
    def gradients(devices, **settings):
        config = small_config(**LLAMA | {"model__num_layers": 2} | settings)
        return np.concatenate(
            [x.ravel() for x in jax.tree.leaves(loss_and_gradients(make_trainer(config, devices))[1])]
        )

    exact, alone = gradients(1), gradients(1, train__fp8=True)
    rounding = np.linalg.norm(alone - exact)
    assert 0.02 < rounding / np.linalg.norm(exact) < 0.3
    shared = {"train__fp8": True, "parallel__tensor": 2, "train__accumulation_steps": 2}
    for layout in (
        {"parallel__pipeline": 2, "parallel__zero": 2, "parallel__sequence": True, "parallel__recompute": "full"},
        {"parallel__zero": 3, "parallel__domino": 2, "parallel__context": 2, "compiler__unroll_layers": True},
    ):
        assert np.linalg.norm(gradients(8, **shared, **layout) - alone) < 0.3 * rounding


def test_it_resumes_to_the_same_bits_and_a_checkpoint_moves_to_and_from_it(train, unbroken, halfway, tmp_path, capsys):
    train(halfway, train__fp8=True)
    assert "train.fp8=True (was False)" in capsys.readouterr().err
    losses, plain = column(halfway, "loss"), column(unbroken.workdir, "loss")
    assert losses[10:] != plain[10:] and losses == pytest.approx(plain, rel=0.01)
    assert_same_state(train(rewound(halfway, tmp_path / "again", 15), train__fp8=True), halfway)
    back = column(train(rewound(halfway, tmp_path / "back", 15)), "loss")
    assert back[15:] != losses[15:] and back == pytest.approx(plain, rel=0.01)


@pytest.mark.parametrize(("kind", "capability"), [("NVIDIA A100", 8.0), ("NVIDIA A10", 8.6), ("AMD MI300X", None)])
def test_a_gpu_that_has_none_is_refused(kind, capability):
    require_fp8_hardware(small_config(), kind, capability)
    with pytest.raises(UserError, match=f"{kind} has none"):
        require_fp8_hardware(small_config(train__fp8=True), kind, capability)


def test_a_program_whose_matmuls_were_left_in_bf16_is_refused():
    def call(target, scope):
        return f'%y = custom-call(%x), custom_call_target="__cublas$lt${target}", metadata={{op_name="a/{scope}/b"}}\n'

    rest, layer = (
        call("matmul", "head") + call("matmul", "layer_0/attention/kernel"),
        call("matmul$f8", "layer_0/linear"),
    )
    require_fp8_matmuls(rest + layer)
    for program, count in (rest, "all"), (rest + layer + call("matmul", "layers_1-3/transpose(jvp(linear))"), "1"):
        with pytest.raises(UserError, match=f"left {count} of the layers' matmuls"):
            require_fp8_matmuls(program)
