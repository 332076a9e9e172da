import inspect
from pathlib import Path

import pytest

import jaxgpt
from jaxgpt.kernels.attention import CUDNN
from jaxgpt.util import jax_internals

pytestmark = pytest.mark.smoke
cudnn = jax_internals._cudnn


def test_no_other_module_imports_a_private_part_of_jax():
    users = [path.name for path in Path(jaxgpt.__file__).parent.rglob("*.py") if "jax._src" in path.read_text()]
    assert users == ["jax_internals.py"]


def test_cudnn_is_checked_against_the_target():
    with jax_internals.cudnn_checks_for(9.0):
        assert cudnn.check_compute_capability("9.0") and not cudnn.check_compute_capability("10.0")
    assert not cudnn.check_compute_capability("9.0")
    assert "check_compute_capability(" in inspect.getsource(cudnn.check_is_flash_attention)


def test_cudnns_forward_primitive_keeps_its_name():
    assert cudnn._dot_product_attention_fwd_p_wrapper.name == CUDNN.forward_primitive


def test_the_distributed_client_is_reachable():
    assert (jax_internals.distributed_state.client, jax_internals.distributed_state.process_id) == (None, 0)
