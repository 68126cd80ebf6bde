import copy
import math

import pytest
import torch
from torch import nn

import memtape as mt
from memtape.kernels import jit
from memtape.learn.adam import Adam
from memtape.learn.soap import Soap

SHAPES = [(5, 3), (4,), (2, 300), (3, 2, 2), (1, 6)]


def build(shapes=SHAPES, kind=Soap):
    return kind([nn.Parameter(torch.zeros(shape)) for shape in shapes])


def gradients(optimizer, count):
    return torch.randn(count, len(optimizer.weights), generator=torch.Generator().manual_seed(0))


def test_between_renewals_it_is_adam_in_the_bases():
    soap = build([(5, 3)])
    given = gradients(soap, 19)
    for gradient in given[:8]:
        soap.step(gradient.clone(), 0.1, math.inf)
    left, right = soap.matrices[0].basis0, soap.matrices[0].basis1
    assert not torch.allclose(left.abs(), torch.eye(5), atol=0.1)
    turned = nn.Parameter(left.T @ soap.trained[0].detach() @ right)
    adam = torch.optim.Adam([turned], 0.1, (0.9, 0.99), 1e-7)
    moments = {"exp_avg": soap.mean, "exp_avg_sq": soap.square}
    adam.state[turned] = {name: x.view(5, 3).clone() for name, x in moments.items()}
    adam.state[turned]["step"] = torch.tensor(8.0)
    for gradient in given[8:]:
        soap.step(gradient.clone(), 0.1, math.inf)
        turned.grad = left.T @ gradient.view(5, 3) @ right
        adam.step()
    torch.testing.assert_close(soap.trained[0], left @ turned @ right.T)


def test_the_kernels_step_as_plain_pytorch_does():
    def weights():
        soap = build([(5, 3), (4,), (2, 300), (300, 2), (3, 2, 2), (1, 6), (17, 19)])
        # Where no gradient has been seen, the bases would follow the rounding.
        for matrix in soap.matrices:
            for axis in matrix.axes:
                covariance = matrix.get_buffer(f"covariance{axis}")
                covariance.copy_(torch.diag(20.0 * torch.arange(1, len(covariance) + 1)))
        for gradient in gradients(soap, 45):
            soap.step(gradient.clone(), 0.01, math.inf)
        return soap.weights

    torch.testing.assert_close(weights(), jit.eager()(weights)(), atol=1e-4, rtol=0)


def test_it_descends_a_narrow_slanted_valley_faster_than_adam():
    torch.manual_seed(0)
    x = torch.randn(64, 8) * torch.logspace(0, -2, 8) @ torch.linalg.qr(torch.randn(8, 8))[0]
    y, losses = x @ torch.randn(8, 4), []
    for optimizer in (build([(8, 4)]), build([(8, 4)], Adam)):
        for step in range(300):
            loss = (x @ optimizer.trained[0] - y).square().mean()
            gradient = torch.autograd.grad(loss, optimizer.trained)[0]
            optimizer.step(gradient.flatten(), 0.05 * (1 - step / 300), math.inf)
        losses.append(loss.item())
    assert losses[0] < losses[1] / 3


def test_its_state_dict_holds_all_that_it_needs():
    first, second = build(), build()
    for step, gradient in enumerate(gradients(first, 50)):
        if step == 25:
            second.load_state_dict(first.state_dict())
            second.weights.copy_(first.weights)
        for soap in (first, second)[: 1 + (step >= 25)]:
            soap.step(gradient.clone(), 0.1, 0.5)
    assert torch.equal(first.weights, second.weights)


def test_a_gradient_that_is_not_finite_changes_nothing():
    soap = build()
    before = copy.deepcopy(soap.state_dict())
    assert math.isnan(soap.step(torch.full_like(soap.weights, math.nan), 0.1, 0.5))
    torch.testing.assert_close(soap.state_dict(), before)
    assert not soap.weights.any()


@pytest.mark.parametrize("raises", [True, False])
def test_a_failed_factorisation_is_reported_and_loses_nothing(raises, monkeypatch):
    def fail(x):
        if raises:
            raise torch.linalg.LinAlgError
        return x * math.nan, x

    soap = build([(5, 3)])
    *given, last = gradients(soap, 20)
    for gradient in given:
        soap.step(gradient.clone(), 0.1, 0.5)
    spared = build([(5, 3)])
    spared.load_state_dict(soap.state_dict())
    spared.weights.copy_(soap.weights)
    spared.matrices[0].renew = lambda *moments: None
    monkeypatch.setattr(torch.linalg, "qr", fail)
    with pytest.warns(mt.Diagnostic, match="could not factorise"):
        soap.step(last.clone(), 0.1, 0.5)
    spared.step(last.clone(), 0.1, 0.5)
    assert torch.equal(soap.weights, spared.weights)
