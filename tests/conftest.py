import os

import matplotlib
import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("tests.helpers")
matplotlib.use("agg")
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(int(os.environ.get("SECANT_TEST_SEED", 0)))
