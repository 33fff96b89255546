import pytest
import stand_in_gpu
import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else stand_in_gpu.install()


@pytest.fixture(scope="session")
def gpu():
    return DEVICE
