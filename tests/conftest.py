import os

# Tests run side by side, and a busy BLAS thread pool in each would only slow them all.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, settings
from support.projects import BUILD_SERVER, Project
from support.server import Server

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def stop_build_server():
    yield
    BUILD_SERVER.stop()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def skip_optional_refits(monkeypatch):
    """Refit only where a finding is at stake, as for a large table. Refits take nine tenths of a small event study."""
    monkeypatch.setattr("fitline.analysis.robustness.refits._REFIT_ELEMENT_BUDGET", 1)
