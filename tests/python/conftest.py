import pytest
import torch

import rlguard

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")


def pytest_configure(config):
    """Most tests hold bad values on purpose."""
    config.addinivalue_line("filterwarnings", "ignore::rlguard.FaultWarning")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_earlier_faults():
    rlguard.reset_faults()
    rlguard.set_max_bad_calls(100)
