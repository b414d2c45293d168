"""Fixtures that put the Vulkan device in a known state. Without a driver they fail; they never skip."""

import contextlib
import os
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

PORTABLE = pytest.param("portable", marks=pytest.mark.slow)
"""Its kernels lie between those of the other two tiers, and the models' tests run on it."""


@contextlib.contextmanager
def fresh_device(reports=None, **environment):
    """A newly opened device under VKRT_STRICT=1, about which the validation layer must have nothing to say.

    `reports` replaces some of what the driver says of it, by the names of Adapter's fields.
    """
    import torch

    import vk_runtime
    from vk_runtime.driver import selection

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "VKRT_STRICT": "1",
            "VKRT_VALIDATE": os.environ.get("VKRT_VALIDATE", "1"),
            **environment,
        }.items():
            patch.setenv(name, value)
        if reports:
            altered = [replace(adapter, **reports) for adapter in selection.adapters()]
            patch.setattr(selection, "adapters", lambda: altered)
        torch.vk.reset()
        said = len(vk_runtime.validation_messages())
        try:
            yield torch.vk.get_device_properties()
        finally:
            torch.vk.reset()
        assert vk_runtime.validation_messages()[said:] == []


@pytest.fixture(scope="module", params=["matrix", PORTABLE, "baseline"])
def tier(request):
    """Each tier in turn, for kernels that have a form for matrix cores."""
    with fresh_device(VKRT_TIER=request.param) as adapter:
        assert adapter.tier == request.param
        yield request.param


@pytest.fixture(scope="module", params=[PORTABLE, "baseline"])
def plain_tier(request):
    """With and without the optional features, for kernels that never use matrix cores."""
    with fresh_device(VKRT_TIER=request.param):
        yield request.param


@pytest.fixture(scope="module")
def device():
    """The device as users get it."""
    with fresh_device() as adapter:
        yield adapter


@pytest.fixture
def open_device():
    """Call it with environment variables. Keep it out of modules that use the fixtures above."""
    with contextlib.ExitStack() as stack:
        yield lambda **environment: stack.enter_context(fresh_device(**environment))
