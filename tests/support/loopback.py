"""Keeps every Ray that a test starts on this machine, whatever the code under test does."""

import pytest
from ray._private import ray_constants


@pytest.fixture(scope="module", autouse=True)
def loopback_only(tmp_path_factory):
    """Without this, Ray asks a public DNS server and the cloud metadata addresses where it is."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("USERPROFILE", str(home))
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
        yield
