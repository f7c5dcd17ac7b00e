import pytest

from tests.protocol.liar import Liar


@pytest.fixture
async def liar(tmp_path):
    made = Liar(tmp_path)
    yield made
    await made.close()


@pytest.fixture
async def trained(liar):
    """Seven sites, a to g, that each hold an update. A sum of all seven has a threshold of five."""
    await liar.start()
    await liar.assign()
    return liar
