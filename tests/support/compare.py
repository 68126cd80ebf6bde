"""Comparing a fast path with a slow reference."""

import torch


def outputs_and_gradients(function, inputs):
    """The outputs, then each input's gradient of a fixed random mix of them."""
    outputs = function()
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    generator = torch.Generator().manual_seed(1)
    mixed = sum((y * torch.randn(y.shape, generator=generator).to(y)).sum() for y in outputs)
    return [*outputs, *torch.autograd.grad(mixed, inputs, materialize_grads=True)]


def assert_all_close(found, expected, tolerance=2e-5):
    """Each tensor agrees to `tolerance` times the size of its largest entry."""
    for a, b in zip(found, expected, strict=True):
        scale = max(float(b.detach().abs().max()), 1.0) if b.numel() else 1.0
        torch.testing.assert_close(a.to(b), b, rtol=0, atol=tolerance * scale)


def assert_same(fast, slow, inputs, tolerance=2e-5):
    """Equal outputs with gradients on and off, and equal gradients."""
    expected = outputs_and_gradients(slow, inputs)
    assert_all_close(outputs_and_gradients(fast, inputs), expected, tolerance)
    with torch.no_grad():
        found = fast()
    found = [found] if isinstance(found, torch.Tensor) else list(found)
    assert_all_close(found, expected[: len(found)], tolerance)
