"""Helpers for oracle tests, which compare the code with a slow and independent computation."""

import torch
from torch import nn


def flatten_values(*tensors):
    """Return the elements of all `tensors` as one list of Python numbers."""
    return [value for tensor in tensors for value in tensor.flatten().tolist()]


def compute_l1_distance(first, second):
    """Return the mean absolute difference between two lists of tensors, as a Python number."""
    pairs = list(zip(flatten_values(*first), flatten_values(*second), strict=True))
    return sum(abs(p - q) for p, q in pairs) / len(pairs)


def randomize_parameters(network, std=0.3):
    """Return `network` with every parameter drawn from N(0, std).

    After the default initialization, the biases are 0 and the outputs are close to 0. A missing
    bias or activation would then hardly change the result.
    """
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=std)
    return network


def apply_gradient_descent(networks, loss, lr):
    """Subtract `lr` times the gradient of `loss` from `networks`, without using their `.grad`."""
    parameters = list(networks.parameters())
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    with torch.no_grad():
        for parameter, gradient in zip(parameters, gradients):
            parameter -= lr * gradient


def get_parameter_shapes(network):
    return {name: parameter.shape for name, parameter in network.named_parameters()}


class FakeGPUTensor(torch.Tensor):
    """A tensor whose type marks it, and every result computed from it, until `cpu` is called."""

    def cpu(self):
        return self.as_subclass(torch.Tensor)
