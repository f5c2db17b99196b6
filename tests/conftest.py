import jax
import pytest
from hypothesis import HealthCheck, Phase, settings

from tfl2jax.testing.oracle import Oracle

# In integer code a silent promotion is a wrong answer.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=1000)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def oracle():
    pytest.importorskip("ai_edge_litert", reason="LiteRT is not installed")
    with Oracle() as running:
        yield running


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_programs():
    yield
    jax.clear_caches()
