"""Prompts that ask for too much."""

import numpy as np

from e2e.prompts import short_prompt


def test_cancel_in_the_middle_of_a_kernel(server, healthy, inject):
    inject("cancel_in_mid_kernel", kind="attention")
    outcome = server.run(short_prompt(size=512), check=False)
    assert outcome.error == "interrupted"
    assert server.get("/vulkan/status")["last_prompt"]["outcome"] == "cancelled"
    assert 0 < inject("share_of_cancelled_kernel") < 0.5
    np.testing.assert_array_equal(server.run(short_prompt()).tensor("pixels"), healthy)


def test_batch_that_no_memory_holds_is_refused(server, healthy, inject):
    inject("shrink_ram", gibibytes=1)
    batch = short_prompt(size=512)
    batch["start"]["inputs"]["batch_size"] = 256
    outcome = server.run(batch, check=False)
    assert "A batch of 256 at this size needs over 10 GiB for one step" in outcome.error
    assert outcome.calls["recomputed"] == {}
    assert "convolution" not in outcome.calls["gpu"]
    np.testing.assert_array_equal(server.run(short_prompt()).tensor("pixels"), healthy)
