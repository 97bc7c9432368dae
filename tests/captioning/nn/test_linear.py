from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from captioning.nn.linear import StepLinear, shared_weight_gradients


@pytest.mark.parametrize("shape", [(1, 512), (4, 3, 512), (0, 512)])
@pytest.mark.parametrize("bias", [True, False])
def test_the_product_for_few_rows_equals_the_plain_one(shape, bias):
    layer, x = StepLinear(512, 600, bias), torch.randn(*shape, 2)[..., 0]
    with torch.no_grad():
        torch.testing.assert_close(layer(x), F.linear(x, layer.weight, layer.bias))


@pytest.mark.parametrize("frozen", [False, True])
def test_shared_weight_gradients_equal_the_plain_ones(frozen):
    layer, start = StepLinear(512, 512), torch.randn(5, 512, requires_grad=True)
    layer.weight.requires_grad_(not frozen)
    wanted = [t for t in (start, *layer.parameters()) if t.requires_grad]

    def gradients(context):
        h, total = start, 0
        with context:
            for rows in (5, 4, 2):
                h = layer(h[:rows]).tanh()
                total = total + h.square().sum()
            layer(h)  # a step that the loss does not use
        return [torch.autograd.grad(total, wanted, retain_graph=True) for _ in range(2)]

    torch.testing.assert_close(gradients(shared_weight_gradients(layer)), gradients(nullcontext()))
