import pytest

from jaxgpt.checkpoint.stored_model import StoredModel
from jaxgpt.run.models import open_model


@pytest.fixture(scope="session")
def networks():
    return {}


@pytest.fixture(autouse=True)
def _share_compiled_programs(networks, tmp_path_factory, monkeypatch):
    make = StoredModel.network

    def shared(model, tensor=1, precision="fp32"):
        key = (model.name, tensor, precision)
        if not model.name.startswith(str(tmp_path_factory.getbasetemp())):  # published models are too large to keep
            return make(model, tensor, precision)
        if key not in networks:
            networks[key] = make(model, tensor, precision)
        return networks[key]

    monkeypatch.setattr(StoredModel, "network", shared)


@pytest.fixture
def llama(folder):
    """Tensor 2 x data 4."""
    return open_model(folder("llama")).network(tensor=2)
