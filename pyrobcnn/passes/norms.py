"""BatchNorm for many draws at once."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F

from pyrobcnn.passes.modes import Function, Interceptor


class NormWithoutCudnn(Interceptor):
    """On a GPU, torch hands BatchNorm to cuDNN, which fails under `vmap`. Its own kernel does not."""

    functions = frozenset([F.batch_norm])

    def intercept(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        h, mean, variance = args
        settings = (kwargs[name] for name in ("training", "momentum", "eps"))
        return torch.ops.aten.native_batch_norm(
            h, kwargs["weight"], kwargs["bias"], mean, variance, *settings
        )[0]
