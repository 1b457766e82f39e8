"""The same three conversions for each framework, so that one scenario serves all.

`input` and `output` make an array of a NumPy array's elements, and `read` gives an output's elements back.
"""

import numpy as np


class NumPy:
    def __init__(self, communicator):
        self.communicator = communicator

    def input(self, values):
        array = np.array(values)
        array.flags.writeable = False
        return array

    def output(self, values):
        return np.array(values)

    def read(self, array):
        return array


class Torch(NumPy):
    def output(self, values):
        import torch

        return torch.tensor(np.asarray(values), device=self.communicator.device)

    input = output

    def read(self, array):
        return array.cpu().numpy()


class CuPy(NumPy):
    def output(self, values):
        import cupy

        return cupy.asarray(np.asarray(values))

    input = output

    def read(self, array):
        return array.get()


class Jax(NumPy):
    def input(self, values):
        import jax

        jax.config.update("jax_enable_x64", True)
        kind, _, index = self.communicator.device.partition(":")
        return jax.device_put(np.asarray(values), jax.devices(kind)[int(index or 0)])

    def output(self, values):
        buffer = self.communicator.allocate(np.shape(values), np.asarray(values).dtype)
        # A broadcast from itself is how a rank on its own copies.
        self.alone.broadcast(self.input(values), buffer, root=0)
        return buffer

    def read(self, array):
        import jax.numpy as jnp

        return np.array(jnp.from_dlpack(array))

    def __init__(self, communicator):
        super().__init__(communicator)
        self.alone = communicator.split(communicator.rank)
