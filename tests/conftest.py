import pytest
import torch
from hypothesis import settings

from tests.federation import Federation

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture
async def federation(tmp_path):
    made = Federation(tmp_path)
    yield made
    await made.close()
